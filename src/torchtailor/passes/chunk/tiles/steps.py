"""A graph as steps that run whole or in tiles, with each tiled norm split around its statistics."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchtailor.graph.calls import call_of
from torchtailor.graph.captured import CapturedGraph, dense_bytes, strides_in_order, values_of
from torchtailor.graph.flow import tile_merge, tile_operands
from torchtailor.ops.call import Backend, Call
from torchtailor.ops.dimensions import Axis, Combiner, Cut
from torchtailor.ops.dimensions.statistics import Statistics, affine_map, moments, normalised
from torchtailor.ops.rules.convolution import is_too_thin


class Site(NamedTuple):
    """Where tiles run. In an estimate, tensors are on the CPU whatever the back end."""

    backend: Backend = "cpu"
    device: torch.device = torch.device("cpu")


@dataclass(eq=False)
class Step:
    """A node of the graph, or a part of a norm or of dropout."""

    node: Node
    """It has the example value. For such a part it is in no graph."""
    position: int
    """Of its op among the graph's nodes; -1 for an input."""
    operands: tuple["Step", ...] = ()
    after: tuple["Step", ...] = ()
    """Further steps that it must follow."""
    run: Callable[..., Tensor] | None = None
    """In tiles it takes their bounds and the operands' pieces. `None` for a node that runs as it is."""
    axes: tuple[Axis | None, ...] = ()
    merge: Axis | Combiner | None = None
    """How its tiles make its value; `None` if it runs whole."""
    size: int = 0
    """The range that its tiles cover."""
    relaid: Tensor | None = None
    """An example value with the layout that its kernel gives, which the node's need not have."""

    @property
    def example(self) -> Tensor:
        value: Tensor = self.node.meta["val"] if self.relaid is None else self.relaid
        return value

    @functools.cached_property
    def nbytes(self) -> int:
        return dense_bytes(self.node)

    @property
    def reduces(self) -> bool:
        return isinstance(self.merge, str)

    @functools.cached_property
    def needs_grad(self) -> bool:
        values = values_of(self.node)
        if self.position < 0 or not self.operands:
            return any(value.requires_grad for value in values)
        is_real = any(value.is_floating_point() or value.is_complex() for value in values)
        return is_real and any(each.needs_grad for each in self.operands)

    @functools.cached_property
    def piped(self) -> frozenset["Step"]:
        """The operands that it can take tile by tile, as they are made."""
        pairs = list(zip(self.operands, self.axes, strict=False))
        aligned = [
            (each, axis is not None and isinstance(each.merge, Axis) and each.merge.dim == axis.dim)
            for each, axis in pairs
        ]
        return frozenset(each for each, _ in pairs) - {each for each, fits in aligned if not fits}


