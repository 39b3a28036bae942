"""How long one op takes on a device, and how a step's ops share the time with the host that issues them."""

from collections.abc import Sequence
from typing import NamedTuple

from torchtailor.hardware.devices import Device
from torchtailor.hardware.roofline import Kernel, kernel_time, overlapping
from torchtailor.ops.call import Call
from torchtailor.ops.cost import Counts
from torchtailor.ops.registry import Family
from torchtailor.ops.work import kernels_of
from torchtailor.ops.work.job import Job
from torchtailor.records.profile import Bound

# The host's work for an op, in units of `Device.op_overhead`. Libraries look up a plan for each call.
_HOST_WORK: dict[Family | None, float] = {
    "view": 0.3,
    "matmul": 2,
    "norm": 2,
    "convolution": 3,
    "attention": 4,
    "recurrent": 8,
}
_EACH_MORE_LAUNCH, _EACH_LISTED_TENSOR = 0.3, 0.05
_QUEUE_SHARPNESS = 8

ANY_KIND = "any"
"""The name of the correction for ops that have none of their own."""


class OpTime(NamedTuple):
    seconds: float
    bound: Bound
    """What takes the largest share of the time. Moving and addressing elements counts as `bandwidth`."""
    waiting: float = 0.0
    """The part of `seconds` in which a GPU waits for the host, unless earlier ops keep it busy."""
    slack: float = 0.0
    """How much longer a GPU needs for the op than the host does."""
    busy_bound: Bound = "launch"
    """The bound when the GPU never waits."""
    peak: float = 1.0
    """FLOP/s of the units that compute its products."""


def op_time(call: Call, counts: Counts, device: Device) -> OpTime:
    """The time of an op that is repeated on its own."""
    job = Job(call, counts, device)
    kernels = kernels_of(job)
    busy, bound = busy_time(job, kernels)
    host = host_work(job, kernels) * device.op_overhead
    overall: Bound = "launch" if host > busy else bound
    peak = device.peak(kernels[0].precision if kernels else "float32")
    if not job.on_gpu:
        return OpTime(busy + host, overall, busy_bound=overall, peak=peak)
    return OpTime(max(busy, host), overall, max(host - busy, 0.0), max(busy - host, 0.0), bound, peak)


def op_seconds(call: Call, counts: Counts, device: Device) -> float:
    return op_time(call, counts, device).seconds


def overlapped(times: Sequence[OpTime]) -> list[OpTime]:
    """A step's times, given that the host runs ahead of a GPU: long kernels hide the launch of short ones."""
    waiting = sum(time.waiting for time in times)
    if not waiting:
        return list(times)
    alone = sum(time.seconds for time in times)
    busy, host = alone - waiting, alone - sum(time.slack for time in times)
    kept = min((overlapping(busy, host, sharpness=_QUEUE_SHARPNESS) - busy) / waiting, 1.0)
    return [_with_waiting(time, kept * time.waiting) if time.waiting else time for time in times]


def _with_waiting(time: OpTime, waiting: float) -> OpTime:
    busy = time.seconds - time.waiting
    return time._replace(
        seconds=busy + waiting, waiting=waiting, bound="launch" if waiting > busy else time.busy_bound
    )


def busy_time(job: Job, kernels: Sequence[Kernel]) -> tuple[float, Bound]:
    """The device's own time for an op's kernels."""
    if not kernels:
        return 0.0, "launch"
    seconds, compute, latency = map(
        sum, zip(*(kernel_time(each, job.device) for each in kernels), strict=True)
    )
    shares: dict[Bound, float] = {
        "compute": compute,
        "launch": latency,
        "bandwidth": seconds - compute - latency,
    }
    corrections = (job.device.correction(kind) for kind in (*calibration_kinds(job, kernels), ANY_KIND))
    correction = next(filter(None, corrections), 1.0) if job.device.corrections else 1.0
    return seconds * correction, max(shares, key=shares.__getitem__)


def calibration_kinds(job: Job, kernels: Sequence[Kernel]) -> tuple[str, ...]:
    """The names under which calibration corrects this op, the most particular first."""
    kind, precision = kernels[0].kind, kernels[0].precision
    kind += "" if precision == "float32" else f" in {precision}"
    return f"{kind}: {job.name}", kind


def host_work(job: Job, kernels: Sequence[Kernel]) -> float:
    """In units of `Device.op_overhead`."""
    launches = sum(kernel.launches for kernel in kernels)
    listed = len(job.call.inputs) if job.is_foreach or job.counts.family == "optimizer" else 0
    return (
        _HOST_WORK.get(job.counts.family, 1)
        + _EACH_MORE_LAUNCH * max(launches - 1, 0)
        + _EACH_LISTED_TENSOR * listed
    )
