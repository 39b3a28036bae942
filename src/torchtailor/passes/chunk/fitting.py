"""From a budget to rewrites, each answer checked by an estimate of the rewritten model."""

from torchtailor.passes.budget import required_bytes, room_at
from torchtailor.passes.chunk.inference import InferencePlanner, Lowered
from torchtailor.passes.chunk.module_calls import trace_calls
from torchtailor.passes.chunk.owners import Owners
from torchtailor.passes.chunk.runtime import Chunking
from torchtailor.passes.progress import Progress
from torchtailor.passes.transform import Candidate, Stack
from torchtailor.profiling.step import Step
from torchtailor.records.checkpoint import TradeOff

_CORRECTIONS = 3
_REFUSALS_SHOWN = 2
_SLACK_AT_THE_MINIMUM = 0.02
# The last few percent of memory are not worth this many times the time.
_SLACK_FOR_SPEED, _MUCH_SLOWER = 0.06, 1.5


def remedies(owners: Owners) -> list[str]:
    refusals = list(owners.refusals.items())[:_REFUSALS_SHOWN]
    return [
        f"changing {repr(path) if path else 'the model'}, which has no graph ({why})"
        for path, why in refusals
    ]


class Inference:
    """The `Pass` that chunks an inference step. It asks no later one: nothing is kept to recompute."""

    def __init__(self, step: Step, progress: Progress, stack: Stack) -> None:
        self._step, self._progress = step, progress
        self._owners = Owners(trace_calls(step), progress)
        self._planner, self._root = InferencePlanner(self._owners), self._owners.tree.root
        trace = self._owners.tree.trace
        self.before = Candidate(stack, trace, required_bytes(trace))

    def search(self, limit: int | None) -> Candidate:
        if limit is not None and self.before.needed <= limit:
            return self.before
        return (None if limit is None else self._within(limit)) or self._lowest()

    def propose(self, limit: int) -> Candidate:
        return self.search(limit)

    def forecast(self, limit: int | None) -> TradeOff:
        found = self.search(limit)
        return TradeOff(found.needed, found.trace.seconds)

    def may_keep(self, limit: int) -> bool:
        return limit >= self._owners.tree.levels[0]

    def trade_offs(self, chosen: Candidate) -> list[TradeOff]:
        ends = () if chosen is self.before else (self.before.needed, self._owners.tree.levels[0])
        return [self.search((end + chosen.needed) // 2).point for end in ends]

    def obstacles(self) -> list[str]:
        return []

    def remedies(self) -> list[str]:
        return ["smaller inputs", "a smaller dtype", *remedies(self._owners)]

    def _within(self, limit: int) -> Candidate | None:
        target = limit - room_at(limit, self.before.trace)
        for attempt in range(_CORRECTIONS):
            outcome = self._planner.within(self._root, target)
            if outcome.level > target:
                break
            found = self._check(outcome)
            if found.needed <= limit:
                return found
            target = outcome.level - (found.needed - limit) * (1 + attempt)
        return None

    def _lowest(self) -> Candidate:
        """First how low it goes; then, since one place decides that, large pieces everywhere else."""
        floor = self._planner.lowest(self._root)
        if not floor.recipes:
            return self.before
        target = floor.level + int((floor.level - self._owners.tree.levels[0]) * _SLACK_AT_THE_MINIMUM)
        relaxed = self._planner.within(self._root, target)
        found = self._check(relaxed if relaxed.level <= target else floor)
        if found.trace.seconds > _MUCH_SLOWER * self.before.trace.seconds:
            target += int((target - self._owners.tree.levels[0]) * _SLACK_FOR_SPEED)
            relaxed = self._planner.within(self._root, target)
            roomier = self._check(relaxed) if relaxed.level <= target else None
            if roomier and found.trace.seconds > _MUCH_SLOWER * roomier.trace.seconds:
                found = roomier
        return found if found.needed < self.before.needed else self.before

    def _check(self, outcome: Lowered) -> Candidate:
        self._progress.tell("estimating the result")
        chunking = Chunking(self._owners.rewrites(outcome.recipes))
        return Candidate.under(self._step, self.before.stack.replacing(chunking))
