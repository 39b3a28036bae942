"""The loops for one graph in training: each swallows a group of large tensors, which autograd would keep."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from torchtailor.graph.captured import CapturedGraph
from torchtailor.graph.origin import module_path
from torchtailor.hardware.devices import Device
from torchtailor.passes.chunk.liveness import spliced
from torchtailor.passes.chunk.loop import Cutting, Item, Loop
from torchtailor.passes.chunk.regions import RegionCut, candidates, even_step, overhead, plain_run
from torchtailor.records.chunk import Region


class _Saving(NamedTuple):
    candidate: RegionCut
    step: int
    saving: int
    excess: float
    """By how much its smallest piece is too large."""
    seconds: float
    piece: int


class Loops(NamedTuple):
    regions: tuple[Region, ...]
    items: tuple[Item, ...]
    """The graph's steps."""
    uncut: int
    """The bytes of the large tensors that stay whole."""
    piece: int
    """The bytes of a piece, in the loop where they are fewest."""


def saved_by(regions: Sequence[Region]) -> int:
    return sum(region.saving for region in regions)


class Savings:
    def __init__(
        self,
        graph: CapturedGraph,
        scratch: Mapping[Node, int],
        device: Device,
        within: Collection[str] | None = None,
    ) -> None:
        """`scratch` counts, since an op such as cross-entropy or attention keeps tensors of its own.

        Only the tensors of the modules `within` count as large.
        """
        self._graph, self._scratch, self._device = graph, scratch, device
        self._eligible = {node for node in graph.nodes if within is None or module_path(node) in within}

    def thresholds(self) -> list[int]:
        """All that make a difference, the highest first."""
        return sorted({self._size(node) for node in self._eligible} - {0}, reverse=True)

    def loops(self, threshold: int, piece_bytes: int) -> Loops:
        """Over all the tensors of `threshold` bytes or more that can be cut."""
        items: tuple[Item, ...] = tuple(self._graph.nodes)
        regions, pieces = [], []
        large = {node for node in self._eligible if self._size(node) >= threshold} - self._graph.barriers
        for node in sorted(
            (node for node in self._graph.nodes if node in large), key=lambda n: -self._size(n)
        ):
            if node not in items:
                continue
            index = items.index(node)
            found = candidates(self._graph, items, [self._span(items, index, threshold)], index)
            options = [self._judge(each, large, piece_bytes) for each in found if self.is_safe(each.cutting)]
            best = min(options, key=lambda each: (-each.saving, each.excess, each.seconds), default=None)
            if best and best.saving:
                place, cutting = best.candidate.place, best.candidate.cutting
                regions.append(best.candidate.record(best.step, best.saving))
                pieces.append(best.piece)
                items = spliced(items, place.first, place.last, Loop(cutting, best.step))
        total = sum(self._graph.nbytes.get(node, 0) + self._scratch.get(node, 0) for node in large)
        return Loops(tuple(regions), items, total - saved_by(regions), min(pieces, default=0))

    def _size(self, node: Node) -> int:
        return max(self._graph.nbytes.get(node, 0), self._scratch.get(node, 0))

    def _span(self, items: Sequence[Item], index: int, threshold: int) -> tuple[int, int]:
        """From the first to the last op that is linked to this one by large tensors."""
        run = plain_run(self._graph, items, index)
        position = {items[i]: i for i in run}

        def is_large(node: Node) -> bool:
            maker = self._maker(node)
            return maker in self._eligible and self._graph.nbytes.get(maker, 0) >= threshold

        linked: list[Node] = [items[index]]  # type: ignore[list-item]
        for node in linked:
            near = (*filter(is_large, node.all_input_nodes), *(node.users if is_large(node) else ()))
            linked += [other for other in dict.fromkeys(near) if other in position and other not in linked]
        return min(position[node] for node in linked), max(position[node] for node in linked)

    def is_safe(self, cutting: Cutting) -> bool:
        """Backward needs the inputs as they were."""
        effects, order = self._graph.effects, self._graph.nodes.index
        first = order(next(iter(cutting.inside)))
        writers = (writer for node in cutting.reads for writer in effects.writers(node))
        writers = (w for w in writers if w not in cutting.inside or not cutting.inside[w].factor.copies)
        return all(cut.differentiable for cut in cutting.inside.values()) and all(
            order(writer) < first for writer in writers
        )

    def _judge(self, candidate: RegionCut, large: set[Node], piece_bytes: int) -> _Saving:
        cutting, nbytes = candidate.cutting, self._graph.nbytes
        sizes = {
            node: (0 if cut.reduces else nbytes.get(node, 0), self._scratch.get(node, 0))
            for node, cut in cutting.inside.items()
        }
        whole = {self._maker(node) for node in cutting.outputs}
        saving = sum(
            own * (node not in whole) + scratch for node, (own, scratch) in sizes.items() if node in large
        )
        unit = max(sum(map(sum, sizes.values())) / cutting.size, 1)
        step = even_step(cutting.size, piece_bytes / unit)
        pieces = math.ceil(cutting.size / step)
        seconds = overhead(cutting, pieces, self._device.op_overhead, self._device.bandwidth)
        return _Saving(candidate, step, saving, max(unit - piece_bytes, 0), seconds, math.ceil(step * unit))

    def _maker(self, node: Node) -> Node:
        while node in self._graph.base:
            node = self._graph.base[node]
        return node
