"""A searched plan beside torch's DDP, FSDP and tensor parallelism, for real on two gloo ranks of one thread.

Run from the repository's root, on two idle cores: python benchmarks/sharding_plans.py
"""

import copy
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchtailor as tt
from torchtailor.hardware.devices import resolve_device
from torchtailor.hardware.links import usual_network
from torchtailor.profiling.calibrate_links import measure_network

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.ranks import from_all, from_first, run_on_ranks
from support.sharding import hand_written, rank_peak
from support.zoo import hf_model

SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 6}
BATCHES = [(2, 32), (8, 128)]
STEP = {"train": True, "optimizer": "adamw"}
ROUNDS = 5
MIB = 2**20


def fsdp(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def megatron(model, mesh):
    styles = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    styles |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    styles |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, styles)
    return model


def step_seconds(runners):
    """Interleaved, so that a change in the machine's load reaches all alike."""
    optimizers = {name: torch.optim.AdamW(model.parameters()) for name, (model, _) in runners.items()}
    times = {name: [] for name in runners}
    for _ in range(ROUNDS + 1):
        for name, (model, kwargs) in runners.items():
            dist.barrier()
            start = time.perf_counter()
            model(**kwargs).loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def compare(batch, length):
    mesh, cpu = init_device_mesh("cpu", (2,)), torch.device("cpu")
    link = measure_network(cpu, usual_network(resolve_device(None, cpu))).within
    links = {"within": (link.latency, link.bandwidth)}
    model = hf_model("AutoModelForCausalLM", "llama", vocab_size=2048, use_cache=False, **SIZES)
    ids = torch.randint(2048, (batch, length))
    whole, own = ({"input_ids": x, "labels": x} for x in (ids, ids.chunk(2)[dist.get_rank()].clone()))
    plan = from_first(lambda: tt.shard(model, (), whole, mesh=(2,), loss_only=True, links=links, **STEP))
    runners = {
        "searched": (plan.apply(model, mesh), whole),
        "data": (torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), own),
        "fsdp": (fsdp(copy.deepcopy(model), mesh), own),
        "megatron": (megatron(copy.deepcopy(model), mesh), whole),
    }
    real = step_seconds(runners)
    peak = max(from_all(rank_peak(runners["searched"][0], (), whole, torch.optim.AdamW)))
    if dist.get_rank() == 0:
        usual = hand_written(plan, model, (), whole, **STEP)
        predicted = {"searched": plan.after} | {name: found.dry_run.profile for name, found in usual.items()}
        print(f"\nLlama, {batch} x {length} tokens. Real peak of the searched plan: {peak / MIB:.1f} MiB")
        print(f"{'':10}{'peak, MiB':>10}{'predicted ms':>14}{'ratio':>7}{'real ms':>9}{'ratio':>7}")
        for name, profile in predicted.items():
            seconds = profile.seconds.total
            ratio = seconds / plan.after.seconds.total
            forecast = f"{profile.memory.peak / MIB:10.1f}{seconds * 1e3:14.0f}{ratio:7.2f}"
            print(
                f"{name:10}{forecast}{real[name] * 1e3:9.0f}{real[name] / real['searched']:7.2f}", flush=True
            )


if __name__ == "__main__":
    run_on_ranks(2, {str(shape): (compare, *shape) for shape in BATCHES})
