"""The figures that describe one device."""

from dataclasses import dataclass
from typing import Literal

import torch

Precision = torch.dtype | Literal["tf32"]


@dataclass(frozen=True)
class Specification:
    name: str
    backend: Literal["cpu", "cuda"]
    memory: int
    """Bytes, as CUDA reports them: less than the figure on the box."""
    peaks: tuple[tuple[str, float], ...]
    """Dense FLOP/s of matrix products, by `precision_name`."""
    bandwidth: float
    """Bytes per second, to and from the device's memory."""
    capability: tuple[int, int]
    """CUDA's compute capability; `(0, 0)` for a CPU."""
    multiprocessors: int
    """For a CPU, threads."""
    cache: int
    """Bytes of the last-level cache."""
    link_bandwidth: float
    """Bytes per second to a neighbour, one way."""
    source: str

    @property
    def flops(self) -> dict[Precision, float]:
        return {name if name == "tf32" else getattr(torch, name): peak for name, peak in self.peaks}

    def peak(self, precision: Precision) -> float:
        """A precision with no units of its own runs at the speed of float32."""
        peaks = dict(self.peaks)
        return peaks.get(precision_name(precision), peaks["float32"])


def precision_name(precision: Precision | str) -> str:
    return str(precision).removeprefix("torch.")
