"""Plans a template for sizes ahead of the call's, so that a growing cache seldom needs another dry run."""

import contextlib
import dataclasses
import operator
from collections.abc import Mapping
from typing import NamedTuple

from torchtailor.errors import TraceError
from torchtailor.passes.shard.dry_run import dry_run_of
from torchtailor.passes.shard.formulation import Optimizer
from torchtailor.passes.shard.planner import best_proposal
from torchtailor.passes.shard.problem import Dims, Problem
from torchtailor.passes.shard.resizing import Resizer, Values
from torchtailor.records.shard import Schedule, Setting

_LEAST_AHEAD = 256
_UNLIMITED = 2**60


class SizeRange(NamedTuple):
    """A schedule for a template, and how far it keeps the budget."""

    schedule: Schedule
    solved_at: Values
    is_smallest: bool
    """Whether it was chosen for its memory, so that no other would reach further."""
    limits: tuple[tuple[int, ...], ...] | None = ()
    """The template's extents in each dry run that fitted. `None` if there is no budget."""

    def covers(self, extents: tuple[int, ...]) -> bool:
        return self.limits is None or any(_is_within(extents, limit) for limit in self.limits)


def range_around(
    resizer: Resizer, values: Values, known: SizeRange | None, setting: Setting, dims: Mapping[str, Dims]
) -> SizeRange | None:
    """Return a range that covers these values: `known` extended, the fastest, or else the smallest."""
    budget, ahead = setting.budget, _furthest(resizer, values)

    def solved(is_smallest: bool, step: int = ahead) -> SizeRange:
        terms = dataclasses.replace(setting, budget=None if is_smallest else _UNLIMITED)
        far = _shifted(values, step)
        try:
            best = best_proposal(resizer.capture(far), [terms], dims, Optimizer())
        except TraceError:  # as at a position beyond the model's table
            if not step:
                raise
            return solved(is_smallest, 0)
        limits = None if budget is None else (resizer.extents(far),) if best.fits(budget) else ()
        return SizeRange(best.problem.schedule(best.assignment), far, is_smallest, limits)

    def fits(schedule: Schedule, at: Values) -> bool:
        problem = Problem(resizer.capture(at), setting)
        assignment = problem.assignment(dataclasses.replace(schedule, graph=problem.capture.digest), dims)
        with contextlib.suppress(TraceError):
            return assignment is not None and dry_run_of(problem, assignment).needed <= (budget or 0)
        return False

    def extended(found: SizeRange) -> SizeRange | None:
        if found.covers(resizer.extents(values)):
            return found
        for step in [ahead >> halvings for halvings in range(ahead.bit_length() + 1)]:
            at = _shifted(values, step)
            if _includes(resizer, at, values) and fits(found.schedule, at):
                return found._replace(limits=(*(found.limits or ()), resizer.extents(at)))
        return None

    first = known or solved(is_smallest=budget is None)
    return extended(first) or (None if first.is_smallest else extended(solved(is_smallest=True)))


def _furthest(resizer: Resizer, values: Values) -> int:
    """Return how much can be added to all symbols, up to a doubling. A sliding window sets an end."""
    low, high = 0, max(_LEAST_AHEAD, *values.values())
    if _includes(resizer, _shifted(values, high), values):
        return high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if _includes(resizer, _shifted(values, middle), values) else (low, middle)
    return low


def _includes(resizer: Resizer, larger: Values, values: Values) -> bool:
    return resizer.holds_at(larger) and _is_within(resizer.extents(values), resizer.extents(larger))


def _is_within(extents: tuple[int, ...], limit: tuple[int, ...]) -> bool:
    return all(map(operator.le, extents, limit))


def _shifted(values: Values, step: int) -> Values:
    return {name: value + step for name, value in values.items()}
