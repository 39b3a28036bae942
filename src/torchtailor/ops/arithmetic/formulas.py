"""The pieces that rules are written with."""

from typing import Any

from torch import Tensor

from torchtailor._torch.sparse import stored_elements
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


def elements(value: Any) -> int:
    """Of a tensor or a list of them, so that a formula also serves an op's `foreach` form."""
    return sum(map(stored_elements, tensors_in(value)))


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


def needs_grad(*values: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(values))


def halvings(length: int) -> int:
    """log2, rounded up."""
    return max(length - 1, 0).bit_length()
