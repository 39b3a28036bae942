"""The figures that describe one device."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import torch

Precision = torch.dtype | Literal["tf32"]

# The integer and 8-bit types that matrix units take run at one rate.
_SAME_RATE = {
    **dict.fromkeys(("float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"), "float8_e4m3fn"),
    **dict.fromkeys(("uint8", "qint8", "quint8"), "int8"),
}


@dataclass(frozen=True)
class Specification:
    name: str
    backend: Literal["cpu", "cuda"]
    memory: int
    """Bytes, as CUDA reports them: fewer than the figure on the box."""
    peaks: tuple[tuple[str, float], ...]
    """Dense FLOP/s of matrix products, by `precision_name`."""
    sustained: float
    """The share of its peak that the largest products reach, before any `throttle`."""
    bandwidth: float
    """Bytes per second, to and from the device's memory."""
    streaming: float
    """The share of `bandwidth` that a plain copy reaches."""
    capability: tuple[int, int]
    """CUDA's compute capability, or what ROCm reports as such; `(0, 0)` for a CPU."""
    multiprocessors: int
    """For a CPU, threads."""
    clock: float
    cache: int
    """Bytes of the last-level cache."""
    link_bandwidth: float
    """Bytes per second to a neighbour, one way."""
    op_overhead: float
    """Seconds that Python, the dispatcher and autograd spend on a plain op."""
    source: str
    corrections: tuple[tuple[str, float], ...] = ()
    """From calibration: measured over predicted time, by kind of op."""
    vendor: Literal["nvidia", "amd"] = "nvidia"
    """Of a GPU. torch calls both `cuda`."""
    throttle: float = 1.0
    """The share of its clock that it keeps at its power limit."""

    @property
    def flops(self) -> dict[Precision, float]:
        return {"tf32" if name == "tf32" else getattr(torch, name): peak for name, peak in self.peaks}

    def has_units(self, precision: Precision | str) -> bool:
        name = precision_name(precision)
        return name in self._peaks or _SAME_RATE.get(name) in self._peaks

    def peak(self, precision: Precision | str) -> float:
        """A precision with no units of its own runs at the speed of float32."""
        name = precision_name(precision)
        return self._peaks.get(name) or self._peaks.get(_SAME_RATE.get(name, "")) or self._peaks["float32"]

    def scaled(self, multiprocessors: int, boost_clock: float = 0) -> "Specification":
        """Return this GPU with other multiprocessors and, if one is given, another boost clock."""
        # The datasheet's peaks assume the boost clock, which is also the one that a driver reports.
        own_clock = self.peak("float32") / (2 * float32_lanes(self.capability) * self.multiprocessors)
        speedup = boost_clock / own_clock or 1.0
        factor = speedup * multiprocessors / self.multiprocessors
        peaks = tuple((precision, peak * factor) for precision, peak in self.peaks)
        return replace(self, peaks=peaks, multiprocessors=multiprocessors, clock=self.clock * speedup)

    def correction(self, kind: str) -> float | None:
        return self._corrections.get(kind)

    @functools.cached_property
    def _peaks(self) -> dict[str, float]:
        return dict(self.peaks)

    @functools.cached_property
    def _corrections(self) -> dict[str, float]:
        return dict(self.corrections)


def precision_name(precision: Precision | str) -> str:
    return str(precision).removeprefix("torch.")


def float32_lanes(capability: tuple[int, int]) -> int:
    """The float32 multiply-adds that a multiprocessor does in a cycle."""
    return 64 if capability[0] == 7 or capability in ((6, 0), (8, 0)) else 128
