"""Solves the ILP, checks each answer by a dry run, and corrects the solver's limit from it."""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from torchtailor.errors import PlanError
from torchtailor.passes.shard.conventional import Styles, forbidden_columns, usual_styles
from torchtailor.passes.shard.dry_run import DryRun, dry_run_of
from torchtailor.passes.shard.formulation import Formulation
from torchtailor.passes.shard.problem import Assignment, Problem
from torchtailor.passes.shard.solver import Solution

_MOST_CORRECTIONS = 5
# How far the ILP's figures may be from a dry run's.
_DOUBT_OF_MEMORY, _DOUBT_OF_CORRECTED_MEMORY, _DOUBT_OF_TIME = 1.5, 1.25, 1.1
_WORTH_USING, _CAUTION = 0.03, 0.015
_SHORTEST_SOLVE, _LONGEST_FOR_MEMORY = 2.0, 30.0


class Proposal(NamedTuple):
    problem: Problem
    assignment: Assignment
    solution: Solution
    dry_run: DryRun

    def fits(self, budget: int | None) -> bool:
        return budget is not None and self.dry_run.needed <= budget


def best_of(proposals: list[Proposal], budget: int | None) -> Proposal:
    """The fastest that fits, or else the smallest."""
    if fitting := [proposal for proposal in proposals if proposal.fits(budget)]:
        return min(fitting, key=lambda proposal: proposal.dry_run.seconds)
    return min(proposals, key=lambda proposal: (proposal.dry_run.needed, proposal.dry_run.seconds))


