"""The devices of this machine: typical figures, or those that calibration measured."""

import contextlib
import dataclasses
import functools
import math
import os
import platform
from pathlib import Path

import torch

from torchtailor.errors import InputError
from torchtailor.hardware.calibration import Calibration, stored_for
from torchtailor.hardware.catalogue import CATALOGUE, find_gpu
from torchtailor.hardware.specification import Specification

_CLOCK = 3e9
# float32 FLOPs a cycle: two fused multiply-add units of the vectors' width.
_FLOPS_PER_CYCLE = {"AVX512": 44, "AVX2": 28}
_NARROW_FLOPS_PER_CYCLE = 20
# Most CPUs have no 16-bit arithmetic, and convert each number.
_SHARE_OF_FLOAT32 = {"float64": 0.5, "float32": 1.0, "float16": 0.2, "bfloat16": 0.2}
_THREAD_BANDWIDTH = 20e9
# How each figure grows with the number of threads, as a power. Memory saturates early.
_FLOPS_GROWTH, _BANDWIDTH_GROWTH = 0.9, 0.5


def local_cpu() -> Specification:
    threads = torch.get_num_threads()
    typical = typical_cpu(threads)
    if not (stored := stored_for(cpu_name())):
        return typical
    nearest = min(stored, key=lambda each: abs(math.log(each.multiprocessors / threads)))
    return _with_threads(nearest, threads).applied_to(typical)


def typical_cpu(threads: int) -> Specification:
    width = _FLOPS_PER_CYCLE.get(torch.backends.cpu.get_cpu_capability(), _NARROW_FLOPS_PER_CYCLE)
    single = width * _CLOCK * threads**_FLOPS_GROWTH
    return Specification(
        name="cpu",
        backend="cpu",
        memory=_cpu_memory(),
        peaks=tuple((precision, share * single) for precision, share in _SHARE_OF_FLOAT32.items()),
        sustained=0.85,
        bandwidth=_THREAD_BANDWIDTH * threads**_BANDWIDTH_GROWTH,
        streaming=1.0,
        capability=(0, 0),
        multiprocessors=threads,
        clock=_CLOCK,
        cache=32 * 2**20,
        link_bandwidth=2e9,
        op_overhead=8e-6,
        source="a typical CPU, uncalibrated",
    )


def _with_threads(calibration: Calibration, threads: int) -> Calibration:
    ratio = threads / calibration.multiprocessors
    return dataclasses.replace(
        calibration,
        flops={precision: rate * ratio**_FLOPS_GROWTH for precision, rate in calibration.flops.items()},
        bandwidth=calibration.bandwidth * ratio**_BANDWIDTH_GROWTH,
    )


@functools.cache
def cpu_name() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@functools.cache
def _cpu_memory() -> int:
    """The machine's memory, or its container's if that is less."""
    sizes = []
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(sizes, default=16 * 2**30)


def local_gpu(index: int | None) -> Specification:
    typical = typical_gpu(index)
    stored = stored_for(torch.cuda.get_device_name(index))
    return stored[0].applied_to(typical) if stored else typical


def typical_gpu(index: int | None) -> Specification:
    """The GPU's entry in the catalogue, with the size that this very card reports."""
    if not torch.cuda.is_available() or (index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"This machine has no CUDA device{'' if index is None else f' {index}'}. "
            f"Name the GPU to predict for: {', '.join(CATALOGUE)}."
        )
    card = torch.cuda.get_device_properties(index)
    capability = (card.major, card.minor)
    entry = find_gpu(card.name) or _scaled_relative(card.name, capability, card.multi_processor_count)
    return dataclasses.replace(
        entry,
        memory=card.total_memory,
        capability=capability,
        multiprocessors=card.multi_processor_count,
        cache=card.L2_cache_size,
    )


def _scaled_relative(name: str, capability: tuple[int, int], multiprocessors: int) -> Specification:
    """For a GPU that the catalogue lacks: the nearest of its generation, scaled by multiprocessors."""

    def distance(gpu: Specification) -> tuple[int, ...]:
        major, minor = (abs(theirs - ours) for theirs, ours in zip(gpu.capability, capability, strict=True))
        return major, minor, abs(gpu.multiprocessors - multiprocessors)

    relative = min(CATALOGUE.values(), key=distance)
    ratio = multiprocessors / relative.multiprocessors
    return dataclasses.replace(
        relative,
        name=name,
        peaks=tuple((precision, peak * ratio) for precision, peak in relative.peaks),
        bandwidth=relative.bandwidth * ratio,
        source=f"scaled from {relative.name}, uncalibrated",
    )