class Steps:
    """The steps of a graph, of whose nodes those in `cuts` run in tiles."""

    def __init__(
        self,
        graph: CapturedGraph,
        cuts: Mapping[Node, Cut],
        site: Site,
        orders: Mapping[int, tuple[int, ...]],
    ) -> None:
        self.graph, self.cuts, self._site, self.orders = graph, cuts, site, orders
        self.of = {node: Step(node, -1) for node in graph.placeholders}
        self._acting: dict[Node, Step] = {}
        """The parts that have a node's effects on the generator or on running statistics."""
        self._saved: set[Hashable] = set()
        """The memory that tiles read so far, in training."""
        self.all: list[Step] = []
        for position, node in enumerate(graph.nodes):
            if node in cuts:
                self._add_tiled(node, position)
            elif not node.users or not all(self._runs_it(user, node) for user in node.users):
                reads = tuple(self.of[each] for each in node.all_input_nodes)
                run = self._as_one_tile(node) or self._on_a_copy(node, reads)
                self.of[node] = self._add(Step(node, position, reads, self._after(node), run))
        self.outputs = [self.of[node] for node in graph.output.all_input_nodes]
        self.users: dict[Step, list[Step]] = {step: [] for step in (*self.of.values(), *self.all)}
        for step in self.all:
            for operand in dict.fromkeys(step.operands):
                self.users[operand].append(step)
        wanted = (
            each for step in self.all for each in (*step.operands, *step.after) if each not in step.piped
        )
        sums = (step for step in self.all if step.reduces)
        self.forced = frozenset(step for step in (*wanted, *sums, *self.outputs) if step.merge)
        """The tiled steps whose values must exist whole."""

    def _runs_it(self, user: Node, node: Node) -> bool:
        """Whether `user` is a tiled item of `node`, and so runs that op itself."""
        return user in self.cuts and user.target is operator.getitem and user.args[0] is node

    def _as_one_tile(self, node: Node) -> Callable[..., Tensor] | None:
        """A smaller volume must not need more memory, as it would where torch unfolds a thin one."""
        cuts = [cut for cut in self.graph.propagator.tile_cuts(node) if has_halo(cut)]
        call = call_of(node) if cuts and "conv" in str(node.target) else None
        if not (call and is_too_thin(replace(call, backend=self._site.backend))):
            return None
        if self._site.device.type != "cpu" or tile_operands(node) != node.all_input_nodes:
            return None
        cut = max(cuts, key=lambda cut: cut.size)
        return functools.partial(TileOf(self.graph, node, cut, self._site), 0, cut.size)

    def _on_a_copy(self, node: Node, reads: tuple[Step, ...]) -> Callable[..., Tensor] | None:
        """A sweep saves its inputs for backward, so an op must not write to one afterwards."""
        effects = self.graph.effects
        is_written = effects.writes(node) == tuple(each.node for each in reads[:1])
        can_copy = is_written and effects.group(node) in self._saved and self.graph.propagator.tile_cuts(node)
        return functools.partial(_written_copy, node) if can_copy else None

    def _add(self, step: Step) -> Step:
        self.all.append(step)
        order, value = self.orders.get(step.position), step.node.meta.get("val")
        is_own = step.node.graph is self.graph.fx
        if order and is_own and isinstance(value, Tensor) and sorted(order) == list(range(value.ndim)):
            strides = strides_in_order(value.shape, order)
            step.relaid = torch.empty_strided(value.shape, strides, dtype=value.dtype, device="meta")
        if step.needs_grad and step.merge:  # asked in order, it needs no deep recursion
            own = (each.node for each in step.operands if each.node.graph is self.graph.fx)
            self._saved.update(map(self.graph.effects.group, own))
        return step

    def _after(self, node: Node) -> tuple[Step, ...]:
        earlier = self.graph.effects.after[node]
        made = (each for other in earlier for each in ([other] if other in self.of else other.users))
        known = [each for each in made if each in self.of]
        parts = [self._acting[each] for each in known if each in self._acting]
        # The tiled part of such a node reads its input late, so only a write need wait for it.
        writes = self.graph.effects.writes(node)
        return (*parts, *(self.of[each] for each in known if writes or each not in self._acting))

    def _add_tiled(self, node: Node, position: int) -> None:
        cut, nodes = self.cuts[node], tile_operands(node)
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        if cut.factor.statistics:
            self._add_norm(node, position, cut, cut.factor.statistics)
            return
        if cut.factor.mask:
            self._add_dropout(node, position, cut, cut.factor.mask)
            return
        read = [index for index in range(len(nodes)) if index not in cut.unread]
        run = TileOf(self.graph, node, cut, self._site)
        # A tile writes to a copy, so it need not wait for the readers of the original.
        after = tuple(each for each in self._after(source) if not each.merge)
        operands, axes = tuple(self.of[nodes[i]] for i in read), tuple(cut.inputs[i] for i in read)
        step = Step(node, position, operands, after, run, axes, tile_merge(node, cut), cut.size)
        self.of[node] = self._add(step)

    def _add_dropout(self, node: Node, position: int, cut: Cut, shape: tuple[int, ...]) -> None:
        """The mask is drawn whole, at a byte for each entry, so that a row is dropped alike in every tile."""
        rate: Any = node.args[1]
        axis, example = cut.inputs[0], torch.empty(shape, dtype=torch.bool, device="meta")
        draw = functools.partial(_mask, shape, rate, self._site.device)
        after = tuple(each for each in self._after(node) if not each.merge)
        mask = self._acting[node] = self._add(Step(_part(node, "mask", example), position, (), after, draw))
        operands, axes = (
            (self.of[node.all_input_nodes[0]], mask),
            (axis, axis if axis and shape[axis.dim] > 1 else None),
        )
        self.of[node] = self._add(
            Step(node, position, operands, after, functools.partial(_dropped, rate), axes, axis, cut.size)
        )

    def _add_norm(self, node: Node, position: int, cut: Cut, statistics: Statistics) -> None:
        source, *others = (self.of[each] for each in tile_operands(node))
        value, axis, backend = source.node.meta["val"], cut.inputs[0], self._site.backend
        sums = torch.empty(2, *value.shape[:2], dtype=torch.float64, device="meta")
        total = Step(
            _part(node, "moments", sums),
            position,
            (source,),
            (),
            functools.partial(_moments, backend),
            (axis,),
            "sum",
            cut.size,
        )
        like = torch.empty(value.shape, dtype=value.dtype, device="meta")
        dtype = torch.promote_types(value.dtype, torch.float32)
        finish = functools.partial(_affine, node, statistics, like)
        affine = Step(
            _part(node, "affine", sums.to(dtype)), position, (total, *others), self._after(node), finish
        )
        run = functools.partial(_normalised, backend, node.meta["val"].dtype)
        result = Step(node, position, (source, affine), (), run, (axis, None), axis, cut.size)
        self._acting[node] = affine
        self.of[node] = [*map(self._add, (total, affine, result))][-1]


