"""Predicted GPU memory against the caching allocator's statistics. It needs a GPU with 16 GB.

python benchmarks/gpu_memory.py [MODEL ...] [--precision bf16]

Exits with 1 if a prediction is outside the tolerances of tests/support/gpu_zoo.py.
"""

import argparse
import itertools
import statistics
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torchtailor as tt
from support.gpu import PRECISIONS, STEPS, on_host, real_gpu_memory
from support.gpu_zoo import GPU_ZOO, tolerances


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "models", nargs="*", metavar="MODEL", help=f"any of {', '.join(GPU_ZOO)}; default: all"
    )
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="default: all")
    options = parser.parse_args()
    if unknown := set(options.models) - set(GPU_ZOO):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this machine has no CUDA device")
    return options


def compare(name, precision):
    """Prints a row for each step, and yields its two errors and whether it missed."""
    dtype, autocast = PRECISIONS[precision]
    case = on_host(GPU_ZOO[name], dtype)
    for label, step in STEPS.items():
        memory = tt.estimate(*case, autocast=autocast, device="cuda", **step).memory
        real = real_gpu_memory(*case, autocast=autocast, **step)
        errors = memory.peak / real.allocated - 1, memory.reserved / real.reserved - 1
        missed = any(abs(error) > most for error, most in zip(errors, tolerances(case[0], step), strict=True))
        cells = (f"{size / 2**20:9,.0f} {error:+7.2%}" for size, error in zip(real, errors, strict=True))
        print(f"{name:20} {precision:9} {label:10}", *cells, "missed" * missed, flush=True)
        yield *errors, missed


def main():
    options = parse_options()
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}; real MiB, and the prediction's error")
    print(f"{'model':20} {'precision':9} {'step':10} {'allocated':>17} {'reserved':>17}")
    rows = []
    for name, precision in itertools.product(options.models or GPU_ZOO, options.precision or PRECISIONS):
        try:
            rows += compare(name, precision)
        except pytest.skip.Exception as missing:
            print(f"{name:20} skipped: {missing}")
    for column, label in enumerate(("allocated", "reserved") if rows else ()):
        sizes = [abs(row[column]) for row in rows]
        print(f"{label}: median {statistics.median(sizes):.2%}, worst {max(sizes):.2%}")
    return int(any(row[2] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
