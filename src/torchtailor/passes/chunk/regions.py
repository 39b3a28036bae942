"""Regions: finding those around an op, writing one down, and building a graph's loops from the records."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from torchtailor.errors import PlanError
from torchtailor.graph.captured import CapturedGraph, dense_bytes, values_of
from torchtailor.graph.origin import module_path
from torchtailor.ops.dimensions import Axis
from torchtailor.passes.chunk.liveness import Liveness, spliced
from torchtailor.passes.chunk.loop import Cutting, Item, Loop
from torchtailor.records.chunk import Place, Region

_ENDS_TRIED = 3
_A_REAL_DROP = 0.95


@dataclass(eq=False)
class RegionCut:
    place: Place
    cutting: Cutting

    @functools.cached_property
    def largest(self) -> Node:
        """The largest tensor that is cut, and if possible one that is never merged."""
        cutting = self.cutting
        cut = (node for node, how in cutting.inside.items() if isinstance(how.outputs[0], Axis))
        return max(
            cut,
            key=lambda node: (node not in cutting.outputs, cutting.graph.nbytes.get(node, 0)),
            default=cutting.outputs[0],
        )

    def record(self, step: int, saving: int, inner: Sequence[Region] = ()) -> Region:
        inside = self.cutting.inside
        shape, axis = values_of(self.largest)[0].shape, inside[self.largest].outputs[0]
        if not isinstance(axis, Axis):  # a lone reduction
            source, axis = next((node, axis) for node, axis in self.cutting.inputs if axis)
            shape = values_of(source)[0].shape
        modules = tuple(dict.fromkeys(map(module_path, inside)))
        return Region(self.place, step, modules, len(inside), tuple(shape), axis.dim, saving, tuple(inner))


def plain_run(graph: CapturedGraph, items: Sequence[Item], index: int) -> range:
    """The positions around `index` that a region may span."""

    def is_plain(position: int) -> bool:
        return (
            0 <= position < len(items)
            and not isinstance(items[position], Loop)
            and items[position] not in graph.barriers
        )

    first = last = index
    while is_plain(first - 1):
        first -= 1
    while is_plain(last + 1):
        last += 1
    return range(first, last + 1) if is_plain(index) else range(0)


def windows(liveness: Liveness, index: int, target: int) -> list[tuple[int, int]]:
    """Runs of ops around one. They start and end where less is held than anywhere nearer."""
    run, carried = plain_run(liveness.graph, liveness.items, index), liveness.carried
    if not run:
        return []
    firsts = _descents(range(index, run.start - 1, -1), carried, target)
    stops = _descents(range(index + 1, run.stop + 1), carried, target)
    if run.stop == len(liveness.items) and liveness.least_at_end < carried[-1] * _A_REAL_DROP:
        stops.append(run.stop)
    return [(first, stop - 1) for first in firsts for stop in stops]


def _descents(positions: range, carried: Sequence[int], target: int) -> list[int]:
    found = [positions[0]]
    for position in positions:
        if carried[position] < carried[found[-1]] * _A_REAL_DROP:
            found.append(position)
    found = [position for position in found if carried[position] < target] or found
    return found if len(found) <= _ENDS_TRIED else [found[0], *found[1 - _ENDS_TRIED :]]


def candidates(
    graph: CapturedGraph, items: Sequence[Item], spans: Sequence[tuple[int, int]], index: int
) -> Iterator[RegionCut]:
    """The distinct ways to cut the op at `index` within each span."""
    known: set[Any] = set()
    for first, last in spans:
        region: Any = items[first : last + 1]
        for seed in dict.fromkeys((last, index)):
            factors = graph.propagator.factors(region[seed - first])
            for flow in graph.propagator.flows(region, region[seed - first]):
                key = tuple((node, cut.inputs, cut.outputs) for node, cut in flow.inside.items())
                if items[index] not in flow.inside or key in known:
                    continue
                known.add(key)
                cut, cutting = flow.inside[region[seed - first]], Cutting(graph, flow)
                if cutting.is_usable and items[index] in cutting.inside:
                    part = cut.part.outer, cut.part.size, cut.part.inner
                    number = next(i for i, factor in enumerate(factors) if factor is cut.factor)
                    yield RegionCut(Place(first, last, seed, number, part), cutting)


def rebuilt(graph: CapturedGraph, regions: Sequence[Region]) -> tuple[Item, ...]:
    """The scene's steps, with these loops."""
    items: tuple[Item, ...] = tuple(graph.nodes)
    for region in regions:
        place, cutting = region.place, _cutting(graph, items, region)
        loop = Liveness(graph, items, {}).loop(cutting, place.last, region.step)
        if region.inner:
            loop = dataclasses.replace(loop, body=rebuilt(cutting.piece(of_one=True), region.inner))
        items = spliced(items, place.first, place.last, loop)
    return items


