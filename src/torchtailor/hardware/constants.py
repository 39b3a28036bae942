"""The time model's constants. They describe kinds of kernel, and hold for every device of a backend."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    streaming: float
    """The share of the memory's peak bandwidth that a plain copy reaches."""
    cache_speedup: float
    sharpness: float
    """1 if the units of a kernel take turns, and infinite if they overlap perfectly."""
    latency: float
    """Seconds from the end of one kernel to the end of an empty one after it."""
    grain: int
    """Steps that make it worth waking another thread."""
    cycles: Mapping[str, float]
    """Cycles of one multiprocessor, or one thread, for each step of a kernel."""


# Cycles a step on a GPU and on a CPU. `ops.work` says what a step is.
_CYCLES = {
    "copy": (0.05, 1.4),
    "pointwise": (0.05, 0.8),
    "division": (0.1, 2.2),
    "transcendental": (0.05, 6.0),
    "select": (0.05, 5.0),
    "strided": (0.66, 4.5),
    "transposed": (1.5, 5.0),
    "shuffle": (1.2, 1.8),
    "foreach": (0.3, None),
    "random": (0.6, 22.0),
    "reduction": (0.14, 1.0),
    "softmax": (0.28, 5.5),
    "layer norm": (0.42, 2.0),
    "batch norm": (0.58, 1.3),
    "batch statistics": (0.72, 8.0),
    "pooling": (0.17, 4.0),
    "indexing": (0.2, 8.0),
    "sorting": (0.8, 4.0),
    "transform": (0.05, 0.3),
    "matmul": (0.13, 2.5),
    "scalar matmul": (0.004, None),
    "unaligned matmul": (0.0012, None),
    "convolution": (0.0005, 5.0),
    "direct convolution": (0.025, None),
    "layout": (0.39, None),
    "depthwise": (0.044, 1.8),
    "plain depthwise": (0.13, 2.4),
    "flash attention": (0.0021, 0.12),
    "cudnn attention": (0.0012, None),
    "efficient attention": (0.0042, None),
    "recurrent": (0.6, 6.0),
    "page faults": (None, 1.0),
}


def _cycles(column: int) -> dict[str, float]:
    return {kind: cycles for kind, row in _CYCLES.items() if (cycles := row[column]) is not None}


CONSTANTS = {
    "cuda": Constants(
        streaming=0.9, cache_speedup=2.5, sharpness=3, latency=2.2e-6, grain=0, cycles=_cycles(0)
    ),
    "cpu": Constants(
        streaming=1.0, cache_speedup=1.5, sharpness=2, latency=1e-6, grain=32768, cycles=_cycles(1)
    ),
}
