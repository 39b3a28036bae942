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


_CUDA_CYCLES = {
    "copy": 0.05,
    "pointwise": 0.05,
    "transcendental": 0.05,
    "select": 0.05,
    "strided": 0.62,
    "transposed": 1.6,
    "shuffle": 2.3,
    "foreach": 0.3,
    "random": 0.5,
    "reduction": 0.2,
    "softmax": 0.3,
    "layer norm": 0.42,
    "batch norm": 0.55,
    "batch statistics": 0.7,
    "pooling": 0.22,
    "indexing": 0.2,
    "sorting": 0.5,
    "transform": 0.05,
    "matmul": 0.1,
    "scalar matmul": 0.004,
    "unaligned matmul": 0.0011,
    "convolution": 0.0003,
    "direct convolution": 0.02,
    "layout": 0.35,
    "depthwise": 0.05,
    "plain depthwise": 0.127,
    "flash attention": 0.0018,
    "cudnn attention": 0.0007,
    "efficient attention": 0.004,
    "recurrent": 0.3,
}
_CPU_CYCLES = dict.fromkeys([*_CUDA_CYCLES, "page faults"], 1.0)

CONSTANTS = {
    "cuda": Constants(
        streaming=0.9, cache_speedup=2.5, sharpness=3, latency=2.2e-6, grain=0, cycles=_CUDA_CYCLES
    ),
    "cpu": Constants(
        streaming=1.0, cache_speedup=2.0, sharpness=2, latency=1e-6, grain=32768, cycles=_CPU_CYCLES
    ),
}
