"""Padding masks. A model skips work when one hides nothing, so a plan must know whether one may."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from torchtailor.trace.nesting import named_tensors_inside
from torchtailor.trace.values import is_ghost

# With padding, attention takes a mask of the length squared, which from here on is a large part of a budget.
_LONG = 8192


def marks_padding(name: str) -> bool:
    """Return whether a mask of this name is true where it hides, unlike an `attention_mask`."""
    return "padding_mask" in name


def padding_masks(named: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in named_tensors_inside(named):
        is_named_so = (marks_padding(name) or name.endswith("attention_mask")) and "global" not in name
        if is_named_so and tensor.dim() == 2 and tensor.shape[1] > 1 and tensor.numel():
            yield name, tensor


def has_padding(named: Mapping[str, Any]) -> bool:
    known = ((name, mask) for name, mask in padding_masks(named) if not (mask.is_meta or is_ghost(mask)))
    return any(mask.any() if marks_padding(name) else not mask.all() for name, mask in known)


def is_one_long_sequence(named: Mapping[str, Any]) -> bool:
    """Return whether a call is that, without padding. Nothing would pad it, so its plan assumes none."""
    shapes = [mask.shape for _, mask in padding_masks(named)]
    return (
        bool(shapes)
        and all(rows == 1 and length >= _LONG for rows, length in shapes)
        and not has_padding(named)
    )
