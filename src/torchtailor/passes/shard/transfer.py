"""Moves local tensors from one layout to another. Those that go the same way share one collective.

DTensor's redistribute takes one tensor at a time and waits before it unpacks, so it can neither bucket nor
overlap. On a CPU it also gathers a whole tensor in place of an all-to-all.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtailor.ops.dimensions import Axis
from torchtailor.passes.shard.collectives import Collectives
from torchtailor.passes.shard.layout import piece_size
from torchtailor.passes.shard.routes import LOCAL, Action


class Hop(NamedTuple):
    """One action on one rank. An axis is `None` where the tensor is not split."""

    action: Action
    comm: Collectives
    mesh_dim: int
    subject: str
    source: Any
    target: Any
    is_alone: bool = False
    """The tensor is so large that copying it into a shared buffer would not pay."""

    @property
    def ranks(self) -> int:
        return self.comm.rank.mesh[self.mesh_dim]

    def span(self, axis: Axis) -> tuple[int, int]:
        return self.comm.rank.span(axis.size, self.mesh_dim)


class _InFlight(NamedTuple):
    members: list[int]
    shapes: list[torch.Size]
    """Of what each member has in a row of the buffer."""
    wait: Callable[[], Tensor]


class Transfer:
    """Some tensors on their way, each along its own hops. Their first collectives start at once."""

    def __init__(self, journeys: Iterable[tuple[Tensor, Sequence[Hop]]]) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._hops: list[deque[Hop]] = []
        self._in_flight: deque[_InFlight] = deque()
        for index, journey in enumerate(journeys):
            self._tensors[index] = journey[0]
            self._hops.append(deque(journey[1]))
            del journey
        self._start()

    def advance(self) -> None:
        """Wait for the collectives in flight, and start the next ones."""
        while self._in_flight:
            self._receive()
        self._start()

    def proceed(self) -> None:
        """Advance only if there are more collectives to start."""
        if any(hop.action not in LOCAL for hops in self._hops for hop in list(hops)[1:]):
            self.advance()

    def results(self) -> list[Tensor]:
        while self._in_flight:
            self.advance()
        return [self._tensors.pop(index) for index in range(len(self._hops))]

    def _start(self) -> None:
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for index, hops in enumerate(self._hops):
            while hops and hops[0].action in LOCAL:
                self._tensors[index] = _locally(hops.popleft(), self._tensors[index])
            if hops:
                way = hops[0].action, hops[0].mesh_dim, self._tensors[index].dtype
                alike[index if hops[0].is_alone else way].append(index)
        for members in alike.values():
            self._send(members)

    def _send(self, members: list[int]) -> None:
        hop: Any = self._hops[members[0]][0]
        parts = [_outgoing(self._hops[index][0], self._tensors.pop(index)) for index in members]
        shapes, rows = [part.shape[1:] for part in parts], _packed(parts, copy=hop.action == "all-reduce")
        del parts
        subject = f"{hop.subject} and {len(members) - 1} more" if members[1:] else hop.subject
        wait = hop.comm.start(hop.action, hop.mesh_dim, subject, rows)
        self._in_flight.append(_InFlight(members, shapes, wait))

    def _receive(self) -> None:
        members, shapes, wait = self._in_flight.popleft()
        rows = wait()
        del wait  # it holds what was sent
        parts = rows.split_with_sizes([shape.numel() for shape in shapes], 1)
        for index, shape, part in zip(members, shapes, parts, strict=True):
            self._tensors[index] = _incoming(self._hops[index].popleft(), part.view(len(rows), *shape))


def _locally(hop: Hop, tensor: Tensor) -> Tensor:
    if hop.action == "keep":
        return tensor
    piece: Tensor = hop.target.take(tensor, *hop.span(hop.target))
    return piece.clone(memory_format=torch.contiguous_format)  # a view would keep the whole alive


def _packed(parts: list[Tensor], *, copy: bool) -> Tensor:
    """Return one buffer with the rows of all parts."""
    if copy and not parts[1:]:
        parts = [parts[0].clone(memory_format=torch.contiguous_format)]
    rows = [part.reshape(len(part), part.shape[1:].numel()) for part in parts]
    return torch.cat(rows, 1) if rows[1:] else rows[0].resolve_conj().resolve_neg()


def _outgoing(hop: Hop, tensor: Tensor) -> Tensor:
    """Return what a collective sends, stacked: a piece for each rank, or one tensor for all."""
    if axis := hop.source:
        start, stop = hop.span(axis)
        tensor = _resized(tensor, axis, stop - start, piece_size(axis.size, hop.ranks))
    if not (axis := hop.target):
        return tensor.unsqueeze(0)
    step = piece_size(axis.size, hop.ranks)
    digits = _resized(tensor, axis, axis.size, step * hop.ranks).unflatten(
        axis.dim, (axis.outer, hop.ranks, step * axis.inner)
    )
    stacked: Tensor = digits.movedim(axis.dim + 1, 0).flatten(axis.dim + 1, axis.dim + 2)
    return stacked


def _incoming(hop: Hop, stacked: Tensor) -> Tensor:
    """Return the local tensor, from the stack that a collective has received."""
    if axis := hop.source:
        step = piece_size(axis.size, hop.ranks)
        digits = stacked.unflatten(axis.dim + 1, (axis.outer, step * axis.inner)).movedim(0, axis.dim + 1)
        tensor = _resized(
            digits.contiguous().flatten(axis.dim, axis.dim + 2), axis, step * hop.ranks, axis.size
        )
    else:
        tensor = stacked.squeeze(0)
    if axis := hop.target:
        start, stop = hop.span(axis)
        tensor = _resized(tensor, axis, piece_size(axis.size, hop.ranks), stop - start)
    return tensor


def _resized(tensor: Tensor, axis: Axis, old: int, new: int) -> Tensor:
    """Pad or trim an axis from `old` entries to `new`, since collectives need pieces of one size."""
    if old == new:
        return tensor
    rows = tensor.unflatten(axis.dim, (axis.outer, old * axis.inner))
    widths = [0, 0] * (tensor.ndim - axis.dim - 1) + [0, (new - old) * axis.inner]
    return torch.constant_pad_nd(rows, widths).flatten(axis.dim, axis.dim + 1)