def refitted(graph: CapturedGraph, regions: Sequence[Region]) -> tuple[Item, ...] | None:
    """The steps of a graph that is the planned one but for smaller sizes, with the planned loops.

    No piece is larger than was planned. The result is `None` if the graph does not have those loops.
    """
    items: tuple[Item, ...] = tuple(graph.nodes)
    for region in regions:
        cutting = next(_like_planned(graph, items, region), None)
        if cutting is None:
            return None
        loop = Liveness(graph, items, {}).loop(cutting, region.place.last, min(region.step, cutting.size))
        if region.inner:
            if (body := refitted(cutting.piece(of_one=True), region.inner)) is None:
                return None
            loop = dataclasses.replace(loop, body=body)
        items = spliced(items, region.place.first, region.place.last, loop)
    return items


def _like_planned(graph: CapturedGraph, items: Sequence[Item], region: Region) -> Iterator[Cutting]:
    """The cuts of the region's ops that take all that it did, along the same dimension of the same tensor."""
    place, run = region.place, plain_run(graph, items, region.place.seed)
    if not (run and run.start <= place.first <= place.seed <= place.last < run.stop):
        return
    nodes: Any = items[place.first : place.last + 1]
    for flow in graph.propagator.flows(nodes, nodes[place.seed - place.first]):
        if (cutting := Cutting(graph, flow)).is_usable:
            found = RegionCut(place, cutting).record(region.step, 0)
            # With one row, a slice along the rows may join the loop.
            is_alike = (found.modules, found.dimension) == (region.modules, region.dimension)
            is_alike &= found.ops >= region.ops
            is_within = len(found.shape) == len(region.shape) and all(
                map(operator.le, found.shape, region.shape)
            )
            if is_alike and is_within and _piece(found, cutting.size) <= _piece(region, region.size):
                yield cutting


def _piece(region: Region, size: int) -> int:
    """The elements of one piece of the region's largest tensor."""
    return math.prod(region.shape) * min(region.step, size) // size


def _cutting(graph: CapturedGraph, items: Sequence[Item], region: Region) -> Cutting:
    place, (outer, size, inner) = region.place, region.place.part
    run = plain_run(graph, items, place.seed)
    if run and run.start <= place.first <= place.seed <= place.last < run.stop:
        seed: Any = items[place.seed]
        factor = dict(enumerate(graph.propagator.factors(seed))).get(place.factor)
        is_whole = factor and min(place.part) > 0 and outer * size * inner == factor.size
        if factor and is_whole and 1 <= region.step <= (1 if region.inner else size):
            cut = factor.cut(Axis(0, size, outer, inner))
            flow = graph.propagator.flow(items[place.first : place.last + 1], seed, cut)  # type: ignore[arg-type]
            if flow and (cutting := Cutting(graph, flow)).is_usable:
                return cutting
    raise PlanError("The plan is damaged: one of its regions cannot be cut as it says. Make it again.")


def piece_bytes(cutting: Cutting, scratch: dict[Node, int]) -> tuple[int, int]:
    """Roughly what the body holds: the bytes that shrink with the piece, at full size, and the others."""
    graph = cutting.graph
    owner: dict[Node, Node | None] = {}
    end: dict[Node | None, int] = {}
    for index, node in enumerate(cutting.inside):
        owner[node] = owner.get(graph.base[node]) if node in graph.base else node
        end |= {owner.get(each): index for each in (node, *node.all_input_nodes)}
    end |= {owner[node]: len(owner) for node in cutting.outputs}
    freed = [0] * (len(owner) + 1)
    held = peak = sum(dense_bytes(node) for node, axis in cutting.inputs if axis and axis.outer > 1)
    for index, (node, cut) in enumerate(cutting.inside.items()):
        size = 0 if cut.reduces else graph.nbytes.get(node, 0)
        freed[end.get(node, index)] += size
        peak = max(peak, held + size + scratch.get(node, 0))
        held += size - freed[index]
    return peak, sum(dense_bytes(node) for node, cut in cutting.inside.items() if cut.reduces)


def overhead(cutting: Cutting, pieces: int, op_seconds: float, bandwidth: float) -> float:
    """Roughly what looping adds: every piece launches its ops, reads the whole inputs, and is copied out."""
    whole = sum(dense_bytes(node) for node, axis in cutting.inputs if not axis)
    sums = sum(
        dense_bytes(n)
        for n, merge in zip(cutting.outputs, cutting.merges, strict=True)
        if not isinstance(merge, Axis)
    )
    copied = sum(map(dense_bytes, cutting.outputs))
    launches = len(cutting.inside) + len(cutting.inputs) + 2 * len(cutting.outputs)
    return pieces * (launches * op_seconds + (whole + 4 * sums) / bandwidth) + 2 * copied / bandwidth


def even_step(size: int, most: float) -> int:
    """The length of the fewest pieces of at most `most`, two at least, as equal as they can be."""
    return math.ceil(size / max(math.ceil(size / max(int(most), 1)), 2))
