"""Tiles for a training step: each convolutional module gets a share of the budget, checked by a trace."""

import functools
from collections.abc import Callable, Collection, Iterator

from torchtailor.passes.budget import room_at
from torchtailor.passes.chunk.capture import ModuleGraph
from torchtailor.passes.chunk.listing import tile_listing
from torchtailor.passes.chunk.module_calls import TracedCall
from torchtailor.passes.chunk.owners import Owners, recipe_for
from torchtailor.passes.chunk.tiles.owners import convolutions, has_few_images, sole_holder
from torchtailor.passes.chunk.tiles.search import TileSearch, TileSolution
from torchtailor.passes.transform import Candidate
from torchtailor.records.chunk import Rewrite

# Of what the step adds to its weights: all of a module's convolutions, and one that is left out of its graph.
_WORTH_TILING, _NEGLIGIBLE = 0.15, 0.002
_CORRECTIONS = 4
_ROOM_TO_SPARE = 0.1

Rewrites = tuple[Rewrite, ...]


class TrainingTiles:
    def __init__(self, owners: Owners, only: Collection[str] | None) -> None:
        self._owners, self._only, self._tree = owners, only, owners.tree
        self._transient = max(self._tree.levels) - self._tree.levels[0]
        self._searches: dict[str, TileSearch] = {}
        self._solve = functools.cache(self._solution)
        found = list(convolutions(self._tree, self._tree.root))
        is_worth = sum(each.nbytes for each in found) >= _WORTH_TILING * self._transient
        self.come_first = is_worth and has_few_images(found)
        """Whether tiles are likelier to help than other loops."""

    def search(self, limit: int | None, estimate: Callable[[Rewrites], Candidate]) -> Candidate | None:
        """Return the fastest plan within `limit`, or else the smallest; `None` if nothing can be tiled."""
        if not self._graphs:
            return None
        found: list[Candidate] = []
        resident = self._tree.levels[0]
        room = 0 if limit is None else limit - room_at(limit, self._tree.trace) - resident
        for _ in range(_CORRECTIONS):
            rewrites, level = self.within(room)
            if not rewrites:
                break
            found.append(trial := estimate(rewrites))
            if limit is None or trial.needed <= limit or level > room:
                break
            room = level - int((trial.needed - limit) * (1 + _ROOM_TO_SPARE * len(found) ** 2))
        if found and limit is not None and all(each.needed > limit for each in found):
            found.append(estimate(self.within(0)[0]))
        return min(found, key=lambda each: max(each.needed, limit or 0), default=None)

    def within(self, room: int) -> tuple[Rewrites, int]:
        """Return rewrites that are forecast to add at most `room` bytes, and that forecast."""
        rises = {traced: max(self._owners.rise(traced), 1) for traced in self._graphs}
        # What one call saves for backward is still there while the next one runs.
        others = max(self._held_by_others, 0)
        share, recipes, level = max(room - others, 0) / sum(rises.values()), {}, others
        for traced, captured in self._graphs.items():
            allowance = int(share * rises[traced])
            if solution := self._solve(captured, allowance):
                level += solution.level
                details = {"tiles": solution.tiles, "listing": tile_listing(solution.lengths), "threshold": 1}
                recipes[traced] = recipe_for(traced, captured, max(allowance, solution.level), **details)
        return self._owners.rewrites(recipes), level

    @property
    def _held_by_others(self) -> int:
        levels = self._tree.levels
        last = max(traced.events.stop for traced in self._graphs)
        own = sum(levels[traced.events.stop] - levels[traced.events.start] for traced in self._graphs)
        return levels[last] - levels[0] - own

    def _solution(self, captured: ModuleGraph, allowance: int) -> TileSolution | None:
        search = self._searches.setdefault(captured.digest, TileSearch(captured, train=True))
        device, autocast = self._tree.trace.device, captured.key.modes.autocast
        return search.solve_on(device, autocast, allowance)

    @functools.cached_property
    def _graphs(self) -> dict[TracedCall, ModuleGraph]:
        return dict(self._outermost(self._tree.root))

    def _outermost(self, traced: TracedCall) -> Iterator[tuple[TracedCall, ModuleGraph]]:
        """Find the smallest calls that hold all the convolutions, or else their largest parts that export."""
        found = [c for c in convolutions(self._tree, traced) if c.nbytes >= _NEGLIGIBLE * self._transient]
        if not found or not traced.children or traced.path in self._tree.trace.differentiated_twice:
            return
        holder = sole_holder(traced, found)
        is_allowed = traced.modes.train and (self._only is None or traced.path in self._only)
        is_needed = not holder or self._owners.rise(holder) < (1 - _WORTH_TILING) * self._owners.rise(traced)
        captured = self._owners.graph(traced) if is_allowed and (is_needed or not holder.children) else None  # type: ignore[union-attr]
        if captured and any(captured.propagator.tile_cuts(node) for node in captured.nodes):
            yield traced, captured
        else:
            for child in traced.children:
                yield from self._outermost(child)
