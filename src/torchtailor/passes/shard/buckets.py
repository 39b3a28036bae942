"""Sums the weights' gradients in buckets, each of which travels while backward goes on.

A bucket is two nodes of autograd's graph. `_Send` runs once all its gradients are there, and starts their
collectives. `_Deliver` runs after a later bucket's `_Send`, and hands the sums on to the weights. So hooks,
accumulation and `torch.autograd.grad` work as they do on one device.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchtailor._torch.autograd import run_when_ready
from torchtailor._torch.live import after_backward
from torchtailor.passes.shard.layout import Shape
from torchtailor.passes.shard.routes import LOCAL
from torchtailor.passes.shard.transfer import Hop, Transfer


class Gradient(NamedTuple):
    """A weight's gradient in the layout of its use, and its way back to the stored one."""

    weight: int
    hops: tuple[Hop, ...]
    gathered: Shape | None
    """Its shape, if the weight is gathered for that use."""


Bucket = Sequence[Gradient]


def outlets(buckets: Sequence[Bucket], pieces: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors that take the buckets' gradients, which are listed in the order of forward.

    Each is its weight's piece, or for a gathered weight a placeholder of the gathered shape.
    """
    in_flight = _InFlight()
    tokens = [
        _Deliver.apply(in_flight, number, *(pieces[each.weight] for each in bucket))
        for number, bucket in enumerate(buckets)
    ]
    # A gradient moves on by one collective with each bucket that is sent.
    lag = max((sum(hop.action not in LOCAL for hop in g.hops) for each in buckets for g in each), default=0)
    found: list[Tensor] = []
    for number, bucket in enumerate(buckets):
        own = [pieces[each.weight].detach() for each in bucket]
        found += _Send.apply(in_flight, number, bucket, own, *tokens[number :: max(lag, 1)][:2])
    # Made before all else, these nodes would otherwise run last.
    used = dict.fromkeys(each.weight for bucket in buckets for each in bucket)
    run_when_ready([tensor.grad_fn for tensor in (*(pieces[at] for at in used), *tokens, *found)])
    return found


class _InFlight:
    """The buckets of one backward pass that have been sent, by their number."""

    def __init__(self) -> None:
        self._sent: dict[int, tuple[list[bool], Transfer]] = {}

    def send(self, number: int, bucket: Bucket, gradients: Sequence[Tensor | None]) -> None:
        for _, transfer in self._sent.values():
            transfer.advance()  # first, so that the last one's buffer is freed
        after_backward(self._abandon)
        journeys = ((g, each.hops) for g, each in zip(gradients, bucket, strict=True) if g is not None)
        self._sent[number] = [g is not None for g in gradients], Transfer(journeys)

    def sums(self, number: int, count: int) -> list[Tensor | None]:
        if number not in self._sent:
            return [None] * count
        present, transfer = self._sent.pop(number)
        results = iter(transfer.results())
        return [next(results) if is_there else None for is_there in present]

    def _abandon(self) -> None:
        """A pass for some weights only may send a bucket that it never delivers."""
        while self._sent:
            self._sent.popitem()[1][1].results()


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, in_flight: _InFlight, number: int, *pieces: Tensor) -> Tensor:
        context.bucket = in_flight, number, len(pieces)
        context.set_materialize_grads(False)
        return pieces[0].new_empty(0)

    @staticmethod
    def backward(context: Any, _: None) -> tuple[Tensor | None, ...]:
        in_flight, number, count = context.bucket
        with torch.no_grad():
            return None, None, *in_flight.sums(number, count)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, in_flight: _InFlight, number: int, bucket: Bucket, pieces: list[Tensor], *tokens: Tensor
    ) -> tuple[Tensor, ...]:
        context.bucket, context.tokens = (in_flight, number, bucket), (None,) * len(tokens)
        context.set_materialize_grads(False)
        return tuple(
            piece if each.gathered is None else piece.new_empty(()).expand(each.gathered).detach()
            for each, piece in zip(bucket, pieces, strict=True)
        )

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        in_flight, number, bucket = context.bucket
        in_flight.send(number, bucket, gradients)
        return None, None, None, None, *context.tokens
