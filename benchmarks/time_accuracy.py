"""Predicted step times against real ones on this machine, for the models of the test suite.

python benchmarks/time_accuracy.py [MODEL ...] [--device cuda] [--threads N] [--scale N]

Run `torchtailor calibrate` first, and nothing else meanwhile. Exits with 1 if the median error is over 20%.
"""

import argparse
import functools
import statistics
import sys
from pathlib import Path

import pytest
import torch

import torchtailor as tt
from torchtailor.hardware.devices import resolve_device

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.gpu_zoo import GPU_ZOO
from support.step_times import real_seconds, real_step
from support.zoo import ZOO

STEPS = {
    "inference": {},
    "training": {"train": True, "optimizer": functools.partial(torch.optim.AdamW, lr=1e-9)},
}


def build(name, device, scale):
    """The CPU's models are shrunk for the tests, so their batches are repeated."""
    with torch.device(device):
        model, args, kwargs = (GPU_ZOO if device == "cuda" else ZOO)[name]()

    def enlarge(tensor):
        return torch.cat([tensor.to(device)] * scale, dim=int(isinstance(model, torch.nn.LSTM)))

    return model.to(device), tuple(map(enlarge, args)), {key: enlarge(value) for key, value in kwargs.items()}


def compare(name, options):
    case = build(name, options.device, options.scale or (1 if options.device == "cuda" else 4))
    for autocast in (None, torch.bfloat16) if options.device == "cuda" else (None,):
        for label, step in STEPS.items():
            predicted = tt.estimate(*case, autocast=autocast, **step).seconds.total
            real = real_seconds(real_step(*case, autocast=autocast, **step), on_gpu=options.device == "cuda")
            times = f"{predicted * 1e3:9.2f} {real * 1e3:9.2f} {predicted / real - 1:+7.0%}"
            print(f"{name:20} {label:10} {'autocast' if autocast else 'float32':9} {times}", flush=True)
            yield abs(predicted / real - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(ZOO)}; default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--scale", type=int, help="multiplies the batch; default: 4 on a CPU, 1 on a GPU")
    options = parser.parse_args()
    if unknown := set(options.models) - set(ZOO):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    torch.set_num_threads(options.threads)
    device = resolve_device(options.device, torch.device("cpu"))
    print(f"torch {torch.__version__}, {device.name} ({device.source}), {options.threads} thread(s)")
    print(f"{'model':41} {'predicted':>9} {'real, ms':>9} {'error':>7}")
    errors = []
    for name in options.models or ZOO:
        torch.manual_seed(0)
        try:
            errors.extend(compare(name, options))
        except (pytest.skip.Exception, tt.TailorError) as reason:
            print(f"{name:20} skipped: {reason!s:.200}")
    median = statistics.median(errors)
    print(f"{len(errors)} steps: median error {median:.1%}, largest {max(errors):.0%}")
    return int(median > 0.2)


if __name__ == "__main__":
    sys.exit(main())
