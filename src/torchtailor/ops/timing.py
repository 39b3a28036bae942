"""How long one op takes on a device, and how a step's ops share the time with the host that issues them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtailor._torch.storage import dense_parts
from torchtailor.hardware.devices import Device
from torchtailor.hardware.roofline import Kernel, kernel_time, overlapping
from torchtailor.ops.call import Call
from torchtailor.ops.cost import Counts
from torchtailor.ops.registry import Family, TimeRule, rule_of
from torchtailor.ops.rules.factories import fill_time
from torchtailor.ops.rules.indexing import scatter_time
from torchtailor.ops.rules.linalg import transform_time
from torchtailor.ops.rules.matmul import product_time
from torchtailor.ops.rules.movement import rearrange_time
from torchtailor.ops.rules.norms import norm_time
from torchtailor.ops.rules.optimizers import optimizer_time
from torchtailor.ops.rules.pointwise import pointwise_time
from torchtailor.ops.rules.reductions import reduction_time, sort_time
from torchtailor.ops.rules.spatial import pooling_time
from torchtailor.ops.work import Job, footprint
from torchtailor.records.profile import Bound

# For ops whose rule has no `time`, users' ops included. These assume nothing about an op's arguments.
_BY_FAMILY: dict[Family | None, TimeRule] = {
    "matmul": product_time,
    "convolution": product_time,
    "attention": product_time,
    "recurrent": product_time,
    "pointwise": pointwise_time,
    "reduction": reduction_time,
    "norm": norm_time,
    "pooling": pooling_time,
    "indexing": scatter_time,
    "sorting": sort_time,
    "transform": transform_time,
    "optimizer": optimizer_time,
    "copy": rearrange_time,
    "fill": fill_time,
    None: rearrange_time,
}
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
# From this size, the C library always maps a block afresh, and the system clears it page by page.
_ALWAYS_MAPPED = 32 * 2**20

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

    @property
    def busy(self) -> float:
        return self.seconds - self.waiting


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


def kernels_of(job: Job) -> list[Kernel]:
    """The kernels that a call launches, its main kernel first."""
    call = job.call
    tensors = [*call.inputs, *call.outputs]
    if job.counts.family == "view" or not any(tensor.numel() for tensor in tensors):
        return []
    if any(tensor.layout is not torch.strided and not tensor.is_mkldnn for tensor in tensors):
        return [_sparse_kernel(job, tensors)]
    if any(not tensor.numel() for tensor in (*call.inputs[:1], *call.outputs[:1])) or (
        job.counts.family in ("matmul", "convolution", "attention") and not job.counts.macs
    ):
        return rearrange_time(job)
    kernels = (rule_of(call.op).time or _BY_FAMILY[job.counts.family])(job)
    return kernels if job.on_gpu else [*kernels, *_page_faults(job)]


def _sparse_kernel(job: Job, tensors: list[Tensor]) -> Kernel:
    """A sparse op walks the stored entries, and fetches a dense operand's element for each MAC."""
    parts = [part for tensor in tensors for part in dense_parts(tensor)]
    entries = max(dense_parts(each)[-1].numel() for each in tensors if each.layout is not torch.strided)
    fetched = job.counts.macs * parts[-1].element_size()
    return Kernel("indexing", sum(map(footprint, parts)) + fetched, entries)


def _page_faults(job: Job) -> list[Kernel]:
    """The work of first touching the large blocks that a call on a CPU allocates."""
    sizes = [job.counts.workspace, *(() if job.is_in_place else map(footprint, job.call.outputs))]
    fresh = sum(size for size in sizes if size >= _ALWAYS_MAPPED)
    return [Kernel("page faults", 0, fresh, launches=0)] if fresh else []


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
    """The host's time to issue an op's kernels, in units of `Device.op_overhead`."""
    launches = sum(kernel.launches for kernel in kernels)
    listed = len(job.call.inputs) if job.is_foreach or job.counts.family == "optimizer" else 0
    return (
        _HOST_WORK.get(job.counts.family, 1)
        + _EACH_MORE_LAUNCH * max(launches - 1, 0)
        + _EACH_LISTED_TENSOR * listed
    )
