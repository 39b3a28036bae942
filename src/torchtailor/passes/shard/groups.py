"""The decisions of the search. Cheap ops follow their operand, and repeated blocks decide once."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from torchtailor.graph.blocks import Block
from torchtailor.passes.shard.capture import PRODUCTS, is_lender, name_of
from torchtailor.passes.shard.layout import Layout, Shard, piece_size
from torchtailor.passes.shard.problem import Problem
from torchtailor.passes.shard.strategies import Kind, Strategy

Layouts = tuple[Layout, ...]
_HEAVY = PRODUCTS | {"aten.embedding", "aten.scaled_dot_product_attention"}
_NEGLIGIBLE_BYTES = 1 << 16


@dataclass(frozen=True, eq=False)
class Options:
    """What one op does under each option of its group. Equal ones are one object."""

    kind: Kind
    strategies: tuple[Strategy, ...]

    @functools.cached_property
    def inputs(self) -> list[Layouts | None]:
        columns = zip(*(strategy.inputs for strategy in self.strategies), strict=True)
        return [None if column[0] is None else column for column in columns]

    @functools.cached_property
    def output(self) -> Layouts:
        return tuple(strategy.outputs[0] for strategy in self.strategies)


@dataclass(eq=False)
class Group:
    """Ops, and perhaps a weight, that one decision settles."""

    size: int
    key: list[Hashable] = field(default_factory=list)
    """Groups with equal keys share their decision."""


class Spread(NamedTuple):
    """A value's layout under each option of a group."""

    group: Group
    layouts: Layouts


