"""The kernels that an op launches, and the work that each gives the device."""

from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.work import convolution, elementwise, products, reductions  # noqa: F401 (they fill the tables)
from torchtailor.ops.work.job import BY_FAMILY, BY_NAME, Job
from torchtailor.ops.work.traffic import footprint

_ALWAYS_MAPPED = 32 * 2**20


def kernels_of(job: Job) -> list[Kernel]:
    """The op's main kernel comes first."""
    call = job.call
    if job.counts.family == "view" or not any(tensor.numel() for tensor in (*call.inputs, *call.outputs)):
        return []
    if any(not tensor.numel() for tensor in (*call.inputs[:1], *call.outputs[:1])) or (
        job.counts.family in ("matmul", "convolution", "attention") and not job.counts.macs
    ):
        return BY_FAMILY["copy"](job)
    named = BY_NAME.get(job.name) if call.op.namespace == "aten" and not job.is_foreach else None
    if job.is_foreach and job.counts.family not in ("reduction", "matmul"):
        named = BY_FAMILY["pointwise"]
    kernels = (named or BY_FAMILY[job.counts.family])(job)
    return kernels if job.on_gpu else [*kernels, *_page_faults(job)]


def _page_faults(job: Job) -> list[Kernel]:
    """The C library maps each large block afresh, and the system then clears it page by page."""
    sizes = [job.counts.workspace, *(() if job.is_in_place else map(footprint, job.call.outputs))]
    fresh = sum(size for size in sizes if size >= _ALWAYS_MAPPED)
    return [Kernel("page faults", 0, fresh, launches=0)] if fresh else []
