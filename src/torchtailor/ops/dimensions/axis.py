"""Where a tensor is cut, and how its pieces are taken and put together."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Combiner = Literal["sum", "max", "min"]
"""How full-sized partial results make the result."""

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def combine(combiner: Combiner, total: Tensor | None, part: Tensor) -> Tensor:
    """Add a partial result to a running one. It accumulates in at least 32 bits: cast back at the end."""
    if part.is_floating_point():
        part = part.to(torch.promote_types(part.dtype, torch.float32))
    return part if total is None else _COMBINE[combiner](total, part)


class Axis(NamedTuple):
    """Dimension `dim`, seen as `outer` x `size` x `inner`. A piece is a range of the middle one.

    The sequence of a (batch * sequence) dimension has `outer=batch`; the heads of (heads * width) have
    `inner=width`. Upstream of a slice, the middle has `before` and `after` more entries that no piece covers.
    """

    dim: int
    size: int
    outer: int = 1
    inner: int = 1
    before: int = 0
    after: int = 0
    halo: Callable[[Any, Any, int], tuple[Any, Any]] | None = None
    """Maps the bounds of a piece, and `size`, to the entries that it takes. Such pieces may overlap."""

    @property
    def extent(self) -> int:
        return self.before + self.size + self.after

    @property
    def covers(self) -> bool:
        """Whether the pieces make up the whole tensor."""
        return self.extent == self.size

    def length(self, start: int, stop: int) -> int:
        return self.outer * (stop - start) * self.inner

    def shape(self, whole: Sequence[int], start: int, stop: int) -> tuple[int, ...]:
        return (*whole[: self.dim], self.length(start, stop), *whole[self.dim + 1 :])

    def span(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """Return the bounds of a piece within each of the `outer` runs of its dimension."""
        low, high = self.halo(start, stop, self.size) if self.halo else (start, stop)
        return (self.before + low) * self.inner, (self.before + high) * self.inner

    def take(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        """The piece: a view if `outer` is 1, and otherwise perhaps a copy."""
        if self.outer == 1:
            low, high = map(int, self.span(start, stop))
            return tensor.narrow(self.dim, low, high - low)
        return self._window(tensor, start, stop).flatten(self.dim, self.dim + 1)

    def put(self, tensor: Tensor, piece: Tensor, start: int, stop: int) -> None:
        window = self._window(tensor, start, stop)
        window.copy_(piece.unflatten(self.dim, window.shape[self.dim : self.dim + 2]))

    def add(self, tensor: Tensor, piece: Tensor, start: int, stop: int) -> None:
        window = self._window(tensor, start, stop)
        window.add_(piece.unflatten(self.dim, window.shape[self.dim : self.dim + 2]))

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        parts = [
            piece.unflatten(self.dim, (self.outer, piece.shape[self.dim] // self.outer)) for piece in pieces
        ]
        return torch.cat(parts, self.dim + 1).flatten(self.dim, self.dim + 1)

    def _window(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        rows: Tensor = tensor.unflatten(self.dim, (self.outer, tensor.shape[self.dim] // self.outer))
        low, high = map(int, self.span(start, stop))
        return rows.narrow(self.dim + 1, low, high - low)
