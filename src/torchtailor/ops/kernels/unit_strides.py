"""The strides that pointwise kernels give to dimensions of one element, where their meta kernels differ.

Such a stride addresses nothing, but it decides whether a batch of one image counts as channels-last, and so
which kernels the norms and convolutions after it run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtailor._torch.schema import Op, op_name
from torchtailor.ops.call import Call
from torchtailor.ops.registry import OUTPUTS

# These allocate their result themselves.
_NOT_ITERATED = {
    f"aten.{name}"
    for name in ["clone", "masked_fill", "hardtanh", "nan_to_num", "deg2rad", "rad2deg", "_conj_physical"]
}
_FORMATS = (torch.contiguous_format, torch.channels_last)


def _pointwise(op: Op) -> Callable[[Call], Any] | None:
    if torch.Tag.pointwise not in op.tags or op_name(op) in _NOT_ITERATED:
        return None
    return lambda call: with_unit_strides(call, call.op(*call.args, **call.kwargs))


for _table in OUTPUTS.values():
    _table.default(_pointwise)


def with_unit_strides(call: Call, result: Any) -> Any:
    """`result` is the meta kernel's."""
    operands = call.inputs
    if not isinstance(result, Tensor) or 1 not in result.shape or not result.numel():
        return result
    if not operands or any(x.layout is not torch.strided for x in (result, *operands)):
        return result
    if any(result.untyped_storage() is x.untyped_storage() or x.dim() > result.dim() for x in operands):
        return result
    has_number = any(isinstance(call.get(name), (int, float, complex)) for name in ("self", "other"))
    strides = None if has_number else _shared_strides(result, operands)
    strides = strides or _sorted_strides(result.shape, operands)
    if all(a == b for size, a, b in zip(result.shape, strides, result.stride(), strict=True) if size > 1):
        return torch.empty_strided(result.shape, strides, dtype=result.dtype, device="meta")
    return result


def _shared_strides(result: Tensor, operands: Sequence[Tensor]) -> Sequence[int] | None:
    """Operands of one shape and one dense layout pass it on."""
    if any(operand.shape != result.shape for operand in operands):
        return None
    for layout in _FORMATS:
        if all(operand.is_contiguous(memory_format=layout) for operand in operands):
            return torch.empty(result.shape, device="meta", memory_format=layout).stride()
    first = operands[0]
    is_dense = first.permute(sorted(range(first.dim()), key=first.stride, reverse=True)).is_contiguous()
    return first.stride() if is_dense and all(x.stride() == first.stride() for x in operands) else None


def _sorted_strides(shape: Sequence[int], operands: Sequence[Tensor]) -> list[int]:
    """Dense, with the dimensions ordered by the first operand that tells them apart."""
    spread = [_broadcast_strides(shape, operand) for operand in operands]

    def is_outer(dim: int, other: int) -> bool | None:
        for own in spread:
            if own[dim] and own[other] and (own[dim] != own[other] or shape[dim] > shape[other]):
                return own[dim] >= own[other]
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            verdict = is_outer(order[earlier], order[moving])
            if verdict is False:
                break
            if verdict:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step * shape[dim]
    return strides


def _broadcast_strides(shape: Sequence[int], operand: Tensor) -> list[int]:
    added = len(shape) - operand.dim()
    own = zip(shape[added:], operand.shape, operand.stride(), strict=True)
    return [0] * added + [stride if size == wanted else 0 for wanted, size, stride in own]