def has_halo(cut: Cut) -> bool:
    return any(axis and axis.halo for axis in cut.inputs)


def _part(whole: Node, name: str, value: Tensor) -> Node:
    node = Graph().placeholder(f"{whole.name}_{name}")
    node.meta.update(origin=whole.meta.get("origin"), val=value)
    return node


def _written_copy(node: Node, target: Tensor, *others: Tensor) -> Any:
    given = dict(zip(node.all_input_nodes, (target.clone(), *others), strict=True))
    args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _mask(shape: tuple[int, ...], rate: float, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(1 - rate)


def _dropped(rate: float, start: int, stop: int, tile: Tensor, mask: Tensor) -> Tensor:
    return (tile * mask).div_(1 - rate)


def _moments(backend: Backend, start: int, stop: int, tile: Tensor) -> Tensor:
    return moments(tile, backend)


def _normalised(
    backend: Backend, dtype: torch.dtype, start: int, stop: int, tile: Tensor, affine: Tensor
) -> Tensor:
    return normalised(tile, affine, dtype, backend)


def _affine(norm: Node, statistics: Statistics, like: Tensor, sums: Tensor, *others: Tensor) -> Tensor:
    given = iter((None, *others))
    args, kwargs = map_arg((norm.args, norm.kwargs), lambda _: next(given))
    call = Call(norm.target, tuple(args), dict(kwargs))  # type: ignore[arg-type]
    return affine_map(call, *statistics(call, sums, like.shape[2:].numel()), like)


class TileOf:
    """Runs a node's op on one tile. Other tiles may need its operands again, so it writes to none."""

    def __init__(self, graph: CapturedGraph, node: Node, cut: Cut, site: Site) -> None:
        is_item = node.target is operator.getitem
        self.node, self.item = (node.all_input_nodes[0], node.args[1]) if is_item else (node, None)
        self.cut = replace(cut, factor=replace(cut.factor, backend=site.backend))
        self.device, self.writes = site.device, bool(graph.effects.writes(self.node))
        self.lent = {index: tile_operands(node)[index].meta["val"].dtype for index in sorted(cut.unread)}

    def __call__(self, start: int, stop: int, *pieces: Tensor) -> Tensor:
        """`pieces` leave out the operands that lend only their dtype."""
        given = list(pieces)
        for index, dtype in self.lent.items():
            given.insert(index, torch.empty(0, dtype=dtype, device=self.device))
        if self.writes and not self._functional:
            given[0] = given[0].clone()
        remaining = iter(given)
        args, kwargs = map_arg((self.node.args, self.node.kwargs), lambda _: next(remaining))
        if self.writes and self._functional:
            result = self._functional(*args, **kwargs).to(given[0].dtype)
        else:
            result = self.cut.run(start, stop, *args, **kwargs)
        tile: Tensor = result if self.item is None else result[self.item]
        return tile

    @functools.cached_property
    def _functional(self) -> Any:
        """`relu` for `relu_`, which saves a copy."""
        name, _, overload = str(self.cut.factor.op).removeprefix("aten.").partition(".")
        op = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
        return op if name.endswith("_") and op and torch.Tag.pointwise in op.tags and self.cut.plain else None
