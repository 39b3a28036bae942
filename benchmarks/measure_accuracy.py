"""Measured counts against estimated ones, measured peaks against the allocator's, and a long run's memory.

python benchmarks/measure_accuracy.py [MODEL ...] [--steps 10000]

Exits with 1 if MACs differ in any of ten runs, `measure`'s peak is off by over 0.5%, or memory grows.
"""

import argparse
import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torchtailor as tt
from support.allocator import default_loss, real_peak
from support.watching import macs_by_module, mlp
from support.zoo import ZOO

STEP = {"train": True, "optimizer": torch.optim.AdamW}


def check_model(name):
    model, args, kwargs = ZOO[name]()
    expected = macs_by_module(tt.estimate(model, args, kwargs, **STEP))
    profiles = [tt.measure(model, args, kwargs, repeat=1, **STEP)]
    real = real_peak(model, args, kwargs, **STEP)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for _ in range(9):
        with tt.Profiler(model) as profiler:
            default_loss(model(*args, **kwargs)).backward()
            optimizer.step()
            optimizer.zero_grad()
        profiles.append(profiler.profile)
    equal = sum(macs_by_module(profile) == expected for profile in profiles)
    measured, watched = (profiles[index].memory.peak / real - 1 for index in (0, -1))
    print(f"{name:20} {equal:7}/10 {measured:+14.2%} {watched:+15.2%}", flush=True)
    return equal == 10 and abs(measured) <= 0.005


def check_long_run(steps):
    model, outputs, counts = mlp(), weakref.WeakSet(), []
    optimizer = torch.optim.AdamW(model.parameters())
    gc.collect()
    start = sys.getallocatedblocks()
    with tt.Profiler(model) as profiler:
        for step in range(steps):
            output = model(torch.randn(4, 6))
            outputs.add(output.untyped_storage())
            output.sum().backward()
            del output
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
            if step % 20 == 0:
                counts.append(sys.getallocatedblocks() - start)
        alive = len(outputs)
    early, late = max(counts[: len(counts) // 5]), max(counts[len(counts) // 5 :])
    print(
        f"{steps:,} steps: up to {early:,} objects in the first fifth, {late:,} later; {alive} outputs alive"
    )
    return alive == 0 and late - early < steps // 2


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(ZOO)}; default: all")
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'AdamW step':20} MACs equal   measure's peak Profiler's peak")
    results = []
    for name in options.models or ZOO:
        try:
            results.append(check_model(name))
        except pytest.skip.Exception as missing:
            print(f"{name:20} skipped: {missing}")
    return int(not all([*results, check_long_run(options.steps)]))


if __name__ == "__main__":
    sys.exit(main())
