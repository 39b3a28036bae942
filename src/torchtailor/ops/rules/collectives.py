"""Collectives of `torch.distributed`, and the copies that FSDP makes around them.

A collective's rule gives what it costs the compute stream. `trace/collectives.py` books the transfer itself.
"""

from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.call import tensors_in
from torchtailor.ops.registry import Effect, Exchange, rule
from torchtailor.ops.work import Job, footprint


def _no_kernel(job: Job) -> list[Kernel]:
    return []


def _copy_time(job: Job) -> list[Kernel]:
    """Read the first argument, and write as many elements. The target may be much larger than that."""
    sources, target = tensors_in(job.call[0]), job.call.inputs[-1]
    elements = sum(source.numel() for source in sources)
    return [Kernel("copy", sum(map(footprint, sources)) + elements * target.element_size(), elements)]


# For each kind, the ops that write into their first argument, and the functional ones.
_COLLECTIVES: dict[Exchange, tuple[str, str]] = {
    "all-reduce": ("allreduce_ allreduce_coalesced_ barrier", "all_reduce_ all_reduce_coalesced_"),
    "all-gather": (
        "_allgather_base_ allgather_ allgather_coalesced_ allgather_into_tensor_coalesced_ gather_",
        "all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced",
    ),
    "reduce-scatter": (
        "_reduce_scatter_base_ reduce_scatter_ reduce_scatter_tensor_coalesced_ reduce_",
        "reduce_scatter_tensor reduce_scatter_tensor_out reduce_scatter_tensor_coalesced",
    ),
    "all-to-all": ("alltoall_ alltoall_base_", "all_to_all_single"),
    "broadcast": ("broadcast_ scatter_ send recv_ recv_any_source_", "broadcast_"),
    "wait": ("monitored_barrier_", "wait_tensor wait_tensors"),
}
for _kind, (_in_place, _functional) in _COLLECTIVES.items():
    rule(_in_place, "copy", time=_no_kernel, exchange=_kind, library="c10d")
    rule(_functional, "copy", time=_no_kernel, exchange=_kind, library="_c10d_functional")

# These first copy their input.
rule("all_reduce all_reduce_coalesced", "copy", exchange="all-reduce", library="_c10d_functional")
rule("broadcast", "copy", exchange="broadcast", library="_c10d_functional")
rule("shard_dim_alltoall", "copy", exchange="all-to-all", library="_dtensor")
rule("_wrap_tensor_autograd", "view", effects=Effect.VIEW, library="_c10d_functional")

rule(
    "all_gather_copy_in split_with_sizes_copy chunk_cat chunk_cat_mixed_dtype",
    "copy",
    time=_copy_time,
    library="fsdp",
)
rule("record_grad_output_stream", "view", effects=Effect.VIEW, library="fsdp")
