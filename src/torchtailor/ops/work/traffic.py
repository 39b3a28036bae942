"""The bytes that an op reads and writes, and the order in which it walks them."""

import functools
import math

import torch
from torch import Tensor

from torchtailor._torch.schema import Op, op_name, parameters
from torchtailor.ops.call import Call, tensors_in


def padded(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


@functools.cache
def plain_name(op: Op) -> str:
    """`add` for `add`, `add_` and `_foreach_add_`."""
    return op_name(op).partition(".")[2].removeprefix("_foreach_").strip("_")


def strides(tensor: Tensor) -> tuple[int, ...]:
    """Nothing for a sparse or opaque tensor."""
    return tensor.stride() if tensor.layout == torch.strided else ()


def footprint(tensor: Tensor) -> int:
    """Bytes of its distinct elements: a broadcast dimension is read once."""
    if 0 not in (steps := strides(tensor)):
        return tensor.numel() * tensor.element_size()
    sizes = (size if step else min(size, 1) for size, step in zip(tensor.shape, steps, strict=True))
    return math.prod(sizes) * tensor.element_size()


def written(call: Call) -> list[Tensor]:
    """The outputs, or for an op that returns none, the arguments that it updates."""
    if outputs := call.outputs:
        return outputs
    # Fused optimizers declare their gradients as written, which they are only under a gradient scaler.
    updated = [each.name for each in parameters(call.op) if each.written and each.name != "grads"]
    return tensors_in([call[name] for name in updated])


def read(call: Call) -> list[Tensor]:
    """The inputs, apart from `out=` and the destination of a copy."""
    skipped = {each.name for each in parameters(call.op) if each.written and each.keyword_only}
    first = plain_name(call.op) == "copy"
    return tensors_in([*call.args[first:], *(call.kwargs[name] for name in call.kwargs.keys() - skipped)])


def traffic(call: Call) -> int:
    return sum(map(footprint, read(call))) + sum(map(footprint, written(call)))


def innermost(tensor: Tensor) -> int | None:
    """The dimension along which neighbours in memory lie, counted from the end."""
    steps = strides(tensor)
    moving = [(steps[dim], dim) for dim in range(-len(steps), 0) if steps[dim] and tensor.shape[dim] > 1]
    return min(moving)[1] if moving else None


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a block of memory, in any order of dimensions."""
    expected = 1
    for step, size in sorted(zip(strides(tensor), tensor.shape, strict=False)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


def in_step(first: Tensor, second: Tensor) -> bool:
    """Whether one flat index serves both."""
    pairs = zip(first.shape, strides(first), strides(second), strict=False)
    return first.shape == second.shape and all(size == 1 or one == other for size, one, other in pairs)


def is_channels_last(tensor: Tensor) -> bool:
    """With one pixel both orders are the same, and torch goes by the last stride."""
    return tensor.dim() in (4, 5) and innermost(tensor) == 1 - tensor.dim() and tensor.stride(-1) != 1
