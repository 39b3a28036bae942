"""The cheapest way from one layout of a tensor to another, and what it costs."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torchtailor.hardware.links import collective_seconds
from torchtailor.passes.shard.layout import Layout, Mesh, Placement, Rank, Shape, Shard, is_valid, local_shape
from torchtailor.records.shard import CollectiveKind, Link

Action = CollectiveKind | Literal["keep", "take"]
LOCAL = "keep", "take"

# What a change of placement does to a value, and to its gradient.
_ACTIONS: dict[tuple[str, str], tuple[Action, Action]] = {
    ("replicate", "shared"): ("keep", "all-reduce"),
    ("replicate", "shard"): ("take", "all-gather"),
    ("shard", "replicate"): ("all-gather", "take"),
    ("shard", "shared"): ("all-gather", "reduce-scatter"),
    ("shard", "shard"): ("all-to-all", "all-to-all"),
    ("partial", "replicate"): ("all-reduce", "keep"),
    ("partial", "shared"): ("all-reduce", "all-reduce"),
    ("partial", "shard"): ("reduce-scatter", "all-gather"),
}


class Move(NamedTuple):
    """A change along one dimension of the mesh."""

    mesh_dim: int
    source: Layout
    target: Layout
    forward: Action
    backward: Action


class Route(NamedTuple):
    moves: tuple[Move, ...]
    forward: float
    """Seconds in collectives."""
    backward: float

    @property
    def gathers(self) -> bool:
        return any(move.forward == "all-gather" for move in self.moves)

    @property
    def copies(self) -> bool:
        return any(move.forward != "keep" for move in self.moves)

    @property
    def can_overlap(self) -> bool:
        """Whether a weight on this route is gathered, or only its gradient travels."""
        return self.gathers or (bool(self.moves) and not self.copies)


class Router:
    """Finds the cheapest collectives from one layout to another.

    Its answers depend on nothing but the mesh and its links, so that all ranks agree with the plan.
    """

    def __init__(self, mesh: Mesh, links: tuple[Link, ...]) -> None:
        self.mesh, self.links = mesh, links
        self._routes: dict[tuple[Shape, int, Layout, Layout], Route] = {}
        self._sizes: dict[tuple[Layout, Shape], int] = {}

    def elements(self, layout: Layout, shape: Shape) -> int:
        """Return the number of elements that the first rank holds."""
        if (size := self._sizes.get((layout, shape))) is None:
            size = self._sizes[layout, shape] = math.prod(local_shape(layout, shape, Rank.first(self.mesh)))
        return size

    def route(self, shape: Shape, itemsize: int, source: Layout, target: Layout) -> Route:
        if source == target:
            return Route((), 0.0, 0.0)
        key = shape, itemsize, source, target
        if key not in self._routes:
            found = []
            for move in self._moves(shape, source, target):
                rest = self.route(shape, itemsize, move.target, target)
                forward, backward = (self._seconds(action, move, shape, itemsize) for action in move[3:])
                found.append(Route((move, *rest.moves), forward + rest.forward, backward + rest.backward))
            nowhere = Route((), math.inf, math.inf)
            self._routes[key] = min(
                found, key=lambda r: (r.forward + r.backward, len(r.moves)), default=nowhere
            )
        return self._routes[key]

    def _moves(self, shape: Shape, source: Layout, target: Layout) -> Iterator[Move]:
        """Yield the changes along one mesh dimension that may lead from `source` to `target`.

        Each goes to the target's placement or makes the value whole, so routes have no loops.
        """
        for mesh_dim, (old, wanted) in enumerate(zip(source, target, strict=True)):
            for new in dict.fromkeys((wanted, "replicate")) if old != wanted else ():
                layout: Layout = (*source[:mesh_dim], new, *source[mesh_dim + 1 :])
                actions = _ACTIONS.get((_kind(old), _kind(layout[mesh_dim])))
                is_one_dim = isinstance(old, Shard) and isinstance(new, Shard) and old.dim == new.dim
                if actions and not is_one_dim and is_valid(layout, shape, self.mesh):
                    yield Move(mesh_dim, source, layout, *actions)

    def _seconds(self, action: Action, move: Move, shape: Shape, itemsize: int) -> float:
        if action == "keep" or action == "take":
            return 0.0
        elements = max(self.elements(move.source, shape), self.elements(move.target, shape))
        return collective_seconds(
            action, elements * itemsize, self.mesh[move.mesh_dim], self.links[move.mesh_dim]
        )


def _kind(placement: Placement) -> str:
    return "shard" if isinstance(placement, Shard) else placement
