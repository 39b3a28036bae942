"""How long one kernel takes: as long as the busiest of the matrix units, the memory and the cores."""

from typing import NamedTuple

from torchtailor.hardware.constants import CONSTANTS
from torchtailor.hardware.specification import Specification

# On a CPU, torch wakes a thread for so many steps, and loops speed up with this power of the threads.
_GRAIN, _THREAD_GROWTH = 32768, 0.65


class Kernel(NamedTuple):
    kind: str
    """A key of `Constants.cycles`."""
    traffic: float
    """Bytes read and written."""
    steps: float = 0
    """Work for the ordinary cores, in the unit of its kind: mostly elements, padding included."""
    flops: float = 0
    """Work for the matrix units, padding included."""
    precision: str = "float32"
    launches: float = 1


class KernelTime(NamedTuple):
    seconds: float
    compute: float
    """Seconds that the matrix units would need alone."""
    latency: float


def kernel_time(kernel: Kernel, device: Specification) -> KernelTime:
    constants = CONSTANTS[device.backend]
    compute = kernel.flops and kernel.flops / (device.peak(kernel.precision) * device.sustained)
    memory = _uncached_bytes(kernel, device) / (device.bandwidth * device.streaming)
    cycles = kernel.steps * constants.cycles[kernel.kind]
    cores = cycles / (_busy_cores(kernel, device) * device.clock)
    latency = kernel.launches * constants.latency
    seconds = latency + overlapping(compute, memory, cores, sharpness=constants.sharpness)
    return KernelTime(seconds, max(compute, cores) if kernel.flops else 0.0, latency)


def overlapping(*times: float, sharpness: float) -> float:
    """A maximum with a rounded corner, since units that are about equally busy get in each other's way."""
    longest = max(times)
    return longest and longest * float(
        sum((time / longest) ** sharpness for time in times) ** (1 / sharpness)
    )


def _uncached_bytes(kernel: Kernel, device: Specification) -> float:
    """Small tensors are still in the cache from the op that made them. A product's weights are not."""
    if kernel.flops:
        return kernel.traffic
    cached = 1 / (1 + (2 * kernel.traffic / device.cache) ** 2)
    return kernel.traffic * (1 - cached * (1 - 1 / CONSTANTS[device.backend].cache_speedup))


def _busy_cores(kernel: Kernel, device: Specification) -> float:
    if device.backend == "cuda":
        return device.multiprocessors
    if kernel.kind == "random":  # The CPU's generator is one sequence.
        return 1
    return float(min(device.multiprocessors**_THREAD_GROWTH, 1 + kernel.steps / _GRAIN))
