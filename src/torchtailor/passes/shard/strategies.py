"""The ways to run one op on a mesh, from its dimension rule: a cut, or none, for each mesh dimension."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from torchtailor.graph.calls import call_of
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions import Axis, Factor, factors
from torchtailor.ops.dimensions.rule import Piece
from torchtailor.passes.shard.capture import ShardGraph, is_item, is_lender
from torchtailor.passes.shard.cross_entropy import Gather, class_dims, class_factor, cut_by_class
from torchtailor.passes.shard.layout import (
    Layout,
    Mesh,
    Placement,
    Rank,
    Shape,
    Shard,
    is_even,
    is_valid,
    local_shape,
    piece_size,
    shard_of,
    windows,
)
from torchtailor.passes.shard.regions import in_modes, modes_of
from torchtailor.passes.shard.varying import holds_at_any_size, variation_of, varying_dims

aten = torch.ops.aten
# A piece may lack the strides that these need.
_FORGIVING = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}


class Choice(NamedTuple):
    factor: int
    part: Shard
    """Of the factor, seen as a tensor of one dimension."""


class Strategy(NamedTuple):
    choices: tuple[Choice | None, ...]
    inputs: tuple[Layout | None, ...]
    """For each operand; `None` if any layout serves."""
    outputs: tuple[Layout, ...]

    @property
    def code(self) -> str:
        return " ".join(
            "-" if c is None else f"{c.factor}/{c.part.outer}/{c.part.unit}" for c in self.choices
        )


class Kind:
    """Stands for all the nodes that differ only in which values they take."""

    def __init__(self, node: Node, source: ShardGraph, mesh: Mesh, *, stays_replicated: bool) -> None:
        self.node, self.mesh = node, mesh
        self.operands = source.operands[node]
        self.shapes = [source.shapes.get(operand) for operand in self.operands]
        self.needs_grad = [operand in source.needs_grad for operand in self.operands]
        self.is_weight = [operand in source.from_weights for operand in self.operands]
        self.call = None if stays_replicated else call_of(node)
        self.factors = [
            factor
            for factor in (factors(self.call) if self.call else ())
            if _is_usable(factor) and holds_at_any_size(node, factor, source)
        ]
        if self.call and (classes := class_factor(self.call)) and not any(varying_dims(self.operands[0])):
            self.factors.append(classes)
        self._results = (
            [tuple(output.shape) for output in self.call.outputs] if self.call and self.factors else []
        )
        self.strategy = functools.cache(self._strategy)
        self.strategies = functools.cache(self._strategies)

    @property
    def replicated(self) -> Strategy:
        return self.strategy((None,) * len(self.mesh))  # type: ignore[return-value]

    def decode(self, code: str) -> Strategy | None:
        """The strategy that has this `code`, if there is one."""
        try:
            numbers = [None if word == "-" else [int(n) for n in word.split("/")] for word in code.split()]
            choices = tuple(Choice(n[0], Shard(0, n[1], n[2])) if n else None for n in numbers)
            return self.strategy(choices) if len(choices) == len(self.mesh) else None
        except (ValueError, IndexError):
            return None

    def _strategies(self, arriving: frozenset[tuple[int, Shard]]) -> list[Strategy]:
        """List the ways to shard this op.

        `arriving` holds the shards that operands may have, by position. The first cuts nothing.
        """
        each = [[None, *self._choices(arriving, ranks)] if ranks > 1 else [None] for ranks in self.mesh]
        found = (self.strategy(self._nested(choices)) for choices in itertools.product(*each))
        return list(dict.fromkeys(filter(None, found)))

    def _choices(self, arriving: Iterable[tuple[int, Shard]], ranks: int) -> list[Choice]:
        found = [Choice(index, Shard(0)) for index in range(len(self.factors))]
        for position, shard in sorted(arriving):
            for index, factor in enumerate(self.factors):
                place, shape = factor.inputs[position], self.shapes[position]
                cuts_a_weight = any(itertools.compress(factor.inputs, self.is_weight))
                if place and shape and place.dim == shard.dim and not cuts_a_weight:
                    unit = 1 if is_even(shard, shape, ranks) else shard.unit // place.inner
                    choice = Choice(index, Shard(0, shard.outer // place.outer, unit))
                    if self._fits(choice, ranks) and self._placement(choice, place, ranks) == shard:
                        found.append(choice)
        return list(dict.fromkeys(found))

    def _nested(self, choices: tuple[Choice | None, ...]) -> tuple[Choice | None, ...]:
        """The same cut twice stands for a cut of the first one's pieces."""
        first = choices[0]
        if len(choices) == 2 and first and first == choices[1]:
            return first, Choice(first.factor, first.part._replace(outer=first.part.outer * self.mesh[0]))
        return choices

    def _fits(self, choice: Choice, ranks: int) -> bool:
        """Whether every rank gets a piece."""
        stride, whole = choice.part.outer * choice.part.unit, self.factors[choice.factor].size
        if min(choice.part.outer, choice.part.unit) < 1 or whole % stride or ranks == 1:
            return False
        return (ranks - 1) * piece_size(whole // stride, ranks) < whole // stride

    def _placement(self, choice: Choice, place: Axis, ranks: int) -> Shard:
        part = choice.part
        size = self.factors[choice.factor].size // (part.outer * part.unit)
        return shard_of(Axis(place.dim, size, place.outer * part.outer, place.inner * part.unit), ranks)

    def _layout(
        self, choices: tuple[Choice | None, ...], place_in: Callable[[Factor], Any], uncut: Placement
    ) -> Layout:
        def placement(choice: Choice, ranks: int) -> Placement:
            place = place_in(self.factors[choice.factor])
            return self._placement(choice, place, ranks) if isinstance(place, Axis) else uncut

        return tuple(
            placement(c, ranks) if c else "replicate" for c, ranks in zip(choices, self.mesh, strict=True)
        )

    def _strategy(self, choices: tuple[Choice | None, ...]) -> Strategy | None:
        if not all(self._fits(c, ranks) for c, ranks in zip(choices, self.mesh, strict=True) if c):
            return None
        inputs = tuple(
            None
            if is_lender(self.node, position)
            else self._layout(choices, lambda f, at=position: f.inputs[at], "shared" if grad else "replicate")  # type: ignore[misc]
            for position, grad in enumerate(self.needs_grad)
        )
        outputs = tuple(
            self._layout(choices, lambda f, at=index: f.outputs[at], "partial")  # type: ignore[misc]
            for index in range(len(self._results) or 1)
        )
        if len(choices) == 2 and choices[0] and choices[1]:
            pairs = zip((*inputs, *outputs), (*self.shapes, *self._results), strict=True)
            are_valid = all(is_valid(layout, shape or (), self.mesh) for layout, shape in pairs if layout)
            if not (are_valid and self._compose(choices[0], choices[1])):
                return None
        return Strategy(choices, inputs, outputs)

    def _compose(self, first: Choice, second: Choice) -> bool:
        """Whether one run of a rule's function can serve both cuts."""
        one, other = self.factors[first.factor], self.factors[second.factor]
        if first.factor == second.factor:
            return is_valid((first.part, second.part), (one.size,), self.mesh)
        if one.runner is None or other.runner is None:
            return True
        # Reshapes and factories share a function that reads only the piece's shape.
        return one.runner is other.runner and "sum" not in (*one.outputs, *other.outputs)

    def gathers_along(self, strategy: Strategy) -> list[int]:
        """Return the dimensions of the mesh along which the op itself has a collective."""
        return class_dims(self.call, strategy.inputs)

    def function(
        self, strategy: Strategy, rank: Rank, gather: Gather, whole: Shape | None = None
    ) -> Callable[..., Any]:
        """Return the function from a rank's pieces of the arguments to its piece of the result.

        `whole` is the result's shape, if sizes that are not cut differ from the graph's.
        """
        if self.call and self.gathers_along(strategy):
            return in_modes(self.node, cut_by_class(self.call, strategy.inputs, rank, gather))
        return in_modes(self.node, self._function(strategy, rank, whole))

    def _function(self, strategy: Strategy, rank: Rank, whole: Shape | None) -> Callable[..., Any]:
        special = next((c.factor for c in strategy.choices if c and self.factors[c.factor].runner), None)
        if special is None:
            target: Any = self.node.target
            return _FORGIVING.get(target, target) if self.call else target
        factor = self.factors[special]
        parts: Layout = tuple(c.part if c and c.factor == special else "replicate" for c in strategy.choices)
        first, *others = windows(parts, (factor.size,), rank)
        shape = local_shape(strategy.outputs[0], whole or factor.shape, rank)
        piece: Any = Piece(*first, shape)
        if others:
            piece = _PieceOfPiece(piece, Piece(*others[0], shape))
        runner: Any = factor.runner
        return lambda *args, **kwargs: runner(Call(factor.op, args, kwargs), piece)


class _PieceOfPiece:
    """What rules read from a `Piece`, for a factor that both dimensions of the mesh cut."""

    def __init__(self, outer: Piece, inner: Piece) -> None:
        self._outer, self._inner = outer, inner
        self.shape: Shape = inner.shape
        self.start = outer.start + inner.start
        self.length, self.whole_length = inner.length, outer.whole_length
        row, offset = divmod(inner.end - 1, outer.length // outer.axis.outer)
        self.end = (row * outer.axis.size + outer.start) * outer.axis.inner + offset + 1

    def of(self, tensor: Tensor, dim: int) -> Tensor:
        return self._inner.of(self._outer.of(tensor, dim), dim)

    def positions(self, device: torch.device) -> Tensor:
        return self.of(torch.arange(self.whole_length, device=device), 0)


def _stays_replicated(node: Node, source: ShardGraph, rigid: Set[Node]) -> bool:
    is_packed = isinstance(node.meta.get("val"), (tuple, list)) and not all(map(is_item, node.users))
    is_irregular = any(operand not in source.shapes for operand in source.operands[node])
    touches_rigid = node in rigid or not rigid.isdisjoint(source.effects.writes(node))
    return is_packed or is_irregular or touches_rigid


def _is_usable(factor: Factor) -> bool:
    """Extremes are left out: ranks would share the gradient of a tie otherwise than the whole op does."""
    covers = all(axis is None or axis.covers for axis in factor.inputs)
    return (
        covers and "max" not in factor.outputs and "min" not in factor.outputs and math.prod(factor.shape) > 0
    )


def kinds_of(source: ShardGraph, mesh: Mesh, rigid: Set[Node]) -> dict[Node, Kind]:
    """Map each op to its `Kind`, apart from those that pick an item of a tuple. `rigid` values stay whole."""

    def describe(value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        if value not in source.shapes:
            return value.name
        example, first = value.meta["val"], operands.index(value)
        return (
            example.shape,
            example.stride(),
            example.dtype,
            first,
            value in source.needs_grad,
            value in source.from_weights,
        )

    known: dict[Hashable, Kind] = {}
    found = {}
    for node in source.ops:
        if not is_item(node):
            operands, is_whole = source.operands[node], _stays_replicated(node, source, rigid)
            key = (
                node.target,
                repr(map_aggregate((node.args, node.kwargs), describe)),
                modes_of(node),
                is_whole,
                variation_of(node),
            )
            found[node] = known[key] = known.get(key) or Kind(node, source, mesh, stays_replicated=is_whole)
    return found
