"""`fit(mesh=)`: the levers of one device, on the program that a rank runs."""

import dataclasses
from collections.abc import Hashable, Iterator

from torchtailor.graph.blocks import Block
from torchtailor.graph.origin import origin
from torchtailor.passes.checkpoint.transform import Checkpointing
from torchtailor.passes.chunk.runtime import Chunking
from torchtailor.passes.levers import planner_for
from torchtailor.passes.progress import Progress
from torchtailor.passes.shard.conventional import Styles
from torchtailor.passes.shard.dry_run import RankStep, dry_run_of
from torchtailor.passes.shard.formulation import Formulation, Space
from torchtailor.passes.shard.problem import Problem
from torchtailor.passes.shard.search import Proposal, Search, best_of

_MOST_ATTEMPTS = 3
_DOUBT = 0.9  # forecasts leave out nested checkpoints


def with_levers(space: Space, budget: int | None, time_limit: float, progress: Progress) -> list[Proposal]:
    """Shard as if every block were recomputed, and then chunk and recompute only what the budget needs.

    The solver knows nothing of loops, and may go far to shrink the logits. So FSDP's layout gets a try too.
    """
    problem = space.problem
    search = Search(Formulation(space, _recomputable(problem)), time_limit)
    found = [search.best(budget)]
    styles: Styles = tuple("fsdp" for _ in problem.mesh)
    tried: set[Hashable] = set()
    for overlaps in (False,) if budget is None else (True, False):  # buckets are the last thing to give up
        starts = (
            search.conventional(styles, overlaps=overlaps),
            search.checked(found[0].solution, overlaps=overlaps),
        )
        ranks = {(each.solution.options, each.assignment.bucket_bytes): each for each in starts if each}
        fresh = (_Rank(start, progress) for key, start in ranks.items() if key not in tried)
        forecasts = {rank: rank.forecast(budget) for rank in fresh}
        tried |= ranks.keys()
        for rank in sorted(forecasts, key=forecasts.__getitem__):
            best = best_of(found, budget)
            if forecasts[rank] < (max(best.dry_run.needed, budget or 0), best.dry_run.seconds):
                found += rank.proposals(budget)
        if best_of(found, budget).fits(budget):
            break
    return found


class _Rank:
    """The search for levers on the fullest rank of one sharding."""

    def __init__(self, start: Proposal, progress: Progress) -> None:
        self._start = start
        self._rank = rank = RankStep(start.problem, start.assignment, start.dry_run.rank)
        with rank.among_ranks():
            self._planner = planner_for(rank.step, progress, loss_only=False, chunkable=rank.regions)

    def forecast(self, budget: int | None) -> tuple[int, float]:
        """Return the least budget from this one on that it should keep, and in how many seconds."""
        with self._rank.among_ranks():
            point = self._planner.forecast(budget)
            if budget is not None and point.peak > budget:
                point = self._planner.forecast(None)
        return max(int(_DOUBT * point.peak), budget or 0), point.seconds

    def proposals(self, budget: int | None) -> Iterator[Proposal]:
        """Lower the limit while another rank needs more than the budget. The last resort is the minimum."""
        start, limit = self._start, budget
        for attempts_left in reversed(range(_MOST_ATTEMPTS)):
            with self._rank.among_ranks():
                found = self._planner.search(limit if attempts_left else None)
            assignment = dataclasses.replace(
                start.assignment,
                recomputation=found.stack[Checkpointing].recomputation,
                rewrites=found.stack[Chunking].rewrites,
            )
            dry_run = dry_run_of(start.problem, assignment)
            yield start._replace(assignment=assignment, dry_run=dry_run)
            if limit is None or budget is None or found.needed > limit or dry_run.needed <= budget:
                return
            limit = found.needed - (dry_run.needed - budget)


def _recomputable(problem: Problem) -> frozenset[str]:
    """Return the repeated blocks that can run twice."""
    blocks = [block for kind in problem.source.blocks for block in kind]
    unsafe = {
        block.call.path for block in blocks if len(block.nodes) < 2 or not _can_run_twice(problem, block)
    }
    calls = {block.call for block in blocks}
    # A module is named as a whole, so each of its calls must have been looked at.
    unsafe |= {call.path for node in problem.source.ops for call in origin(node).calls if call not in calls}
    return frozenset(call.path for call in calls) - unsafe


def _can_run_twice(problem: Problem, block: Block) -> bool:
    """Whether what it reads stays as it was, and it does nothing but compute and advance buffers."""
    effects, position = problem.source.effects, problem.source.position
    start = position[block.nodes[0]]
    writers = (
        writer for value in block.inputs for writer in effects.writers(value) if position[writer] >= start
    )
    is_plain = all(effects.is_pure(n) or effects.is_random(n) or effects.writes(n) for n in block.nodes)
    return is_plain and all(map(problem.updates_buffer, writers))
