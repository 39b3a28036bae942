"""What a collective gives on ghosts, if every other rank has the same tensors as this one."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from torchtailor._torch.distributed import group_of, is_sum
from torchtailor._torch.storage import zeroed_storage
from torchtailor.errors import TraceError
from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.traits import traits_of
from torchtailor.trace import values
from torchtailor.trace.layout import map_leaves
from torchtailor.trace.shapes import Output, infer


def group_in(call: Call) -> "dist.ProcessGroup":
    return group_of(call.get("process_group", call.get("group_name")))


def exchanged(call: Call) -> Any:
    """Return the tensors that a collective fills. No message is sent."""
    kind = traits_of(call.op).exchange
    if kind == "wait":
        return call[0]
    if any(tensor.is_sparse for tensor in call.inputs):
        raise TraceError(
            "the size of a sparse gradient's sum depends on the other ranks' values. Use sparse=False"
        )
    if call.op.namespace == "c10d":
        filled = call[0]
        sent = next((each for each in call.args[1:2] if tensors_in(each)), filled)
    else:
        sent, filled = call[0], call.get("out", _result_like(call))
    sources, targets = tensors_in(sent), tensors_in(filled)
    if kind == "broadcast" and filled is sent and "recv" not in str(call.op):
        return filled
    if kind in ("all-reduce", "all-gather") and len(sources) == 1 and _is_count(sources[0]):
        _fill_counts(call, sources[0], targets)
    else:
        for target in targets:
            values.overwrite(target, None)
    return filled


def _is_count(tensor: Tensor) -> bool:
    """Counts and flags are worth knowing, since Python reads them. Packed weights are bytes."""
    is_integral = not tensor.is_floating_point() and tensor.itemsize > 1
    return values.contents(tensor).present and (is_integral or not tensor.dim())


def _result_like(call: Call) -> Any:
    def make(output: Output) -> Tensor:
        if output.source is not None:
            return call.inputs[output.source]
        is_small = values.is_small(output.nbytes, output.layout.dtype)
        storage = (
            values.claim(zeroed_storage(output.nbytes)) if is_small else values.absent_storage(output.nbytes)
        )
        return output.layout.on(storage)

    return map_leaves(Output, make, infer(call).result)


def _fill_counts(call: Call, source: Tensor, targets: list[Tensor]) -> None:
    known = source * group_in(call).size() if is_sum(call.get("reduce_op")) else source.clone()
    for target in targets:
        if values.contents(target).present and source.numel():
            target.copy_(known.flatten().repeat(target.numel() // source.numel()).view(target.shape))
            values.contents(target).recipe = None
        else:
            values.overwrite(target, None)
