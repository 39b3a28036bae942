"""Offloading to disk on a CPU, beside accelerate's and diffusers', and beside training without it.

    python benchmarks/offloading.py [CASE ...] [--rounds N] [--threads N]

Linux only. Each contender has a process of its own, and they take turns. Memory is the rise of its resident
memory since before it had the model, at its highest in a round. The files stay in the system's cache.
Exits with 1 if a peer is faster at inference.
"""

import argparse
import ctypes
import functools
import gc
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

import torchtailor as tt

SHARE = 8
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 4}
LLAMA = {"vocab_size": 4096, "hidden_size": 768, "intermediate_size": 2688, "num_hidden_layers": 32} | HEADS
DEEP = LLAMA | {"vocab_size": 1024, "hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 64}
FLUX = {"num_layers": 8, "num_single_layers": 16, "num_attention_heads": 6, "joint_attention_dim": 512}


def llama(sizes=LLAMA):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def flux():
    return diffusers.FluxTransformer2DModel(**FLUX)


def tokens(length, rows=1):
    return torch.randint(1000, (rows, length), generator=torch.Generator().manual_seed(0))


def flux_call():
    sizes = {"hidden_states": (1, 256, 64), "encoder_hidden_states": (1, 32, 512), "timestep": (1,)}
    sizes |= {"pooled_projections": (1, 768), "img_ids": (256, 3), "txt_ids": (32, 3)}
    return {
        name: torch.rand(size, generator=torch.Generator().manual_seed(0)) for name, size in sizes.items()
    }


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def blank(build):
    with init_empty_weights():
        return build().eval()


def our_inference(build, call, folder):
    model = blank(build)
    plan = tt.fit(model, (), call, budget=weight_bytes(model) // SHARE, offload="disk")
    return lambda: plan.apply(model, checkpoint=folder)


def accelerates(folder):
    room = {"cpu": weight_bytes(blank(llama)) // SHARE}
    load = transformers.LlamaForCausalLM.from_pretrained
    return lambda: load(folder, device_map="auto", max_memory=room, offload_folder=f"{folder}/accelerate")


def group_offloaded(folder):
    def load():
        model, cpu = diffusers.FluxTransformer2DModel.from_pretrained(folder), torch.device("cpu")
        model.enable_group_offload(cpu, cpu, num_blocks_per_group=1, offload_to_disk_path=f"{folder}/groups")
        return model

    return load


def prefill(model):
    return model(input_ids=tokens(128), use_cache=False).logits


def generate(model):
    return model.generate(tokens(16), max_new_tokens=16, min_new_tokens=16, do_sample=False)


def denoise(model):
    return model(**flux_call()).sample


def training(sizes, shape, *, optimizer=None, budget=None, checkpointing=False):
    """`budget` is a function of the model and its call."""
    call = {"input_ids": tokens(*shape), "labels": tokens(*shape), "use_cache": False}
    plan = None
    if budget:
        with torch.device("meta"):
            model = llama(sizes)
        options = {"train": True, "optimizer": optimizer, "loss_only": True, "offload": "disk"}
        plan = tt.fit(model, (), call, budget=budget(model, call), **options)

    def load():
        torch.manual_seed(0)
        model = plan.apply(llama(sizes)) if plan else llama(sizes)
        if checkpointing:
            model.gradient_checkpointing_enable()
        stepper = optimizer and optimizer(model.parameters())
        stepper = plan.wrap(stepper) if plan and stepper else stepper

        def step():
            with torch.enable_grad():
                (loss := model(**call).loss).backward()
            if stepper:
                stepper.step()
            model.zero_grad()
            return loss.detach()

        return step

    return load


def half_of_checkpointing(model, call):
    model.gradient_checkpointing_enable()
    peak, state = tt.estimate(model, (), call, train=True).memory.peak, 2 * weight_bytes(model)
    model.gradient_checkpointing_disable()
    return state + (peak - state) // 2


def take(step):
    return step()


def our_llama(folder):
    return our_inference(llama, {"input_ids": tokens(128), "use_cache": False}, folder)


adamw = functools.partial(training, LLAMA | {"num_hidden_layers": 16}, (64,), optimizer=torch.optim.AdamW)
deep = functools.partial(training, DEEP, (512, 4))
# For each case: what to save, what to run, and for each contender a function from the folder to its loader.
CASES = {
    "prefill": (llama, prefill, {"torchtailor": our_llama, "accelerate": accelerates}),
    "generate": (llama, generate, {"torchtailor": our_llama, "accelerate": accelerates}),
    "flux": (
        flux,
        denoise,
        {
            "torchtailor": lambda folder: our_inference(flux, flux_call(), folder),
            "diffusers": group_offloaded,
        },
    ),
    "adamw": (
        None,
        take,
        {
            "torchtailor": lambda _: adamw(budget=lambda model, _: int(1.5 * weight_bytes(model))),
            "in memory": lambda _: adamw(),
        },
    ),
    "activations": (
        None,
        take,
        {
            "torchtailor": lambda _: deep(budget=half_of_checkpointing),
            "checkpointing": lambda _: deep(checkpointing=True),
        },
    ),
}


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def settled_memory():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    return status("VmRSS")


@torch.no_grad()
def serve(case, contender, folder, threads, pipe):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    _, run, contenders = CASES[case]
    load = contenders[contender](folder)
    torch.ones(256, 1024) @ torch.ones(1024, 4096)  # the kernels' own code and buffers
    before, model = settled_memory(), load()
    run(model)
    while pipe.recv():
        settled_memory()
        start = time.perf_counter()
        result = run(model)
        pipe.send((time.perf_counter() - start, status("VmHWM") - before, result.numpy()))


def compare(case, rounds, threads):
    """Print a line for each contender, and return our time over the other's."""
    build, _, contenders = CASES[case]
    context, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder:
        if build:
            (model := build()).save_pretrained(folder)
            print(f"{case}: {weight_bytes(model) / 2**20:.0f} MiB of weights")
            del model
        for name in contenders:
            pipes[name], theirs = context.Pipe()
            context.Process(target=serve, args=(case, name, folder, threads, theirs), daemon=True).start()
            theirs.close()
        found = {name: [] for name in contenders}
        for _ in range(rounds + 1):
            for name, pipe in pipes.items():
                pipe.send(True)
                found[name].append(pipe.recv())
        for pipe in pipes.values():
            pipe.send(False)
    ours, theirs = (runs[1:] for runs in found.values())
    ratio = statistics.median(a[0] / b[0] for a, b in zip(ours, theirs, strict=True))
    for name, runs in zip(found, (ours, theirs), strict=True):
        seconds, memory = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
        print(f"  {case}, {name}: {seconds:.2f} s in {memory / 2**20:.0f} MiB")
    print(f"  time {ratio:.2f}x; results differ by {abs(ours[-1][2] - theirs[-1][2]).max():.1g}", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    ratios = {case: compare(case, options.rounds, options.threads) for case in options.cases}
    return int(any(ratio > 1 for case, ratio in ratios.items() if CASES[case][0]))


if __name__ == "__main__":
    sys.exit(main())
