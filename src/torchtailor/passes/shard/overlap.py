"""Decides which weights travel together, in buckets of gradients and in groups that are prefetched."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torchtailor._torch.recompute import is_recorded
from torchtailor._torch.sharding import local_piece, unwatched
from torchtailor.passes.shard.buckets import Gradient, outlets
from torchtailor.passes.shard.collectives import Collectives
from torchtailor.passes.shard.layout import Layout, local_shape
from torchtailor.passes.shard.prefetch import GatheredWeight, Prefetcher, WeightSlot
from torchtailor.passes.shard.problem import Assignment, Problem
from torchtailor.passes.shard.redistribute import Redistribute, kept
from torchtailor.passes.shard.transfer import Hop

Weights = Callable[[], tuple[Prefetcher, list[Tensor]]]
"""One call's prefetcher and outlets. A closure, since a checkpoint would copy and rewind an object."""


class Overlap:
    """Collects a program's uses of weights, in order."""

    def __init__(self, problem: Problem, assignment: Assignment, comm: Collectives) -> None:
        self._problem, self._assignment, self._comm = problem, assignment, comm
        self._most = assignment.bucket_bytes
        blocks = (block for kind in problem.source.blocks for block in kind) if self._most else ()
        self._block_of = {node: block.call for block in blocks for node in block.nodes}
        self.weights: dict[Node, int] = {}
        self._outlets: dict[tuple[Node, Layout], int] = {}
        self._buckets: list[list[Gradient]] = []
        self._groups: list[list[GatheredWeight]] = []
        self._uses: list[WeightSlot] = []
        self._members: dict[Hashable, WeightSlot] = {}
        self._block: Hashable = None
        self._in_bucket = self._in_group = 0

    def takes(self, weight: Node, layout: Layout) -> bool:
        """Whether this use of a value is a weight's that is gathered, or whose gradient alone travels."""
        source = self._problem.source
        if not self._most or weight not in source.weights or weight in source.rigid:
            return False
        route = self._problem.route(weight, self._assignment.weights[weight], layout)
        return route.can_overlap and (route.gathers or weight in source.needs_grad)

    def summed(self, weight: Node, layout: Layout, conversion: Redistribute) -> Callable[[Weights], Tensor]:
        """Return what gives a weight that every rank has as it is used."""
        outlet = self._outlet(weight, layout, conversion, is_gathered=False)
        return lambda weights: weights()[1][outlet]

    def gathered(self, user: Node, weight: Node, layout: Layout, conversion: Redistribute) -> "Prefetched":
        """A repeated block is one group, so that recomputing it needs no other."""
        block = self._block_of.get(user)
        if not self._groups or block != self._block or (block is None and self._in_group >= self._most):
            self._groups.append([])
            self._members, self._block, self._in_group = {}, block, 0
        if (key := (weight, layout, conversion.cast)) not in self._members:
            self._members[key] = WeightSlot(len(self._groups) - 1, len(self._groups[-1]))
            hops = self._sized(conversion.forward, weight, layout)
            self._groups[-1].append(GatheredWeight(self._number(weight), hops, conversion.cast))
            self._in_group += self._problem.nbytes(weight, layout)
        self._uses.append(site := self._members[key])
        is_trained = weight in self._problem.source.needs_grad
        outlet = self._outlet(weight, layout, conversion, is_gathered=True) if is_trained else None
        return Prefetched(site, self._number(weight), outlet)

    def opening(self) -> Callable[..., Weights]:
        """Return the function from the parameters in `weights` to what one call needs of them."""
        buckets, groups, uses = self._buckets, self._groups, self._uses

        def opened(*parameters: Tensor) -> Weights:
            pieces = list(map(local_piece, parameters))
            own = Prefetcher(groups, uses, pieces), outlets(buckets, pieces)
            return lambda: own

        return opened

    def _number(self, weight: Node) -> int:
        return self.weights.setdefault(weight, len(self.weights))

    def _sized(self, hops: tuple[Hop, ...], weight: Node, layout: Layout) -> tuple[Hop, ...]:
        is_alone = self._problem.nbytes(weight, layout) >= self._most  # on the first rank, so that all agree
        return tuple(hop._replace(is_alone=is_alone) for hop in hops)

    def _outlet(self, weight: Node, layout: Layout, conversion: Redistribute, *, is_gathered: bool) -> int:
        if (weight, layout) not in self._outlets:
            if not self._buckets or self._in_bucket >= self._most:
                self._buckets.append([])
                self._in_bucket = 0
            shape = local_shape(layout, self._problem.source.shapes[weight], self._comm.rank)
            hops = self._sized(conversion.backward, weight, layout)
            gradient = Gradient(self._number(weight), hops, shape if is_gathered else None)
            self._buckets[-1].append(gradient)
            self._in_bucket += self._problem.nbytes(weight, layout)
            self._outlets[weight, layout] = len(self._outlets)
        return self._outlets[weight, layout]


class Prefetched(NamedTuple):
    """Gathers a weight as a `Redistribute` would, but from the call's prefetcher."""

    site: WeightSlot
    weight: int
    outlet: int | None

    def __call__(self, weights: Weights) -> Tensor:
        prefetcher, found = weights()
        whole = prefetcher.whole(self.site)
        if is_recorded():  # a checkpoint must see where each of its tensors comes from
            whole, source = prefetcher.pieces[self.weight].new_empty(whole.shape, dtype=whole.dtype), whole
            with unwatched():
                whole.copy_(source)
        return whole if self.outlet is None else _Attach.apply(found[self.outlet], [whole])

    def again(self, weights: Weights) -> Callable[[], Tensor]:
        prefetcher, site = weights()[0], self.site
        prefetcher.note_saved(site)
        require_unchanged = kept(prefetcher.pieces[self.weight])

        def gather() -> Tensor:
            require_unchanged()
            return prefetcher.whole(site)

        return gather


class _Attach(torch.autograd.Function):
    """Gives a gathered weight's gradient to its outlet."""

    @staticmethod
    def forward(context: Any, outlet: Tensor, whole: list[Tensor]) -> Tensor:
        with torch.enable_grad():  # or a checkpoint would take this for a kernel that it cannot see into
            return whole[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
