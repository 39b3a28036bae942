"""Which modules to rewrite for a forward pass: the smallest whose graphs can be brought within the target."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchtailor.hardware.allocator import rounded
from torchtailor.passes.chunk.capture import Captured, opaque_calls
from torchtailor.passes.chunk.listing import listing
from torchtailor.passes.chunk.meter import with_meter
from torchtailor.passes.chunk.opaque import run_child
from torchtailor.passes.chunk.owners import MOST_OPS_INLINED, Owners, is_block, recipe_for
from torchtailor.passes.chunk.search import Search, Solution
from torchtailor.passes.chunk.survey import Seen
from torchtailor.records.chunk import Recipe

# A block takes over the solution of a like one unless it has this much more room.
_NEARLY_THE_SAME_ROOM = 1.25
_LARGE = 0.02


class Outcome(NamedTuple):
    level: int
    recipes: dict[Seen, Recipe]


class _Solved(NamedTuple):
    allowance: int
    given: tuple[int, ...]
    solution: Solution
    listing: tuple[str, ...]


class Planner:
    """Levels are bytes alive in the whole step. Each method does its best if the target is out of reach."""

    def __init__(self, owners: Owners) -> None:
        self.owners, self._levels = owners, owners.survey.levels
        self._searches: dict[Captured, Search] = {}
        self._solved: dict[str, list[_Solved]] = defaultdict(list)
        self.within = functools.cache(self._within)

    def _within(self, seen: Seen, target: int) -> Outcome:
        best = self._untouched(seen)
        if best.level <= target or self._at_ends(seen) > target:
            return best
        for attempt in self._attempts(seen, target):
            best = min(best, attempt or best, key=lambda outcome: outcome.level)
            if best.level <= target:
                break
        return best

    def _attempts(self, seen: Seen, target: int) -> Iterator[Outcome | None]:
        """From the least invasive on."""

        def solve(child: Seen) -> Outcome:
            return self.within(child, target)

        if self._own(seen) <= target:
            yield self._by_children(seen, solve, target)
        opaque = list(self._blocks(seen, lambda child: solve(child).level <= target))
        yield self.by_graph(seen, target, opaque, solve)
        if opaque and len(seen.ops) <= MOST_OPS_INLINED:
            yield self.by_graph(seen, target, [], solve)

    def lowest(self, seen: Seen, enough: int = 0) -> Outcome:
        """As low as it goes, but no lower than `enough`."""
        best, enough = self._untouched(seen), max(enough, self._at_ends(seen))
        if best.level <= enough:
            return best
        outcomes: dict[Seen, Outcome] = {}

        def solve(child: Seen) -> Outcome:
            floor = max([enough, *(outcome.level for outcome in outcomes.values())])
            return outcomes.get(child) or outcomes.setdefault(child, self.lowest(child, floor))

        if len(seen.ops) <= MOST_OPS_INLINED and (whole := self.by_graph(seen, enough, [], solve)):
            if self._exports_more(seen):
                best = self._by_children(seen, solve)
            return min(best, whole, key=lambda outcome: outcome.level)
        own = self._own(seen)
        best = self._by_children(seen, solve)
        if best.level <= own and own > enough:
            opaque = list(self._blocks(seen, lambda child: self._at_ends(child) < own))
            if len(seen.ops) - sum(len(child.ops) for child in opaque) > MOST_OPS_INLINED:
                opaque = list(self._blocks(seen, lambda child: True))
            best = min(best, self.by_graph(seen, enough, opaque, solve) or best, key=lambda each: each.level)
        return best

    def _exports_more(self, seen: Seen) -> bool:
        """Whether its graph makes a large tensor that its Python does not, such as a mask of zeros."""
        captured, events = self.owners.graph(seen), self.owners.survey.trace.ledger.events
        made = {change for _, change in events[seen.events.start : seen.events.stop]}
        is_gpu = self.owners.survey.trace.device.backend == "cuda"
        sizes = [rounded(n) if is_gpu else n for n in captured.scene.nbytes.values()] if captured else ()
        large = self.owners.rise(seen) * _LARGE
        return any(size > large and size not in made for size in sizes)

    def _by_children(
        self, seen: Seen, solve: Callable[[Seen], Outcome], give_up: float = float("inf")
    ) -> Outcome:
        level, recipes = self._own(seen), dict[Seen, Recipe]()
        # The one with the least room comes first, so that its solution serves the others.
        for child in sorted(seen.children, key=lambda child: -self._untouched(child).level):
            outcome = solve(child)
            level, recipes = max(level, outcome.level), recipes | outcome.recipes
            if level > give_up:
                return self._untouched(seen)
        return Outcome(level, recipes)

    def by_graph(
        self, seen: Seen, target: int, opaque: list[Seen], solve: Callable[[Seen], Outcome]
    ) -> Outcome | None:
        captured = self.owners.graph(seen, opaque)
        if captured is None:
            return None
        recipes: dict[Seen, Recipe] = {}
        scratch = []
        for _, child in opaque_calls(seen, captured.request.opaque):
            outcome = solve(child)
            recipes |= outcome.recipes
            scratch.append(outcome.level - self._levels[child.events.start])
        entry = self._levels[seen.events.start]
        solved = self.solve_graph(captured, entry, target - entry, tuple(scratch))
        solution = solved.solution
        allowance = max(solved.allowance, solution.level)
        recipes[seen] = recipe_for(
            seen, captured, allowance, regions=solution.regions, listing=solved.listing
        )
        return Outcome(entry + solution.level, recipes)

    def solve_graph(self, captured: Captured, entry: int, allowance: int, given: tuple[int, ...]) -> _Solved:
        scene, earlier = captured.scene, self._solved[captured.scene.digest]
        alike = [each for each in earlier if each.given == given]
        for each in alike:
            is_near = each.solution.level <= allowance <= each.allowance * _NEARLY_THE_SAME_ROOM
            if is_near or each.allowance == allowance:
                return each
        calls = [node for node in scene.nodes if node.target is run_child]
        scratch = {node: max(given[node.args[1]] - scene.nbytes.get(node, 0), 0) for node in calls}  # type: ignore[index]
        search = self._searches.setdefault(captured, Search(scene))
        device, autocast = self.owners.survey.trace.device, captured.request.modes.autocast
        solution = with_meter(device, autocast, lambda meter: search.solve(meter, entry, allowance, scratch))
        earlier.append(_Solved(allowance, given, solution, listing(solution.items)))
        if solution.level <= allowance:
            return earlier[-1]
        return min(
            [earlier[-1], *alike], key=lambda each: (max(each.solution.level, allowance), -each.allowance)
        )

    def _blocks(self, seen: Seen, stays: Callable[[Seen], bool]) -> Iterator[Seen]:
        for child in seen.children:
            if is_block(child) and stays(child):
                yield child
            else:
                yield from self._blocks(child, stays)

    def _untouched(self, seen: Seen) -> Outcome:
        return Outcome(self._levels[seen.events.start] + self.owners.rise(seen), {})

    def _at_ends(self, seen: Seen) -> int:
        """No rewrite of the module itself gets below what is held when it starts and when it returns."""
        entry, leaving = self._levels[seen.events.start], self._levels[seen.events.stop]
        is_mostly_unseen = leaving - entry > 2 * seen.result_bytes  # it returns a small view
        return max(entry, entry + seen.result_bytes if is_mostly_unseen else leaving)

    def _own(self, seen: Seen) -> int:
        """The highest level outside the submodules."""
        starts = (seen.events.start, *(child.events.stop for child in seen.children))
        stops = (*(child.events.start for child in seen.children), seen.events.stop)
        return max(max(self._levels[a : b + 1], default=0) for a, b in zip(starts, stops, strict=True))
