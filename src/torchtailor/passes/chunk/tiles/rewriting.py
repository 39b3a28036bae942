"""A graph with its tiled steps replaced by sweeps, from a plan's record of them, and that record."""

import functools
import hashlib
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from torchtailor.graph.calls import attribute_of
from torchtailor.graph.captured import CapturedGraph
from torchtailor.graph.flow import tile_merge
from torchtailor.graph.origin import module_path
from torchtailor.ops.dimensions import Axis, Cut
from torchtailor.passes.chunk.opaque import marker, run_child
from torchtailor.passes.chunk.tiles.schedule import Item, Overwrites, Sweep, schedule
from torchtailor.passes.chunk.tiles.steps import Site, Step, Steps
from torchtailor.passes.chunk.tiles.sweep import Tiled, size_of
from torchtailor.records.chunk import Place, Region, Tiles


class TiledGraph(CapturedGraph):
    """It takes and returns what the original does. Each sweep is one node, which no other loop crosses."""

    def __init__(
        self, steps: Steps, items: Sequence[Item], lengths: Mapping[Sweep, int], *, train: bool
    ) -> None:
        fx, original = Graph(), steps.graph
        self.copies: dict[Node, Node] = {node: fx.node_copy(node) for node in original.placeholders}
        self.sweeps: dict[Sweep, Node] = {}
        overwrites = [{}] * len(items) if train else Overwrites(steps).of(items)
        for item, reuse in zip(items, overwrites, strict=True):
            if isinstance(item, Sweep):
                self.sweeps[item] = self._call(
                    fx, Tiled(item, lengths[item], reuse), item.reads, item.targets
                )
            elif item.run:
                self._call(fx, functools.partial(_alone, item.run), item.operands, (item,))
            else:
                copy = self.copies[item.node] = fx.node_copy(item.node, self.copies.__getitem__)
                if copy.target is run_child:
                    copy.target, copy.meta["run"] = marker(), run_child
        fx.node_copy(original.output, self.copies.__getitem__)
        super().__init__(fx)
        for node in fx.find_nodes(op="get_attr", sort=False):
            setattr(self.root, str(node.target), attribute_of(original.root, node))
        self.barriers.update(fx.find_nodes(op="call_function", target=marker()))

    def _call(
        self, fx: Graph, function: Callable[..., Any], reads: Sequence[Step], makes: Sequence[Step]
    ) -> Node:
        """The analyses know the marker's effects, and would fear the worst of any other function."""
        call = fx.call_function(marker(), ([self.copies[each.node] for each in reads], -1))
        call.meta.update(
            val=[each.node.meta["val"] for each in makes], run=functools.partial(_unpacked, function)
        )
        for index, step in enumerate(makes):
            item = fx.create_node("call_function", operator.getitem, (call, index), name=step.node.name)
            item.meta.update(step.node.meta)
            self.copies[step.node] = item
        return call


def _unpacked(function: Callable[..., Any], inputs: Sequence[Tensor], _: int) -> Any:
    return function(*inputs)


def _alone(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    return [function(*inputs)]


def restored(
    graph: CapturedGraph, tiles: Tiles, site: Site
) -> tuple[Steps, list[Item], dict[Sweep, int]] | None:
    """Return the planned sweeps and their tiles' lengths, if the graph has the planned ops and cuts."""
    if tiles.wiring != wiring_of(graph):
        return None
    cuts: dict[Node, Cut] = {}
    for position, *dims in tiles.cuts:
        for node in graph.nodes[position : position + 1]:
            for cut in graph.propagator.tile_cuts(node):
                if list(_dims(node, cut)) == dims:
                    cuts.setdefault(node, cut)
            # At this size the op would run whole, and on more than the one row that any tile has room for.
            if node not in cuts and dims[0] >= 0 and node.meta["val"].shape[dims[0] :][:1].numel() > 1:
                return None
    steps, chosen = Steps(graph, cuts, site, dict(tiles.orders)), set(tiles.kept)
    items = schedule(steps, steps.forced | {s for s in steps.of.values() if s.merge and s.position in chosen})
    planned = {(region.place.seed, region.place.last): region.step for region in tiles.regions}
    sweeps = [item for item in items if isinstance(item, Sweep)]
    shortest = min(planned.values(), default=1)
    lengths = {
        each: planned.get((each.targets[0].position, each.targets[-1].position), shortest) for each in sweeps
    }
    return steps, items, {each: min(max(length, 1), size_of(each)) for each, length in lengths.items()}


def record(steps: Steps, kept: Collection[Step], lengths: Mapping[Sweep, int]) -> Tiles:
    cuts = tuple((steps.of[node].position, *_dims(node, cut)) for node, cut in steps.cuts.items())
    chosen = tuple(sorted(step.position for step in kept if step not in steps.forced))
    regions = tuple(_region(steps, sweep, length) for sweep, length in lengths.items())
    wholes = (step for sweep in lengths for step in (*sweep.reads, *sweep.targets))
    orders = {step.position: steps.orders[step.position] for step in wholes if step.relaid is not None}
    return Tiles(wiring_of(steps.graph), tuple(sorted(cuts)), chosen, regions, tuple(sorted(orders.items())))


def wiring_of(graph: CapturedGraph) -> str:
    """Digest the ops and how they are linked, but no sizes."""
    number = {node: index for index, node in enumerate(graph.nodes)}
    names = (getattr(node.target, "__name__", node.op) for node in graph.nodes)
    links = ([number.get(each) for each in node.all_input_nodes] for node in graph.nodes)
    return hashlib.sha256(repr(list(zip(names, links, strict=True))).encode()).hexdigest()[:16]


def _dims(node: Node, cut: Cut) -> tuple[int, int]:
    """Tell a node's cuts apart at any size: by the dimension of its result, or else of its first operand."""
    merge = tile_merge(node, cut)
    if isinstance(merge, Axis):
        return merge.dim, -1
    return -1, next((axis.dim for axis in cut.inputs if axis), -1)


def _region(steps: Steps, sweep: Sweep, length: int) -> Region:
    pairs = (pair for step in sweep.members for pair in zip(step.operands, step.axes, strict=True))
    cut = [(step, step.merge) for step in sweep.members if isinstance(step.merge, Axis)]
    largest, axis = max(
        cut or [(each, axis) for each, axis in pairs if axis], key=lambda pair: pair[0].nbytes
    )
    first, last = sweep.targets[0].position, sweep.targets[-1].position
    place = Place(sweep.members[0].position, last, first, 0, (1, size_of(sweep), 1))
    modules = tuple(dict.fromkeys(module_path(step.node) for step in sweep.members))
    saving = sum(steps.graph.nbytes.get(step.node, 0) for step in sweep.members if step not in sweep.targets)
    return Region(
        place, length, modules, len(sweep.members), tuple(largest.node.meta["val"].shape), axis.dim, saving
    )
