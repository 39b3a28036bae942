"""Measures this machine for the time model."""

import dataclasses
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchtailor._torch.intercept import Intercept
from torchtailor._torch.schema import Op
from torchtailor.hardware.calibration import Calibration
from torchtailor.hardware.constants import CONSTANTS
from torchtailor.hardware.local import cpu_name, typical_cpu, typical_gpu
from torchtailor.hardware.specification import Specification, precision_name
from torchtailor.ops.call import Call
from torchtailor.ops.cost import count
from torchtailor.ops.timing import busy_time, calibration_kinds, host_work
from torchtailor.ops.work import kernels_of
from torchtailor.ops.work.job import Job
from torchtailor.profiling.probes import probes

_HALVES = (torch.bfloat16, torch.float16)
# The time of a shorter op is mostly that of observing it.
_SHORTEST = 30e-6
_GPU_REPEATS = 4


class Effort(NamedTuple):
    """How large the probes are, and how long each measurement may go on after its first run."""

    width: int
    batch: int
    copied_bytes: int
    seconds: float


_EFFORTS = {"cpu": Effort(256, 2, 2**27, 0.6), "cuda": Effort(1024, 8, 2**29, 0.3)}


class Sample(NamedTuple):
    """One op of a probe."""

    kinds: tuple[str, ...]
    predicted: float
    host_work: float
    measured: float


def calibrate(where: torch.device, effort: Effort | None = None) -> list[Calibration]:
    """A GPU's figures, or the CPU's with one thread and with all that torch uses."""
    effort = effort or _EFFORTS[where.type]
    if where.type == "cuda":
        typical = typical_gpu(where.index)
        with torch.cuda.device(where), torch.random.fork_rng([where]):
            return [_calibration(torch.cuda.get_device_name(where), typical, where, effort)]
    threads, calibrations = torch.get_num_threads(), []
    try:
        for used in sorted({1, threads}):
            torch.set_num_threads(used)
            scaled = effort._replace(batch=effort.batch * min(1 + used // 4, 4))
            with torch.random.fork_rng([]):
                calibrations.append(_calibration(cpu_name(), typical_cpu(used), where, scaled))
    finally:
        torch.set_num_threads(threads)
    return calibrations


def _calibration(hardware: str, typical: Specification, where: torch.device, effort: Effort) -> Calibration:
    halves = [half for half in _HALVES if where.type == "cpu" or typical.has_units(half)]
    dtypes = (torch.float64, torch.float32, *halves)
    rough = Calibration(
        hardware=hardware,
        multiprocessors=typical.multiprocessors,
        flops={precision_name(dtype): _product_rate(dtype, where, effort) for dtype in dtypes},
        bandwidth=_copy_rate(where, effort) / CONSTANTS[typical.backend].streaming,
        op_overhead=typical.op_overhead,
        corrections={},
    )
    device = rough.applied_to(typical)
    samples = [
        sample for step in _probe_steps(device, where, effort) for sample in observe(step, device, effort)
    ]
    corrected = dataclasses.replace(rough, corrections=corrections(samples))
    return dataclasses.replace(
        corrected, op_overhead=_op_overhead(corrected.applied_to(typical), where, effort)
    )


def _probe_steps(device: Specification, where: torch.device, effort: Effort) -> Iterator[Callable[[], None]]:
    """In float32, and in 16 bits where that is fast enough to be used."""
    halves = [
        half
        for half in _HALVES
        if device.has_units(half) and device.peak(half) > 1.2 * device.peak("float32")
    ]
    for autocast in (None, *halves):
        for probe in probes(where, effort.width, effort.batch, autocast):
            yield from probe.steps()


def corrections(samples: list[Sample]) -> dict[str, float]:
    """Measured over predicted time, for each kind of op."""
    by_kind: defaultdict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        if min(sample.predicted, sample.measured) > _SHORTEST:
            for kind in sample.kinds:
                by_kind[kind].append(sample)
    return {
        kind: sum(sample.measured for sample in group) / sum(sample.predicted for sample in group)
        for kind, group in sorted(by_kind.items())
    }


def observe(step: Callable[[], None], device: Specification, effort: Effort) -> list[Sample]:
    """Each op of a step, timed in its place so that it finds the caches as a real one does."""
    described: list[Sample] = []
    runs: list[list[float]] = []

    def describe(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(op, args, kwargs, op(*args, **kwargs), device.backend)
        job = Job(call, count(call), device)
        kernels = kernels_of(job)
        kinds = calibration_kinds(job, kernels) if kernels else ()
        described.append(Sample(kinds, busy_time(job, kernels)[0], host_work(job, kernels), 0.0))
        return call.result

    def time_op(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_long = described[len(runs[-1])].predicted > _SHORTEST
        timer = _on_gpu if device.backend == "cuda" and is_long else _on_host
        result, seconds = timer(lambda: op(*args, **kwargs))
        runs[-1].append(seconds)
        return result

    step()
    with Intercept(describe):
        step()
    for _ in _rounds(effort.seconds):
        runs.append([])
        with Intercept(time_op):
            step()
    medians = map(statistics.median, zip(*runs, strict=True))
    return [sample._replace(measured=median) for sample, median in zip(described, medians, strict=True)]


def _on_host(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def _on_gpu(run: Callable[[], Any]) -> tuple[Any, float]:
    """The first run keeps the GPU busy while the timed ones are launched."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    result = run()
    start.record()
    for _ in range(_GPU_REPEATS):
        run()
    end.record()
    end.synchronize()
    return result, start.elapsed_time(end) / 1e3 / _GPU_REPEATS


def _rounds(seconds: float) -> Iterator[int]:
    """At least one round, and up to nine while there is time."""
    deadline = time.monotonic() + seconds
    for index in range(9):
        yield index
        if time.monotonic() > deadline:
            return


def _typical_seconds(run: Callable[[], Any], where: torch.device, seconds: float) -> float:
    run()
    timer = _on_gpu if where.type == "cuda" else _on_host
    return statistics.median(timer(run)[1] for _ in _rounds(seconds))


def _product_rate(dtype: torch.dtype, where: torch.device, effort: Effort) -> float:
    """FLOP/s of a linear layer, doubled in size until it takes long enough: some dtypes are very slow."""
    size = 64
    while True:
        matrix = torch.randn(size, size, dtype=dtype, device=where)
        seconds = _typical_seconds(functools.partial(torch.mm, matrix, matrix.mT), where, effort.seconds / 2)
        if seconds > effort.seconds / 60 or size >= 8 * effort.width:
            return 2 * size**3 / seconds
        size *= 2


def _copy_rate(where: torch.device, effort: Effort) -> float:
    """Bytes per second, read and written."""
    source, target = torch.ones(2, effort.copied_bytes // 4, device=where)
    seconds = _typical_seconds(lambda: torch.neg(source, out=target), where, effort.seconds)
    return 2 * effort.copied_bytes / seconds


def _op_overhead(device: Specification, where: torch.device, effort: Effort) -> float:
    """From probes so small that nearly all their time is the host's."""
    seconds = work = 0.0
    for step in (step for probe in probes(where, width=16, batch=1) for step in probe.steps()):
        samples = observe(step, device, effort._replace(seconds=0))
        whole = _typical_seconds(step, where, effort.seconds)
        busy = sum(sample.predicted for sample in samples) if device.backend == "cpu" else 0.0
        seconds += max(whole - busy, whole / 2)
        work += sum(sample.host_work for sample in samples)
    return seconds / work
