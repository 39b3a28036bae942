"""A rank's predicted peak against the CPU allocator's, on real gloo ranks and under torch's fake group.

    PYTHONPATH=tests python benchmarks/parallel_peaks.py [2] [4] [64]

`parallel=` is the estimate of the bare model, and `wrapped` that of the model as it is wrapped by hand.
Tensor parallelism of other models than Llama is wrapped by `plan.apply`.
"""

import sys
import warnings

import torch
import torch.distributed as dist

import torchtailor as tt
from support.parallel import by_hand, fake_world, llama, rank_peak, tokens
from support.ranks import run_on_ranks
from support.standard import job_of, plan_for

LAYOUTS = {
    2: ("ddp=2", "fsdp=2", "zero2=2", "tp=2"),
    4: ("ddp=4", "fsdp=4", "ddp=2,fsdp=2", "tp=4", "fsdp=2,tp=2"),
    64: ("ddp=64", "fsdp=64", "zero2=64", "ddp=8,fsdp=8", "fsdp=16,tp=4"),
}
JOBS = {
    "weights": ((1, 16), False, {}),
    "activations": ((4, 128), False, {}),
    "checkpointed, 3 micro-batches": ((2, 64), True, {"accumulate": 3}),
    "bfloat16": ((1, 32), False, {"autocast": torch.bfloat16}),
}
OTHERS = ("qwen", "lora", "vit", "gpt2", "resnet")
_WITHOUT_TP = ("gpt2", "resnet")


def report(parallel, name, bare, wrapped, inputs, **options):
    real = rank_peak(wrapped, lambda: inputs, **options)
    step = {"kwargs": inputs, "train": True, "optimizer": "adamw", **options}
    model = wrapped()  # on every rank
    if dist.get_rank() == 0:
        profiles = tt.estimate(bare(), parallel=parallel, **step), tt.estimate(model, **step)
        errors = (f"{profile.memory.peak / real - 1:+10.2%}" for profile in profiles)
        print(f"{parallel:14} {name:30} {real:12,}", *errors, flush=True)


def compare_llama(parallel, name):
    shape, checkpoints, options = JOBS[name]

    def bare():
        model = llama()
        if checkpoints:
            model.gradient_checkpointing_enable()
        return model

    def wrapped():
        return by_hand(bare(), parallel, options.get("autocast"))

    report(parallel, name, bare, wrapped, tokens(*shape), **options)


def compare_other(parallel, name):
    model, inputs = job_of(name)

    def wrapped():
        if "tp" in parallel:
            return plan_for(parallel, model, inputs).apply(model)
        return by_hand(job_of(name)[0], parallel)

    report(parallel, name, lambda: model, wrapped, inputs)


def compare(world):
    warnings.simplefilter("ignore")
    for parallel in LAYOUTS[world]:
        for name in JOBS:
            compare_llama(parallel, name)
        for name in OTHERS:
            if "tp" not in parallel or ("tp=2" in parallel and name not in _WITHOUT_TP):
                compare_other(parallel, name)


if __name__ == "__main__":
    print(f"{'layout':14} {'job':30} {'real bytes':>12} {'parallel=':>10} {'wrapped':>10}")
    for world in map(int, sys.argv[1:] or LAYOUTS):
        if world > 4:
            with fake_world(world):
                compare(world)
        else:
            run_on_ranks(world, {"peaks": (compare, world)}, seconds=3600)
