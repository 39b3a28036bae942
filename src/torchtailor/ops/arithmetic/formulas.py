"""The pieces that rules are written with."""

from typing import Any

import torch
from torch import Tensor

from torchtailor._torch.storage import dense_parts
from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.registry import ARITHMETIC, Arithmetic, Family, Formula


def rule(
    family: Family,
    names: str,
    other_flops: Formula | None = None,
    *,
    macs: Formula | None = None,
    library: str = "aten",
) -> None:
    """Give one rule to the ops in `names`, which are separated by spaces."""
    ARITHMETIC.add(Arithmetic(family, macs, other_flops), *(f"{library}.{name}" for name in names.split()))


def _stored_elements(tensor: Tensor) -> int:
    is_dense = tensor.layout is torch.strided or tensor.is_mkldnn
    return (tensor if is_dense else dense_parts(tensor)[-1]).numel()


def elements(value: Any) -> int:
    """Of a tensor or a list of them, so that a formula also serves an op's `foreach` form."""
    return sum(map(_stored_elements, tensors_in(value)))


def output_elements(call: Call) -> int:
    """Of the first result. An op that returns nothing writes to its first argument."""
    result = call.result[0] if isinstance(call.result, tuple) and call.result else call.result
    return elements(result if tensors_in(result) else call[0])


def per_output(flops: int) -> Formula:
    return lambda call: flops * output_elements(call)


def per_input(flops: int, argument: str | int = 0) -> Formula:
    return lambda call: flops * elements(call[argument])


def given(call: Call, *names: str) -> int:
    """How many of these optional tensors were passed."""
    return sum(isinstance(call.get(name), Tensor) for name in names)


def bias_flops(call: Call) -> int:
    return given(call, "bias") * output_elements(call)


def needs_grad(call: Call, *values: Any) -> bool:
    """Whether a backward kernel without an `output_mask` is run for the gradient of any of these.

    If none of its inputs requires one, then autograd did not call it, and every gradient is taken as wanted.
    """
    tensors = tensors_in(values)
    if any(tensor.requires_grad for tensor in tensors):
        return True
    return bool(tensors) and not any(tensor.requires_grad for tensor in call.inputs)


def halvings(length: int) -> int:
    """log2, rounded up."""
    return max(length - 1, 0).bit_length()
