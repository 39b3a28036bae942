"""Where a graph's memory is, step by step. It guides the search; an estimate has the last word."""

import itertools
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.fx import Node

from torchtailor.graph.captured import CapturedGraph, dense_bytes, dense_strides
from torchtailor.ops.dimensions import Axis
from torchtailor.passes.chunk.loop import Cutting, Item, Loop, makes, reads


class Liveness:
    def __init__(self, graph: CapturedGraph, items: Sequence[Item], scratch: Mapping[Node, int]) -> None:
        self.graph, self.items, self._scratch = graph, tuple(items), scratch
        self.last_read = {node: index for index, item in enumerate(items) for node in reads(item)}
        self.last_read |= dict.fromkeys(graph.output.all_input_nodes, len(items))
        self._owner: dict[Node, Node] = {}
        self._size: dict[Node, int] = {}
        self._end: dict[Node, int] = {}
        self.levels, self.carried = self._walk(
            self.items, 0, len(items), 0, self._owner, self._size, self._end
        )
        """The bytes held during each item, and before each and after the last."""

    @property
    def least_at_end(self) -> int:
        """Return the fewest bytes alive at the end, given that a small view need not keep all of its base."""
        return min(self.carried[-1], sum(map(dense_bytes, self.graph.output.all_input_nodes)))

    def levels_with(self, first: int, last: int, items: Sequence[Item]) -> list[int]:
        """Return the bytes alive during `items`, if they stood for those from `first` to `last`."""
        return self._walk(items, first, last + 1, self.carried[first], {}, {}, {})[0]

    def _walk(
        self,
        items: Sequence[Item],
        start: int,
        stop: int,
        held: int,
        owner: dict[Node, Node],
        size: dict[Node, int],
        end: dict[Node, int],
    ) -> tuple[list[int], list[int]]:
        """Follow the memory through `items`.

        An owner is the node that made some memory; `end` is the last of `items` that needs it.
        """
        born, freed = [0] * len(items), [0] * (len(items) + 1)
        for index, item in enumerate(items):
            for node in reads(item):
                end[owner.get(node) or self._owner.get(node, node)] = index
            for node, source in self._sources(item):
                if source is None:
                    size[node] = dense_bytes(node) if isinstance(item, Loop) else self.graph.nbytes[node]
                    born[index] += size[node]
                owner[node] = (owner.get(source) or self._owner.get(source, source)) if source else node
                end[owner[node]] = index
        for node, made_by in owner.items():
            if self.last_read.get(node, -1) >= stop:
                end[made_by] = len(items)
        for node, index in end.items():
            if node in size:
                freed[index] += size[node]
            elif node in self._size and self._end[node] < stop:
                freed[index] += self._size[node]
        carried = list(itertools.accumulate((b - f for b, f in zip(born, freed, strict=False)), initial=held))
        extras = (item.extra if isinstance(item, Loop) else self._scratch.get(item, 0) for item in items)
        return list(map(sum, zip(carried, born, extras, strict=False))), carried

    def _sources(self, item: Item) -> list[tuple[Node, Node | None]]:
        if not isinstance(item, Loop):
            return [(item, self.graph.base.get(item))]
        taken = {out: item.cutting.reads[index] for out, index in item.reuse.items()}
        return [(node, taken.get(out)) for out, node in enumerate(makes(item))]

    def loop(self, cutting: Cutting, last: int, step: int = 1) -> Loop:
        """Return a loop for a region that ends at `last`. It writes over inputs that nobody else can see."""
        reuse: dict[int, int] = {}
        for out, (node, merge) in enumerate(zip(cutting.outputs, cutting.merges, strict=True)):
            for source, axis in cutting.inputs:
                index = cutting.reads.index(source)
                fits = (
                    isinstance(merge, Axis)
                    and axis == merge
                    and have_one_layout(source.meta["val"], node.meta["val"])
                )
                if fits and index not in reuse.values() and self._is_spare(source, cutting, last):
                    reuse.setdefault(out, index)
        return Loop(cutting, step, reuse=reuse)

    def _is_spare(self, source: Node, cutting: Cutting, last: int) -> bool:
        effects = self.graph.effects
        if effects.is_external(source) or effects.is_returned(source):
            return False
        aliases = set(effects.aliases(source))
        readers = {user for alias in aliases for user in alias.users}
        return (
            self.graph.barriers.isdisjoint(aliases | readers)
            and readers.isdisjoint(cutting.after)
            and all(self.last_read.get(alias, -1) <= last for alias in aliases)
            and sum(node in aliases for node, _ in cutting.inputs) == 1
        )


def spliced(items: Sequence[Item], first: int, last: int, loop: Loop) -> tuple[Item, ...]:
    return (*items[:first], *around(loop), *items[last + 1 :])


def around(loop: Loop) -> tuple[Item, ...]:
    return (*loop.cutting.flow.before, loop, *loop.cutting.after)


def have_one_layout(old: Tensor, new: Tensor) -> bool:
    strides = zip(new.shape, dense_strides(tuple(new.shape), new), old.stride(), strict=False)
    return (old.shape, old.dtype) == (new.shape, new.dtype) and all(a == b for n, a, b in strides if n > 1)
