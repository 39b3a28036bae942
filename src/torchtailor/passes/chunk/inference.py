"""Which modules to rewrite for a forward pass: the smallest whose graphs can be brought within the target."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch.fx import Node

from torchtailor.graph.costs.meter import Meter, with_meter
from torchtailor.hardware.allocator import rounded
from torchtailor.passes.budget import room_for_scratch
from torchtailor.passes.chunk.capture import ModuleGraph, opaque_calls
from torchtailor.passes.chunk.listing import listing, tile_listing
from torchtailor.passes.chunk.module_calls import TracedCall
from torchtailor.passes.chunk.opaque import run_child
from torchtailor.passes.chunk.owners import MOST_OPS_INLINED, Owners, is_block, recipe_for
from torchtailor.passes.chunk.search import LoopSearch, LoopSolution
from torchtailor.passes.chunk.tiles.owners import (
    TILES_SUFFICE,
    Convolution,
    convolutions,
    has_few_images,
    large_convolutions,
    sole_holder,
)
from torchtailor.passes.chunk.tiles.rewriting import TiledGraph
from torchtailor.passes.chunk.tiles.search import TileSearch
from torchtailor.records.chunk import Recipe, Tiles

# A block takes over the solution of a like one unless it has this much more room.
_NEARLY_THE_SAME_ROOM = 1.25
_LARGE = 0.02
_WELL_ABOVE_ITS_ENDS = 1.5


class Lowered(NamedTuple):
    level: int
    recipes: dict[TracedCall, Recipe]


class _Solved(NamedTuple):
    allowance: int
    given: tuple[int, ...]
    solution: LoopSolution
    listing: tuple[str, ...]
    tiles: Tiles | None = None


class InferencePlanner:
    """Levels are bytes alive in the whole step. Each method does its best if the target is out of reach."""

    def __init__(self, owners: Owners) -> None:
        self.owners, self._levels = owners, owners.tree.levels
        self._searches: dict[ModuleGraph, LoopSearch] = {}
        self._tile_searches: dict[tuple[ModuleGraph, tuple[int, ...]], TileSearch] = {}
        self._solved: dict[tuple[str, bool], list[_Solved]] = defaultdict(list)
        self.within = functools.cache(self._within)

    def _within(self, traced: TracedCall, target: int) -> Lowered:
        best = self._untouched(traced)
        if best.level <= target or self._at_ends(traced) > target:
            return best
        for attempt in self._attempts(traced, target):
            best = min(best, attempt or best, key=lambda outcome: outcome.level)
            if best.level <= target:
                break
        return best

    def _attempts(self, traced: TracedCall, target: int) -> Iterator[Lowered | None]:
        """From the least invasive on."""

        def solve(child: TracedCall) -> Lowered:
            return self.within(child, target)

        large = self._large_convolutions(traced, target)
        tiles_first = has_few_images(large)
        if self._own(traced) <= target and (not tiles_first or sole_holder(traced, large)):
            yield self._by_children(traced, solve, target)
        if tiles_first and (tiled := self._by_tiles(traced, target, solve)):
            yield tiled
            if self._settles(traced, tiled):
                return
        if self._own(traced) <= target:
            yield self._by_children(traced, solve, target)
        opaque = list(self._blocks(traced, lambda child: solve(child).level <= target))
        yield self.by_graph(traced, target, opaque, solve)
        if opaque and len(traced.ops) <= MOST_OPS_INLINED:
            yield self.by_graph(traced, target, [], solve)
        if large and not tiles_first:
            yield self._by_tiles(traced, target, solve)

    def _large_convolutions(self, traced: TracedCall, target: int) -> list[Convolution]:
        return large_convolutions(self.owners.tree, traced, self.owners.rise(traced), target)

    def _settles(self, traced: TracedCall, tiled: Lowered) -> bool:
        """Whether tiles got so far that loops over channels, which are slow to find, would do no better."""
        return tiled.level - self._levels[traced.events.start] <= TILES_SUFFICE * self.owners.rise(traced)

    def _by_tiles(
        self, traced: TracedCall, target: int, solve: Callable[[TracedCall], Lowered]
    ) -> Lowered | None:
        """Tile a call. In a large one, the blocks without convolutions stay its submodules."""
        is_large = len(traced.ops) > MOST_OPS_INLINED
        blocks = self._blocks(traced, lambda child: not any(convolutions(self.owners.tree, child)))
        found = self.by_graph(traced, target, list(blocks) if is_large else [], solve, tiled=True)
        return found if found and found.recipes[traced].tiles else None

    def lowest(self, traced: TracedCall, enough: int = 0) -> Lowered:
        """As low as it goes, but no lower than `enough`."""
        best, enough = self._untouched(traced), max(enough, self._at_ends(traced))
        if best.level <= enough:
            return best
        outcomes: dict[TracedCall, Lowered] = {}

        def solve(child: TracedCall) -> Lowered:
            floor = max([enough, *(outcome.level for outcome in outcomes.values())])
            return outcomes.get(child) or outcomes.setdefault(child, self.lowest(child, floor))

        large = self._large_convolutions(traced, enough)
        if (holder := large and sole_holder(traced, large)) and self._own(traced) <= solve(holder).level:
            best = self._by_children(traced, solve)
            if best.level > self._at_ends(holder) * _WELL_ABOVE_ITS_ENDS:
                return best
        tiled = self._by_tiles(traced, enough, solve) if large else None
        if tiled and has_few_images(large) and self._settles(traced, tiled):
            return min(best, tiled, key=lambda outcome: outcome.level)
        return min(
            self._by_loops(traced, enough, solve), best, tiled or best, key=lambda outcome: outcome.level
        )

    def _by_loops(self, traced: TracedCall, enough: int, solve: Callable[[TracedCall], Lowered]) -> Lowered:
        best = self._untouched(traced)
        if len(traced.ops) <= MOST_OPS_INLINED and (whole := self.by_graph(traced, enough, [], solve)):
            if self._exports_more(traced):
                best = self._by_children(traced, solve)
            return min(best, whole, key=lambda outcome: outcome.level)
        own = self._own(traced)
        best = self._by_children(traced, solve)
        if best.level <= own and own > enough:
            opaque = list(self._blocks(traced, lambda child: self._at_ends(child) < own))
            if len(traced.ops) - sum(len(child.ops) for child in opaque) > MOST_OPS_INLINED:
                opaque = list(self._blocks(traced, lambda child: True))
            best = min(
                best, self.by_graph(traced, enough, opaque, solve) or best, key=lambda each: each.level
            )
        return best

    def _exports_more(self, traced: TracedCall) -> bool:
        """Whether its graph makes a large tensor that its Python does not, such as a mask of zeros."""
        captured, events = self.owners.graph(traced), self.owners.tree.trace.ledger.events
        made = {change for _, change in events[traced.events.start : traced.events.stop]}
        is_gpu = self.owners.tree.trace.device.backend == "cuda"
        sizes = [rounded(n) if is_gpu else n for n in captured.nbytes.values()] if captured else ()
        large = self.owners.rise(traced) * _LARGE
        return any(size > large and size not in made for size in sizes)

    def _by_children(
        self, traced: TracedCall, solve: Callable[[TracedCall], Lowered], give_up: float = float("inf")
    ) -> Lowered:
        level, recipes = self._own(traced), dict[TracedCall, Recipe]()
        # The one with the least room comes first, so that its solution serves the others.
        for child in sorted(traced.children, key=lambda child: -self._untouched(child).level):
            outcome = solve(child)
            level, recipes = max(level, outcome.level), recipes | outcome.recipes
            if level > give_up:
                return self._untouched(traced)
        return Lowered(level, recipes)

    def by_graph(
        self,
        traced: TracedCall,
        target: int,
        opaque: list[TracedCall],
        solve: Callable[[TracedCall], Lowered],
        *,
        tiled: bool = False,
    ) -> Lowered | None:
        captured = self.owners.graph(traced, opaque)
        if captured is None:
            return None
        recipes: dict[TracedCall, Recipe] = {}
        scratch = []
        for _, child in opaque_calls(traced, captured.key.opaque):
            outcome = solve(child)
            recipes |= outcome.recipes
            scratch.append(outcome.level - self._levels[child.events.start])
        entry = self._levels[traced.events.start]
        solved = self.solve_graph(captured, entry, target - entry, tuple(scratch), tiled=tiled)
        solution = solved.solution
        allowance = max(solved.allowance, solution.level)
        recipes[traced] = recipe_for(
            traced, captured, allowance, regions=solution.regions, listing=solved.listing, tiles=solved.tiles
        )
        return Lowered(entry + solution.level, recipes)

    def solve_graph(
        self,
        captured: ModuleGraph,
        entry: int,
        allowance: int,
        given: tuple[int, ...],
        *,
        tiled: bool = False,
    ) -> _Solved:
        earlier = self._solved[captured.digest, tiled]
        alike = [each for each in earlier if each.given == given]
        for each in alike:
            is_near = each.solution.level <= allowance <= each.allowance * _NEARLY_THE_SAME_ROOM
            if is_near or each.allowance == allowance:
                return each
        calls = [node for node in captured.nodes if node.target is run_child]
        scratch = {node: max(given[node.args[1]] - captured.nbytes.get(node, 0), 0) for node in calls}  # type: ignore[index]
        search = self._searches.setdefault(captured, LoopSearch(captured))

        def solve(meter: Meter) -> _Solved:
            if tiled:
                return self._solve_tiled(meter, captured, entry, allowance, scratch)._replace(given=given)
            solution = search.solve(meter, entry, allowance, scratch)
            return _Solved(allowance, given, solution, listing(solution.items))

        device, autocast = self.owners.tree.trace.device, captured.key.modes.autocast
        earlier.append(with_meter(device, autocast, solve, room_for_scratch if tiled else None))
        if earlier[-1].solution.level <= allowance:
            return earlier[-1]
        return min(
            [earlier[-1], *alike], key=lambda each: (max(each.solution.level, allowance), -each.allowance)
        )

    def _solve_tiled(
        self, meter: Meter, captured: ModuleGraph, entry: int, allowance: int, scratch: dict[Node, int]
    ) -> _Solved:
        """Tiles first, and then loops around whatever else is still too high."""
        key = captured, tuple(scratch.values())
        search = self._tile_searches.setdefault(key, TileSearch(captured, train=False))
        found = search.solve(meter, allowance, scratch)
        if found is None:
            return _Solved(allowance, (), LoopSolution(sys.maxsize, (), ()), ())
        solution, target = LoopSolution(max(found.level, found.others), (), ()), max(found.level, allowance)
        if found.others > target:
            graph = TiledGraph(found.steps, found.items, found.lengths, train=False)
            given = {graph.copies[node]: size for node, size in scratch.items() if node in graph.copies}
            # The sweeps are settled, so they must not hide the peaks of other steps.
            given |= dict.fromkeys(graph.sweeps.values(), -sys.maxsize)
            solution = LoopSearch(graph).solve(meter, entry, target, given)
            solution = solution._replace(level=max(solution.level, found.level))
        return _Solved(
            allowance, (), solution, (*tile_listing(found.lengths), *listing(solution.items)), found.tiles
        )

    def _blocks(self, traced: TracedCall, stays: Callable[[TracedCall], bool]) -> Iterator[TracedCall]:
        for child in traced.children:
            if is_block(child) and stays(child):
                yield child
            else:
                yield from self._blocks(child, stays)

    def _untouched(self, traced: TracedCall) -> Lowered:
        return Lowered(self._levels[traced.events.start] + self.owners.rise(traced), {})

    def _at_ends(self, traced: TracedCall) -> int:
        """No rewrite of the module itself gets below what is held when it starts and when it returns."""
        entry, leaving = self._levels[traced.events.start], self._levels[traced.events.stop]
        is_mostly_unseen = leaving - entry > 2 * traced.result_bytes  # it returns a small view
        return max(entry, entry + traced.result_bytes if is_mostly_unseen else leaving)

    def _own(self, traced: TracedCall) -> int:
        """The highest level outside the submodules."""
        starts = (traced.events.start, *(child.events.stop for child in traced.children))
        stops = (*(child.events.start for child in traced.children), traced.events.stop)
        return max(max(self._levels[a : b + 1], default=0) for a, b in zip(starts, stops, strict=True))
