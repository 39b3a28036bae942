"""The time model's constants. They describe kinds of kernel, and hold for every device of a backend."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    cache_speedup: float
    sharpness: float
    """1 if the units of a kernel take turns, and infinite if they overlap perfectly."""
    latency: float
    """Seconds from the end of one kernel to the end of an empty one after it."""
    cycles: Mapping[str, float]
    """Cycles of one multiprocessor, or one thread, for each step of a kernel."""


# Cycles a step on a GPU and on a CPU. `ops.work` says what a step is.
_CYCLES = {
    "copy": (0.14, 1.7),
    "fill": (0.03, 0.4),
    "pointwise": (0.032, 1.0),
    "division": (0.097, 2.4),
    "transcendental": (0.038, 4.8),
    "select": (0.05, 6.0),
    "strided": (0.71, 7.0),
    "transposed": (1.7, 4.0),
    "shuffle": (1.2, 4.5),
    "foreach": (0.5, None),
    "serial": (700, None),
    "random": (0.64, 27.0),
    "reduction": (0.11, 2.5),
    "softmax": (0.26, 6.0),
    "layer norm": (0.4, 2.3),
    "batch norm": (0.6, 2.2),
    "batch statistics": (0.77, 9.0),
    "pooling": (0.21, 4.6),
    "indexing": (0.25, 8.0),
    "sorting": (0.83, 3.0),
    "transform": (0.05, 0.3),
    "matmul": (0.18, 3.0),
    "scalar matmul": (0.0033, None),
    "unaligned matmul": (0.0011, None),
    "convolution": (0.00033, 6.3),
    "direct convolution": (0.028, None),
    "layout": (0.52, None),
    "depthwise": (0.042, 3.5),
    "plain depthwise": (0.14, 4.0),
    "flash attention": (0.0021, 0.11),
    "cudnn attention": (0.0015, None),
    "efficient attention": (0.0044, None),
    "recurrent": (4.8, 90.0),
    "page faults": (None, 1.2),
}


def _cycles(column: int) -> dict[str, float]:
    return {kind: cycles for kind, row in _CYCLES.items() if (cycles := row[column]) is not None}


CONSTANTS = {
    "cuda": Constants(cache_speedup=2.5, sharpness=3, latency=2.2e-6, cycles=_cycles(0)),
    "cpu": Constants(cache_speedup=2.5, sharpness=2, latency=1e-6, cycles=_cycles(1)),
}