class Search:
    def __init__(self, formulation: Formulation, time_limit: float) -> None:
        self._formulation, self._solver = formulation, formulation.solver
        self._problem = formulation.space.problem
        self._time_limit, self._spent = time_limit, 0.0
        self._proposals: dict[tuple[tuple[int, ...], bool], Proposal] = {}
        self._bounds: list[tuple[float, float]] = []
        """Limits on memory, each with a time that no plan within it beats."""
        self.has_room = False
        """Whether the fastest plan of all fits."""

    def best(self, budget: int | None) -> Proposal:
        """Return the fastest proposal within the budget.

        If it does not fit, it is the smallest, and a search with its size as the budget finds it again.
        """
        found = [] if budget is None else list(self._within(budget))
        if not any(proposal.fits(budget) for proposal in found):
            found = list(self._smallest())
            if budget is not None and (smallest := best_of(found, budget)).fits(budget):
                limit = budget - smallest.dry_run.needed + smallest.solution.peak
                found += [self.checked(smallest.solution), *self._corrected(budget, limit, overlaps=False)]
        if not found:
            raise PlanError(
                f"The solver found no plan in {self._time_limit:g} s. Give it a longer time_limit."
            )
        if budget is not None and (best := best_of(found, budget)).fits(budget):
            found += self._conventional_rivals(best, budget)
        best = best_of(found, budget)
        return self._with_gap(best) if best.fits(budget) else best

    def _with_gap(self, best: Proposal) -> Proposal:
        """Against the bound from the tightest limit that covers it, wherever the plan itself came from."""
        bound = max((bound for limit, bound in self._bounds if best.solution.peak <= limit), default=0.0)
        gap = max(1 - bound / best.solution.seconds, 0.0) if best.solution.seconds else 0.0
        return best._replace(solution=best.solution._replace(gap=gap))

    def conventional(self, styles: Styles, *, overlaps: bool = True) -> Proposal | None:
        solution = self._conventional(styles)
        return solution and self.checked(solution, overlaps=overlaps)

    def _conventional(self, styles: Styles) -> Solution | None:
        return self._solver.fastest(
            None, max(self._time_limit, _SHORTEST_SOLVE), forbidden_columns(self._formulation, styles)
        )

    def _fastest(self, limit: float | None) -> Solution | None:
        start = time.monotonic()
        solution = self._solver.fastest(limit, max((self._time_limit - self._spent) / 3, _SHORTEST_SOLVE))
        self._spent += time.monotonic() - start
        if solution:
            covered = math.inf if limit is None else max(limit, solution.peak)
            self._bounds.append((covered, solution.seconds * (1 - solution.gap)))
        return solution

    def checked(self, solution: Solution, *, overlaps: bool = True) -> Proposal:
        """Without `overlaps`, a rank has no buffers for buckets and prefetching, and waits for more."""
        assignment = self._formulation.assignment(solution)
        overlaps = overlaps and self._problem.overlaps(assignment)
        if (key := (solution.options, overlaps)) not in self._proposals:
            start = time.monotonic()
            assignment = assignment if overlaps else dataclasses.replace(assignment, bucket_bytes=0)
            dry_run = dry_run_of(self._problem, assignment)
            self._spent += time.monotonic() - start
            self._proposals[key] = Proposal(self._problem, assignment, solution, dry_run)
        return self._proposals[key]

    def _both_ways(self, solution: Solution, budget: int) -> Iterator[Proposal]:
        yield (proposal := self.checked(solution))
        if not proposal.fits(budget) and solution.peak <= _DOUBT_OF_CORRECTED_MEMORY * budget:
            yield self.checked(solution, overlaps=False)

    def _within(self, budget: int) -> Iterator[Proposal]:
        if (free := self._fastest(None)) and free.peak <= _DOUBT_OF_MEMORY * budget:
            yield (proposal := self.checked(free))
            self.has_room = proposal.fits(budget)
            if not self.has_room:
                yield from self._corrected(budget, _limit_after(proposal, budget, 0))
        else:
            yield from self._corrected(budget, budget)

    def _corrected(self, budget: int, limit: float, *, overlaps: bool = True) -> Iterator[Proposal]:
        """Solve again with other memory limits, since a dry run may differ from the solver's model.

        Each limit lies between the highest that gave a fit and the lowest that did not.
        """
        low, high = 0.0, math.inf
        for attempt in range(_MOST_CORRECTIONS):
            if not (solution := self._fastest(limit)):
                return
            yield (proposal := self.checked(solution, overlaps=overlaps))
            low, high = (limit, high) if proposal.fits(budget) else (low, min(limit, solution.peak))
            limit = _limit_after(proposal, budget, attempt)
            limit = limit if limit < high else (low + high) / 2
            if low and (limit < low * (1 + _WORTH_USING) or self._spent > self._time_limit / 2):
                return

    def _smallest(self) -> Iterator[Proposal]:
        usual = [
            solution
            for styles in usual_styles(self._problem.mesh)
            if (solution := self._conventional(styles))
        ]
        if not usual:
            return
        like = min(usual, key=lambda solution: solution.peak)
        smallest = self._solver.smallest(like, max(self._time_limit, _LONGEST_FOR_MEMORY))
        solutions = [smallest, *usual] if smallest else usual
        most = _DOUBT_OF_MEMORY * min(solution.peak for solution in solutions)
        yield from (self.checked(solution, overlaps=False) for solution in solutions if solution.peak <= most)

    def _conventional_rivals(self, best: Proposal, budget: int) -> Iterator[Proposal]:
        """The ILP covers these, but a dry run has the last word on both time and memory."""
        most = _DOUBT_OF_CORRECTED_MEMORY * budget * best.solution.peak / best.dry_run.needed
        for styles in usual_styles(self._problem.mesh):
            solution = self._conventional(styles)
            if (
                solution
                and solution.seconds <= _DOUBT_OF_TIME * max(best.solution.seconds, best.dry_run.seconds)
                and solution.peak <= most
            ):
                yield from self._both_ways(solution, budget)


def _limit_after(proposal: Proposal, budget: int, attempt: int) -> float:
    """The limit that would have met the budget, were the ILP always off by as much."""
    limit = proposal.solution.peak * budget / proposal.dry_run.needed
    return limit if proposal.fits(budget) else limit * (1 - _CAUTION * 2**attempt)
