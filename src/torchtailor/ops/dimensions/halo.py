"""Ops whose pieces need their neighbours: which rows a tile reads, and helpers for running on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtailor.ops.call import Call


@dataclass(frozen=True)
class Halo:
    """Output row `i` reads the input from row `(i * stride + first) // per` to `(i * stride + last) // per`.

    Its methods also take arrays of rows.
    """

    stride: float
    first: float
    last: float
    per: int = 1
    mirrored: tuple[int, int] = (0, 0)
    """How many more rows a tile reads at each end of the input, where padding reflects them."""

    def reach(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """Return the bounds of the rows that these output rows would read from an endless input."""
        low, high = start * self.stride + self.first, (stop - 1) * self.stride + self.last
        return np.int64(low // self.per), np.int64(high // self.per) + 1

    def __call__(self, start: Any, stop: Any, size: int) -> tuple[Any, Any]:
        """Return the bounds of the rows that they read from an input of `size` rows: at least one."""
        (low, high), (top, bottom) = self.reach(start, stop), self.mirrored
        return np.maximum(np.minimum(low, size - 1 - bottom), 0), np.minimum(np.maximum(high, top + 1), size)

    @property
    def overlap(self) -> float:
        """About how many rows two neighbouring tiles both read."""
        return max((self.last - self.first + 1 - max(self.stride, self.per)) / self.per, 0)


class Tile(NamedTuple):
    """The rows of the output to compute, and where the piece of the input starts."""

    dim: int
    """Counted from the end."""
    start: int
    stop: int
    offset: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def cropped(self, result: Tensor, first: int) -> Tensor:
        """Take the tile's rows from a result that begins at row `first`."""
        return rows_of(result, self.dim, self.start - first, self.length)

    def padded(self, piece: Tensor, start: int, stop: int, value: float = 0) -> Tensor:
        """Take these rows of the input from its piece, with `value` for those beyond its ends."""
        before, after = max(self.offset - start, 0), max(stop - self.offset - piece.shape[self.dim], 0)
        if before or after:
            piece = torch.constant_pad_nd(piece, [0, 0] * (-1 - self.dim) + [before, after], value)
        return rows_of(piece, self.dim, start - self.offset + before, stop - start)

    def replacing(self, values: Any, rank: int, value: Any) -> list[Any]:
        """Return an argument such as `padding`, with another entry for the dimension that is cut."""
        entries = per_dimension(values, rank)
        entries[self.dim] = value
        return entries


class Stencil(NamedTuple):
    """How an op runs on tiles along one dimension of its first input, which its one result has too."""

    halo: Halo | None
    """`None` if any tile may read any row, so that each gets the whole input."""
    run: Callable[[Call, Tile], Tensor]


def per_dimension(values: Any, rank: int) -> list[Any]:
    """Spell out an argument such as `stride`, for which one number stands for all dimensions."""
    entries = list(values) if isinstance(values, (list, tuple)) else [values]
    return entries * rank if len(entries) == 1 else entries


def rows_of(tensor: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`narrow`, unless that is all of it: the gradient of a slice is a copy."""
    return tensor if length == tensor.shape[dim] else tensor.narrow(dim, start, length)
