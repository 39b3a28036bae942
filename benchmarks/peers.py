"""Counts and peaks of the test suite's models, by torchtailor and by other tools, against the truth.

    python benchmarks/peers.py

MACs are compared with an unfused real run, and the peak of a training step with the allocator's own events.
fvcore is included if it is installed.
"""

import importlib.util
import logging
import sys
import warnings
from pathlib import Path

import torch
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils.flop_counter import FlopCounterMode

import torchtailor as tt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.allocator import default_loss, real_peak, tensors_of
from support.reference_macs import reference_macs
from support.zoo import ZOO


class Positional(torch.nn.Module):
    """fvcore passes no keywords, and traces only tensors."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        count = len(inputs) - len(self.names)
        return tuple(
            tensors_of(self.model(*inputs[:count], **dict(zip(self.names, inputs[count:], strict=True))))
        )


def flop_counter(model, args, kwargs, train):
    with torch.set_grad_enabled(train), FlopCounterMode(display=False) as counter:
        output = model.train(train)(*args, **kwargs)
        if train:
            default_loss(output).backward()
    model.zero_grad()
    return counter.get_total_flops() // 2


def fvcore(model, args, kwargs):
    from fvcore.nn import FlopCountAnalysis

    by_op = FlopCountAnalysis(Positional(model, list(kwargs)).eval(), (*args, *kwargs.values())).by_operator()
    return sum(
        count for op, count in by_op.items() if op in ("conv", "linear", "addmm", "matmul", "bmm", "einsum")
    )


def mem_tracker(model, args, kwargs):
    tracker = MemTracker()
    tracker.track_external(model.train(), *tensors_of([args, kwargs]))
    with tracker:
        default_loss(model(*args, **kwargs)).backward()
    model.zero_grad()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def errors(model, args, kwargs):
    """Each tool's relative error, or `None` where it fails."""
    inference, training = (sum(reference_macs(model, args, kwargs, train=train)) for train in (False, True))
    peak, ours = real_peak(model, args, kwargs, train=True), tt.estimate(model, args, kwargs, train=True)
    tools = {
        "inference MACs: torchtailor": (inference, lambda: tt.estimate(model, args, kwargs).macs.total),
        "inference MACs: FlopCounterMode": (inference, lambda: flop_counter(model, args, kwargs, False)),
        "training MACs: torchtailor": (training, lambda: ours.macs.total),
        "training MACs: FlopCounterMode": (training, lambda: flop_counter(model, args, kwargs, True)),
        "training peak: torchtailor": (peak, lambda: ours.memory.peak),
        "training peak: MemTracker": (peak, lambda: mem_tracker(model, args, kwargs)),
    }
    if importlib.util.find_spec("fvcore"):
        tools["inference MACs: fvcore"] = inference, lambda: fvcore(model, args, kwargs)
    found = {}
    for name, (truth, run) in tools.items():
        try:
            found[name] = run() / truth - 1
        except Exception:
            found[name] = None
    return found


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = {name: errors(*build()) for name, build in ZOO.items()}
    for tool in sorted(next(iter(results.values()))):
        ran = {model: found[tool] for model, found in results.items() if found[tool] is not None}
        tolerance, verdict = (0.01, "within 1%") if "peak" in tool else (0, "exact")
        right = sum(abs(error) <= tolerance for error in ran.values())
        worst = max(ran, key=lambda model: abs(ran[model]))
        print(
            f"{tool:33}{right:3} of {len(results)} {verdict}, {len(results) - len(ran)} failed, "
            f"worst {ran[worst]:+.2%} ({worst})"
        )


if __name__ == "__main__":
    main()
