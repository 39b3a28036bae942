"""Runs a loop: takes each piece of the inputs, and writes each piece of the results into one tensor."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtailor.graph.captured import dense_strides
from torchtailor.graph.open_sizes import open_dims
from torchtailor.ops.dimensions import Axis, Combiner
from torchtailor.passes.chunk.loop import Loop
from torchtailor.trace.folding import are_ghosts, counted, forget_values

_ACCUMULATE: dict[str, Callable[[Tensor, Tensor], Any]] = {
    "sum": Tensor.add_,
    "max": lambda total, part: torch.maximum(total, part.to(total.dtype), out=total),
    "min": lambda total, part: torch.minimum(total, part.to(total.dtype), out=total),
}


@dataclass(eq=False)
class Pieces(abc.ABC):
    """A loop, as forward and backward run it."""

    body: Callable[..., Sequence[Tensor]]
    """From a piece's bounds and the pieces of `inputs` to the pieces of the results."""
    inputs: Sequence[tuple[int, Axis | None]]
    """For each argument of the body, which whole tensor it is a piece of."""
    merges: Sequence[Axis | Combiner]
    examples: Sequence[Tensor]
    """Of the whole results."""
    reuse: Mapping[int, int]
    """For a result, the input whose memory it takes over."""
    is_random: bool = False

    def run(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        results = Results(self, wholes)
        for start, stop, times in self.turns(wholes):
            with counted(times):
                results.add(self.body(start, stop, *self.take(wholes, start, stop)), start, stop)
        return results.finish()

    def take(self, wholes: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
        return [axis.take(wholes[i], start, stop) if axis else wholes[i] for i, axis in self.inputs]

    @abc.abstractmethod
    def turns(self, wholes: Sequence[Tensor]) -> Iterator[tuple[int, int, int]]:
        """Each piece's bounds, and how many pieces it stands for: an estimate runs only those that differ."""

    def shapes(self, wholes: Sequence[Tensor]) -> list[tuple[int, ...]]:
        """Return those of the results."""
        return [tuple(example.shape) for example in self.examples]


class Slices(Pieces):
    """The pieces of a region, which do not overlap."""

    def __init__(self, loop: Loop, body: Callable[..., Sequence[Tensor]]) -> None:
        self.loop, cutting = loop, loop.cutting
        inputs = [(cutting.reads.index(node), axis) for node, axis in cutting.inputs]
        examples = [node.meta["val"] for node in cutting.outputs]
        super().__init__(body, inputs, cutting.merges, examples, loop.reuse, cutting.is_random)
        opened = (axis and axis.dim in open_dims(node) for node, axis in cutting.inputs)
        self._open = next(
            ((i, axis.dim) for (i, axis), is_open in zip(inputs, opened, strict=True) if axis and is_open),
            None,
        )
        """An input and its dimension, if the size that is cut depends on values."""

    def _size(self, wholes: Sequence[Tensor]) -> int:
        return wholes[self._open[0]].shape[self._open[1]] if self._open else self.loop.cutting.size

    def shapes(self, wholes: Sequence[Tensor]) -> list[tuple[int, ...]]:
        pairs = zip(super().shapes(wholes), self.merges, strict=True)
        size = self._size(wholes)
        return [
            m.shape(shape, 0, size) if self._open and isinstance(m, Axis) else shape for shape, m in pairs
        ]

    def turns(self, wholes: Sequence[Tensor]) -> Iterator[tuple[int, int, int]]:
        size, step = self._size(wholes), self.loop.step
        full, rest = divmod(size, step)
        if self.loop.is_trial and rest:
            yield from ((0, step, 1), ((full - 1) * step, full * step, full))
            return
        weights = dict.fromkeys(range(full), 1) if full < 3 or not are_ghosts(wholes) else self._sample(full)
        if rest and len(weights) == 2 < full:  # the short piece can as well be the one that allocates
            yield from ((full * step, size, 1), (0, step, full))
            return
        yield from ((index * step, (index + 1) * step, times) for index, times in weights.items())
        if rest or not size:
            yield full * step, size, 1

    def _sample(self, count: int) -> dict[int, int]:
        """Causal attention costs more with each piece: the last holds most, and the middle is the mean."""
        if any(cut.factor.op is _ATTENTION and not cut.plain for cut in self.loop.cutting.inside.values()):
            return {0: 1, count // 2: count - 2, count - 1: 1}
        return {0: 1, count - 1: count - 1}


_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


class Results:
    """A loop's outputs, while they are being filled."""

    def __init__(self, pieces: Pieces, wholes: Sequence[Tensor], *, may_reuse: bool = True) -> None:
        self._pieces, self._merges, self._shapes = pieces, pieces.merges, pieces.shapes(wholes)
        self._spare = {out: wholes[index] for out, index in pieces.reuse.items() if may_reuse}
        self._totals: dict[int, Tensor] = {}
        self._dtypes: dict[int, torch.dtype] = {}

    def add(self, parts: Sequence[Tensor | None], start: int, stop: int) -> None:
        """A part is `None` where a tile has no rows of that result yet, or none left."""
        given = {index: part for index, part in enumerate(parts) if part is not None}
        new = {
            index: self._allocate(index, part) for index, part in given.items() if index not in self._totals
        }
        self._totals |= new
        for index, part in given.items():
            merge, total, self._dtypes[index] = self._merges[index], self._totals[index], part.dtype
            if isinstance(merge, Axis):
                merge.put(total, part, start, stop)
            else:
                (Tensor.copy_ if index in new else _ACCUMULATE[merge])(total, part)

    def finish(self) -> list[Tensor]:
        if are_ghosts(self._totals.values()):
            forget_values(self._totals.values())
        return [self._totals[index].to(self._dtypes[index]) for index in range(len(self._merges))]

    def _allocate(self, index: int, part: Tensor) -> Tensor:
        shape = self._shapes[index]
        strides = dense_strides(shape, self._pieces.examples[index])
        dtype = part.dtype if isinstance(self._merges[index], Axis) else accumulator_dtype(part)
        spare = self._spare.get(index)
        if spare is not None and spare.dtype == dtype and _has_layout(spare, shape, strides):
            return spare
        return torch.empty_strided(shape, strides, dtype=dtype, device=part.device)


def accumulator_dtype(part: Tensor) -> torch.dtype:
    """Many small terms would be lost in 16 bits."""
    return torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else part.dtype


def _has_layout(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> bool:
    pairs = zip(shape, strides, tensor.stride(), strict=True)
    return tensor.shape == shape and all(wanted == found for size, wanted, found in pairs if size > 1)
