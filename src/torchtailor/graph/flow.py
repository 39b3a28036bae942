"""How one cut spreads through a region of a graph."""

import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from torchtailor.graph.calls import call_of, operands
from torchtailor.graph.effects import Effects
from torchtailor.graph.open_sizes import has_open_dims, holds_at_any_size
from torchtailor.ops.call import tensors_in
from torchtailor.ops.dimensions import Axis, Combiner, Cut, Factor, factors, halo_factors


@dataclass(frozen=True)
class Flow:
    """The region gives the same results as: run `before`; for each piece run `inside`; merge; run `after`.

    An operand of an inside node is that node's piece if it is inside too. Otherwise it is a whole value, to
    be sliced as the user's cut says. Only pieces of values made inside are ever written to.
    """

    size: int
    before: tuple[Node, ...]
    inside: dict[Node, Cut]
    """In graph order. A `getitem` has a cut too, whose one input is the tuple."""
    after: tuple[Node, ...]
    outputs: tuple[Node, ...]
    """The tensors made inside that are needed whole, each to be merged by its cut's one output."""


class Propagator:
    """Make one for a graph with example values, and ask it about many regions."""

    def __init__(self, graph_module: GraphModule, effects: Effects | None = None) -> None:
        self.effects = effects or Effects(graph_module)
        self._position = {node: index for index, node in enumerate(graph_module.graph.nodes)}
        self._factors: dict[Node, list[Factor]] = {}
        self._tile_cuts: dict[Node, list[Cut]] = {}
        self._tame: dict[Hashable, bool] = {}

    def factors(self, node: Node) -> list[Factor]:
        """The node's factors; none if it writes, or is written, where another name could see it."""
        if node not in self._factors:
            is_safe = all(map(self._is_tame, (node, *self.effects.writes(node))))
            call = call_of(node)
            found = factors(call, copying=True) if call else self._item_factors(node)
            is_view = bool(self.effects.bases(node)) and not self.effects.writes(node)
            self._factors[node] = [
                f for f in found if is_safe and holds_at_any_size(node, f, is_view=is_view)
            ]
        return self._factors[node]

    def flows(self, region: Sequence[Node], seed: Node | None = None) -> Iterator[Flow]:
        """The flow of each factor of `seed`, by default the last node, and of each part of a factor that a
        reshape upstream sets apart. `region` is a run of consecutive nodes."""
        seed = seed or region[-1]
        for factor in self.factors(seed):
            parts = [Axis(0, factor.size)]
            for part in parts:
                search = _FlowSweep(self, region, seed, factor.cut(part))
                if flow := search.solve():
                    yield flow
                if all(axis is None or axis.covers for axis in factor.inputs):
                    finer = (
                        Axis(0, f.size, part.outer * f.outer, part.inner * f.inner) for f in search.finer
                    )
                    parts.extend(axis for axis in finer if axis not in parts)

    def flow(self, region: Sequence[Node], seed: Node, cut: Cut) -> Flow | None:
        """Cut `seed` so, and with it as much of the region as can follow. `None` if that is unsafe."""
        return _FlowSweep(self, region, seed, cut).solve()

    def tile_cuts(self, node: Node) -> list[Cut]:
        """The ways to compute a tensor in tiles, which may run more than once and never write to an input.

        The cut of an item is that of its tuple's op.
        """
        if node not in self._tile_cuts:
            source: Any = node.args[0] if _is_item(node) else node
            call = call_of(source) if isinstance(node.meta.get("val"), Tensor) else None
            is_plain = self._is_tame(node) and not has_open_dims(source)
            found = [*self.factors(source), *halo_factors(call)] if call and is_plain else []
            self._tile_cuts[node] = [
                cut
                for cut in (factor.cut() for factor in found if not (factor.random or factor.copies))
                if all(axis.outer == 1 for axis in (*cut.inputs, *cut.outputs) if isinstance(axis, Axis))
            ]
        return self._tile_cuts[node]

    def tiles(self, seed: Node, cut: Cut, taken: Collection[Node] = ()) -> dict[Node, Cut]:
        """Cut `seed` into tiles, and every node that a path of such cuts links to it, but those `taken`."""
        found, pending = {seed: cut}, [seed]
        for node in pending:
            near: list[tuple[Node, Cut]] = []
            for operand, axis in zip(tile_operands(node), found[node].inputs, strict=True):
                if axis and operand not in found:
                    near += [(operand, c) for c in self.tile_cuts(operand) if _dim(operand, c) == axis.dim]
            dim = _dim(node, found[node])
            users = (each for user in node.users for each in (user, *filter(_is_item, user.users)))
            for user in (user for user in users if dim is not None and user not in found):
                for other in self.tile_cuts(user):
                    pairs = zip(tile_operands(user), other.inputs, strict=True)
                    if any(operand is node and axis and axis.dim == dim for operand, axis in pairs):
                        near += [(user, other)] * (not other.reduces or _is_summary(user, other, node))
            for neighbour, way in near:
                if neighbour not in found and neighbour not in taken:
                    found[neighbour] = way
                    pending.append(neighbour)
        return found

    def _item_factors(self, node: Node) -> list[Factor]:
        if not _is_item(node):
            return []
        getitem: Any = operator.getitem
        source, index, shape = operands(node)[0], node.args[1], tuple(node.meta["val"].shape)
        places = [factor.outputs[index] for factor in self.factors(source)]  # type: ignore[index]
        return [Factor(getitem, at.size, (at,), (at,), shape) for at in places if isinstance(at, Axis)]

    def _is_tame(self, node: Node) -> bool:
        """Whether every write to this memory might as well make a new tensor: no older name is read again."""
        effects, group = self.effects, self.effects.group(node)
        if not effects.is_written(node):
            return True
        if group not in self._tame:
            writers, last_read = set(effects.writers(node)), -1
            tame = not effects.is_external(node) and writers <= set(effects.aliases(node))
            for alias in effects.aliases(node):
                tame = tame and not (alias in writers and last_read > self._position[alias])
                last_read = max([last_read, *(self._position[user] for user in alias.users)])
            self._tame[group] = tame
        return self._tame[group]


