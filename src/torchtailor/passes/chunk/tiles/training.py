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
        self._searches: dict[ModuleGraph, TileSearch] = {}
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
        levels, recipes = self._tree.levels, {}
        # What a call saves for backward is still there while the next one runs, so they share the room.
        rises = {traced: max(self._owners.rise(traced), 1) for traced in self._graphs if traced.modes.train}
        saved = sum(levels[traced.events.stop] - levels[traced.events.start] for traced in rises)
        level = max(levels[max((t.events.stop for t in rises), default=0)] - levels[0] - saved, 0)
        share, frozen = max(room - level, 0) / max(sum(rises.values()), 1), 0
        for traced, captured in self._graphs.items():
            earlier = [t for t in rises if t.events.stop <= traced.events.start]
            entry = levels[traced.events.start] - levels[0]
            entry -= sum(
                max(levels[t.events.stop] - levels[t.events.start] - int(share * rises[t]), 0)
                for t in earlier
            )
            allowance = int(share * rises[traced]) if traced in rises else max(room - entry, 0)
            if allowance >= self._owners.rise(traced) and traced not in rises:
                continue
            if solution := self._solve(captured, allowance):
                if traced in rises:
                    level += solution.level
                else:
                    frozen = max(frozen, entry + solution.level)
                recipes[traced] = recipe_for(
                    traced,
                    captured,
                    max(allowance, solution.level),
                    tiles=solution.tiles,
                    listing=tile_listing(solution.lengths),
                    threshold=int(traced.modes.train),
                )
        return self._owners.rewrites(recipes), max(level, frozen)

    def _solution(self, captured: ModuleGraph, allowance: int) -> TileSolution | None:
        modes = captured.key.modes
        search = self._searches.setdefault(captured, TileSearch(captured, train=modes.train))
        return search.solve_on(self._tree.trace.device, modes.autocast, allowance)

    @functools.cached_property
    def _graphs(self) -> dict[TracedCall, ModuleGraph]:
        return dict(self._outermost(self._tree.root))

    def _outermost(self, traced: TracedCall) -> Iterator[tuple[TracedCall, ModuleGraph]]:
        """Find the smallest calls that hold all the convolutions, or else their largest parts that export."""
        found = [c for c in convolutions(self._tree, traced) if c.nbytes >= _NEGLIGIBLE * self._transient]
        if not found or not traced.children or traced.path in self._tree.trace.differentiated_twice:
            return
        holder, rise = sole_holder(traced, found), self._owners.rise
        is_allowed = self._only is None or traced.path in self._only
        is_needed = not (holder and holder.children) or rise(holder) < (1 - _WORTH_TILING) * rise(traced)
        # No sweep could enter the part that runs under `no_grad`, as a frozen encoder does.
        is_mixed = any(each.modes != traced.modes and each.ops for each in traced.children)
        captured = self._owners.graph(traced) if is_allowed and is_needed and not is_mixed else None
        if captured and any(captured.propagator.tile_cuts(node) for node in captured.nodes):
            yield traced, captured
        else:
            for child in traced.children:
                yield from self._outermost(child)
