"""Which calls of modules are worth tiling: those whose memory goes to convolutions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torchtailor.passes.chunk.module_calls import CallTree, TracedCall

# A convolution counts if its input or output is this share of what is to be saved.
_LARGE = 0.05
_FEW_IMAGES = 4
TILES_SUFFICE = 0.5
"""If tiles leave only this share of the memory, other loops are not tried in their place."""


class Convolution(NamedTuple):
    op: int
    nbytes: int
    """Of the largest of its input, its output and its scratch."""
    images: int


def convolutions(tree: CallTree, traced: TracedCall) -> Iterator[Convolution]:
    for index in traced.ops:
        op = tree.trace.ops[index]
        facts = op.facts
        if facts.counts.family == "convolution" and op.phase == "forward" and facts.output_shapes:
            elements = max(map(math.prod, (facts.input_shapes[0], facts.output_shapes[0])))
            size = getattr(torch, facts.dtype, torch.float32).itemsize
            yield Convolution(index, max(elements * size, facts.counts.workspace), facts.input_shapes[0][0])


def large_convolutions(tree: CallTree, traced: TracedCall, rise: int, target: int) -> list[Convolution]:
    """List those that matter to a call which adds `rise` bytes, if any is above `target`."""
    found = [each for each in convolutions(tree, traced) if each.nbytes >= _LARGE * rise]
    return found if any(tree.levels[tree.trace.ops[each.op].events] > target for each in found) else []


def has_few_images(found: list[Convolution]) -> bool:
    """With many, a loop over the batch does as well as tiles, and needs no halos."""
    return any(each.images <= _FEW_IMAGES for each in found)


def sole_holder(traced: TracedCall, found: list[Convolution]) -> TracedCall | None:
    """Return the submodule's call that has all these convolutions, if there is one."""
    return next((child for child in traced.children if all(each.op in child.ops for each in found)), None)