def tile_operands(node: Node) -> list[Node]:
    """List the operands of a node's `tile_cuts`."""
    return operands(node.all_input_nodes[0] if _is_item(node) else node)


def tile_merge(node: Node, cut: Cut) -> Axis | Combiner:
    """Return how the tiles of a node make its value."""
    item: Any = node.args[1] if _is_item(node) else 0
    merge: Axis | Combiner = cut.outputs[item]
    return merge


def _dim(node: Node, cut: Cut) -> int | None:
    merge = tile_merge(node, cut)
    return merge.dim if isinstance(merge, Axis) else None


def _is_summary(node: Node, cut: Cut, source: Node) -> bool:
    """Whether a partial result for each tile is cheap, as that of a mean over space is."""
    is_small: bool = node.meta["val"].numel() * cut.size <= source.meta["val"].numel()
    return is_small and cut.differentiable


def _is_item(node: Node) -> bool:
    """Whether the node takes one tensor from a flat tuple of them."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return False
    items = node.args[0].meta.get("val")
    return (
        isinstance(items, (list, tuple))
        and len(tensors_in(items)) == len(items)
        and type(node.args[1]) is int
    )


class _FlowSweep:
    """Follows one dimension through a graph.

    One sweep up from the seed for what it needs, and one down for what can come along.
    """

    def __init__(self, propagator: Propagator, region: Sequence[Node], seed: Node, cut: Cut) -> None:
        self.factors, self.effects = propagator.factors, propagator.effects
        self.region = [node for node in region if node.op not in ("placeholder", "output")]
        self.seed, self.cut = seed, cut
        self.blocked: set[Node] = set()
        self.finer: dict[Axis, None] = {}
        """Parts of the cut that would pass a node which the whole cut does not."""

    def solve(self) -> Flow | None:
        while self.seed not in self.blocked and self.factors(self.seed):
            inside, before = self._upstream()
            if self.seed not in inside:
                break
            after = self._downstream(inside, before)
            escaping = {n for n in inside if any(user not in inside for user in n.users)}
            unsafe = {node for node in inside if self._is_unsafe(node, inside, escaping)}
            if not unsafe:
                return Flow(
                    self.cut.size,
                    tuple(node for node in self.region if node in before),
                    {node: inside[node] for node in self.region if node in inside},
                    tuple(node for node in self.region if node in after),
                    tuple(node for node in self.region if node in escaping),
                )
            self.blocked |= unsafe
        return None

    def _ordered_after(self, node: Node) -> list[Node]:
        """Pieces draw other numbers anyway, so mere draws may change places."""
        effects = self.effects

        def only_draws(other: Node) -> bool:
            return effects.is_random(other) and not effects.writes(other) and bool(self.factors(other))

        return [earlier for earlier in effects.after[node] if not (only_draws(earlier) and only_draws(node))]

    def _upstream(self) -> tuple[dict[Node, Cut], set[Node]]:
        inside: dict[Node, Cut] = {}
        before: set[Node] = set()
        wanted: dict[Node, set[tuple[int, Axis]]] = defaultdict(set)
        whole: set[Node] = set()
        early: set[Node] = set()
        for node in reversed(self.region):
            if node is not self.seed and node not in wanted and node not in whole and node not in early:
                continue
            can_cut = node not in whole and node not in self.blocked
            cut = None if not can_cut else self.cut if node is self.seed else self._giving(node, wanted[node])
            if cut is None:
                before.add(node)
                whole.update(node.all_input_nodes, self._ordered_after(node))
                continue
            inside[node] = cut
            early.update(self._ordered_after(node))
            item: Any = node.args[1] if _is_item(node) else 0
            for index, (operand, axis) in enumerate(zip(operands(node), cut.inputs, strict=True)):
                if axis:
                    wanted[operand].add((item, axis))
                else:
                    (early if index in cut.unread else whole).add(operand)
        return inside, before

    def _giving(self, node: Node, wanted: set[tuple[int, Axis]]) -> Cut | None:
        """The cut that gives all users what they want. Where two disagree, the value is made whole."""
        if not wanted:
            return None
        index, axis = min(wanted)
        for factor in self.factors(node):
            place = factor.outputs[index]
            cut = factor.cut_at(place, axis)
            if cut and all(cut.outputs[other] == want for other, want in wanted):
                return cut
            if not cut and isinstance(place, Axis) and (part := _part_of(axis, place)):
                self.finer[part] = None
        return None

    def _downstream(self, inside: dict[Node, Cut], before: set[Node]) -> set[Node]:
        after: set[Node] = set()
        for node in self.region:
            if node in inside or node in before:
                continue
            earlier = (*node.all_input_nodes, *self._ordered_after(node))
            if not any(other in inside or other in after for other in earlier):
                before.add(node)
            elif after.isdisjoint(earlier) and (cut := self._taking(node, inside)):
                inside[node] = cut
            else:
                after.add(node)
        return after

    def _taking(self, node: Node, inside: dict[Node, Cut]) -> Cut | None:
        """The cut that takes the pieces of its operands as they come."""
        item: Any = node.args[1] if _is_item(node) else 0
        given = {
            i: inside[operand].outputs[item] for i, operand in enumerate(operands(node)) if operand in inside
        }
        axes = {index: axis for index, axis in given.items() if isinstance(axis, Axis) and axis.covers}
        if node in self.blocked or len(axes) < len(given):
            return None
        for factor in self.factors(node):
            read = {index: axis for index, axis in axes.items() if index not in factor.unread}
            cut = factor.cut_at(factor.inputs[min(read)], read[min(read)]) if read else None
            if cut and all(cut.inputs[index] == axis for index, axis in read.items()):
                return cut
        return None

    def _is_unsafe(self, node: Node, inside: dict[Node, Cut], escaping: set[Node]) -> bool:
        first = inside[node].outputs[0]
        is_partial = isinstance(first, Axis) and not first.covers
        if node in escaping and (is_partial or isinstance(node.meta["val"], (list, tuple))):
            return True
        if _is_item(node) and node.args[0] not in inside:
            return True
        # A write must land in memory that was made for this piece.
        targets = [] if inside[node].factor.copies else list(self.effects.writes(node))
        for target in targets:
            if target not in inside:
                return True
            targets.extend(self.effects.bases(target))
        # And not in one that is also wanted as it was.
        return any(target in escaping for target in targets)


def _part_of(axis: Axis, place: Axis) -> Axis | None:
    """Where `place` lies within `axis`, if it is a proper part of it."""
    if place.dim != axis.dim or not axis.covers or place.outer % axis.outer or place.inner % axis.inner:
        return None
    part = Axis(0, place.size, place.outer // axis.outer, place.inner // axis.inner)
    return part if part.size < axis.size else None
