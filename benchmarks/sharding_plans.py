"""A searched plan beside torch's DDP, FSDP and tensor parallelism, for real on two gloo ranks of one thread.

Run from the repository's root, on two idle cores: python benchmarks/sharding_plans.py

Each engine's peak is a budget. A plan is searched for it, and compared with the fastest engine that fits.
"""

import copy
import functools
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
from torchtailor.hardware.local import typical_cpu
from torchtailor.profiling.calibrate import calibrate
from torchtailor.profiling.calibrate_links import measure_network

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.ranks import from_all, from_first, run_on_ranks
from support.sharding import rank_peak
from support.zoo import hf_model

SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 6}
BATCHES = [(2, 32), (8, 128)]
STEP = {"train": True, "optimizer": "adamw"}
ROUNDS = 15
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


@functools.cache
def this_machine():
    """Both ranks measure at once, as they will run."""
    cpu = torch.device("cpu")
    link = measure_network(cpu, usual_network(resolve_device(None, cpu))).within
    device = tt.Device("cpu", like=calibrate(cpu)[0].applied_to(typical_cpu(1)))
    return from_first(lambda: {"links": {"within": (link.latency, link.bandwidth)}, "device": device})


def compare(batch, length):
    mesh, step = init_device_mesh("cpu", (2,)), STEP | this_machine()
    model = hf_model("AutoModelForCausalLM", "llama", vocab_size=2048, use_cache=False, **SIZES)
    ids = torch.randint(2048, (batch, length))
    whole, own = ({"input_ids": x, "labels": x} for x in (ids, ids.chunk(2)[dist.get_rank()].clone()))
    runners = {
        "ddp": (torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), own),
        "fsdp": (fsdp(copy.deepcopy(model), mesh), own),
        "tp": (megatron(copy.deepcopy(model), mesh), whole),
    }
    predicted = {
        name: tt.estimate(model, (), kwargs, parallel=f"{name}=2", **step)
        for name, (_, kwargs) in runners.items()
    }
    budgets = {name: profile.memory.peak for name, profile in predicted.items()}
    for name, budget in budgets.items():
        options = {"mesh": (2,), "budget": budget, "loss_only": True, **step}
        plan = from_first(functools.partial(tt.shard, model, (), whole, **options))
        runners[f"searched, {name}'s budget"] = sharded, _ = plan.apply(model, mesh), whole
        predicted[f"searched, {name}'s budget"] = plan.after
        assert max(from_all(rank_peak(sharded, (), whole, torch.optim.AdamW))) <= budget
    real = step_seconds(runners)
    if dist.get_rank():
        return
    print(f"\nLlama, {batch} x {length} tokens")
    print(f"{'':26}{'peak, MiB':>10}{'predicted ms':>14}{'real ms':>9}{'over the fastest that fits':>28}")
    for name, profile in predicted.items():
        budget = next((budgets[each] for each in budgets if f" {each}'s" in name), 0)
        rivals = [real[each] for each in budgets if budgets[each] <= budget]
        forecast = f"{profile.memory.peak / MIB:10.1f}{profile.seconds.total * 1e3:14.0f}"
        ratio = f"{real[name] / min(rivals):28.2f}" if rivals else ""
        print(f"{name:26}{forecast}{real[name] * 1e3:9.0f}{ratio}", flush=True)


if __name__ == "__main__":
    run_on_ranks(2, {str(shape): (compare, *shape) for shape in BATCHES})
