"""Estimated peak memory against the CPU allocator's own events, for the models of the test suite.

python benchmarks/peak_accuracy.py [MODEL ...] [--dtype bfloat16] [--autocast bfloat16] [--channels-last]

Exits with 1 if an estimate is off by more than 1%, or 3% for a model with convolutions or an LSTM.
"""

import argparse
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.peaks import STEPS, converted, estimated_and_real, tolerance
from support.zoo import ZOO


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(ZOO)}; default: all")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--autocast", choices=["bfloat16", "float16"])
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.models) - set(ZOO):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    return options


def main():
    options = parse_options()
    torch.set_num_threads(options.threads)
    autocast = options.autocast and getattr(torch, options.autocast)
    print(
        f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {options.threads} thread(s)"
    )
    print(f"{'model':20} {'step':10} {'estimated':>13} {'real':>13} {'error':>8}")
    misses = 0
    for name in options.models or ZOO:
        torch.manual_seed(0)
        try:
            case = converted(ZOO[name](), getattr(torch, options.dtype), options.channels_last)
        except pytest.skip.Exception as missing:
            print(f"{name:20} skipped: {missing}")
            continue
        for label, step in STEPS.items():
            estimated, real = estimated_and_real(*case, autocast=autocast, **step)
            error = estimated / real - 1
            missed = abs(error) > tolerance(case[0])
            misses += missed
            print(
                f"{name:20} {label:10} {estimated:13,} {real:13,} {error:+8.2%}{'  missed' * missed}",
                flush=True,
            )
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