class Groups:
    def __init__(self, problem: Problem, pinned: Mapping[Node, Layout]) -> None:
        self._problem, self._source = problem, problem.source
        self._block_of: dict[Node, Block] = {}
        self._places: dict[Node, Hashable] = {}
        self._number_blocks()
        self._all_options = functools.cache(self._all_options_of)
        self._following = functools.cache(self._following_options)
        self._only = functools.cache(lambda kind, strategy: Options(kind, (strategy,)))
        self._resolved: dict[Node, Spread] = {}
        largest = max(map(self._whole_bytes, self._source.shapes), default=0)
        self._negligible = max(_NEGLIGIBLE_BYTES, largest // (8 * problem.world))
        self.fixed = Group(1)
        self.values: dict[Node, Spread] = {}
        self.ops: dict[Node, tuple[Group, Options]] = {}
        for node in self._source.placeholders:
            self.values[node] = self._placeholder(node, pinned)
        for node in self._source.ops:
            self.values[node] = self._op(node) if node in problem.kinds else self._item(node)

    def _number_blocks(self) -> None:
        for kind, blocks in enumerate(self._source.blocks):
            # Products go in pairs, by column and then by row, so with an odd number blocks take turns.
            period = 1 + sum(name_of(node) in PRODUCTS for node in blocks[0].nodes) % 2
            for index, block in enumerate(blocks):
                self._block_of |= dict.fromkeys(block.nodes, block)
                self._places |= {node: (kind, index % period, at) for at, node in enumerate(block.nodes)}

    def _place(self, node: Node) -> Hashable:
        return self._places.get(node, node)

    def _whole_bytes(self, value: Node) -> int:
        return self._problem.nbytes(value, self._problem.replicated) if value in self._source.shapes else 0

    def _placeholder(self, node: Node, pinned: Mapping[Node, Layout]) -> Spread:
        problem = self._problem
        if node not in self._source.weights or node in self._source.rigid:
            return Spread(self.fixed, (problem.input_layouts.get(node, problem.replicated),))
        layouts = (pinned[node],) if node in pinned else self._ways_to_store(node)
        user = next(iter(node.users), None)
        place = (self._place(user), user.all_input_nodes.index(node)) if user else node
        return Spread(Group(len(layouts), [place, layouts]), layouts)

    def _ways_to_store(self, weight: Node) -> Layouts:
        """Along one of its first two dimensions, or along the last, so that every rank has a piece."""
        shape = self._source.shapes[weight]
        dims = sorted({0, 1, len(shape) - 1} & set(range(len(shape))))
        each = [
            [
                None,
                *(
                    dim
                    for dim in dims
                    if (ranks - 1) * piece_size(shape[dim], ranks) < shape[dim] or dim == 0
                ),
            ]
            for ranks in self._problem.mesh
        ]
        return tuple(dict.fromkeys(self._problem.stored(weight, dims) for dims in itertools.product(*each)))

    def _item(self, item: Node) -> Spread:
        if (parent := item.all_input_nodes[0]) not in self.ops:
            return Spread(self.fixed, (self._problem.replicated,))
        group, options = self.ops[parent]
        return Spread(group, tuple(self._problem.item_of(item, strategy) for strategy in options.strategies))

    def _op(self, node: Node) -> Spread:
        kind = self._problem.kinds[node]
        if node in self._problem.forced:
            group, options = self.fixed, self._only(kind, self._problem.forced[node])
        elif not kind.factors or self._is_negligible(node):
            group, options = self.fixed, self._only(kind, kind.replicated)
        elif (position := self._leader(node)) is not None:
            group, layouts = self._settled(self._source.operands[node][position])
            options = self._following(kind, position, layouts)
        else:
            operands = enumerate(self._source.operands[node])
            options = self._all_options(
                kind, frozenset().union(*(_shards(at, self.values[v].layouts) for at, v in operands))
            )
            group = Group(len(options.strategies))
            self._note_sums(node, group, options)
        if group is not self.fixed:
            group.key.append((self._place(node), options))
        self.ops[node] = group, options
        return Spread(group, options.output)

    def _is_negligible(self, node: Node) -> bool:
        """Small things made from the inputs alone, like masks and positions, are left whole."""
        whole = Spread(self.fixed, (self._problem.replicated,))
        is_free = all(self.values[operand] == whole for operand in self._source.operands[node])
        return (
            is_free
            and name_of(node) not in _HEAVY
            and self._whole_bytes(node) <= self._negligible
            and not self._is_activation(node)
        )

    def _is_activation(self, node: Node) -> bool:
        inputs = self._source.exported.inputs
        return any(v in inputs and v.meta["val"].is_floating_point() for v in self._source.operands[node])

    def _settled(self, value: Node) -> Spread:
        return self._resolved.get(value) or self.values[value]

    def _note_sums(self, node: Node, group: Group, options: Options) -> None:
        """The first op to read a partial sum decides how it is added up, and later ones follow."""
        for value, wanted in zip(self._source.operands[node], options.inputs, strict=True):
            if wanted and value not in self._resolved and _has_partial(self.values[value].layouts):
                unshared = tuple(
                    tuple("replicate" if p == "shared" else p for p in layout) for layout in wanted
                )
                if self._block_of.get(value) is self._block_of.get(node):
                    self._resolved[value] = Spread(group, unshared)

    def _leader(self, node: Node) -> int | None:
        """The position of the operand that this op follows, if it follows one."""
        source = self._source
        operands = [(at, value) for at, value in enumerate(source.operands[node]) if not is_lender(node, at)]
        if (
            name_of(node) in _HEAVY
            or not operands
            or any(_has_partial(self._settled(v).layouts) for _, v in operands)
        ):
            return None
        position, leader = max(
            operands, key=lambda item: (math.prod(source.shapes[item[1]]), item[1] not in source.from_weights)
        )
        if self.values[leader].group is self.fixed or (leader in source.from_weights) != (
            node in source.from_weights
        ):
            return None
        is_near = leader in source.weights or self._block_of.get(leader) is self._block_of.get(node)
        grows = math.prod(source.shapes.get(node, ())) > sum(math.prod(source.shapes[v]) for _, v in operands)
        return position if is_near and (not grows or source.effects.bases(node)) else None

    def _all_options_of(self, kind: Kind, arriving: frozenset[tuple[int, Shard]]) -> Options:
        return Options(kind, tuple(kind.strategies(arriving)))

    def _following_options(self, kind: Kind, position: int, layouts: Layouts) -> Options:
        """Return, for each layout of an operand, the strategy that is cheapest to reach from it."""
        strategies = kind.strategies(_shards(position, layouts))
        exact = {strategy.inputs[position]: strategy for strategy in reversed(strategies)}

        def distance(layout: Layout, strategy: Strategy) -> float:
            route = self._problem.route(kind.operands[position], layout, strategy.inputs[position] or layout)
            return route.forward + route.backward

        chosen = {
            layout: exact.get(layout) or min(strategies, key=functools.partial(distance, layout))
            for layout in set(layouts)
        }
        return Options(kind, tuple(chosen[layout] for layout in layouts))


@functools.lru_cache(maxsize=4096)
def _has_partial(layouts: Layouts) -> bool:
    return any("partial" in layout for layout in layouts)


@functools.lru_cache(maxsize=4096)
def _shards(position: int, layouts: Layouts) -> frozenset[tuple[int, Shard]]:
    """Return the unusual shards among an operand's layouts.

    Those that no rule would offer by itself, like that of the sequence in (batch * sequence).
    """
    alone = (found for layout in layouts if len(found := [p for p in layout if isinstance(p, Shard)]) == 1)
    return frozenset((position, shard) for (shard,) in alone if shard != Shard(shard.dim))
