"""The search for a stack of transforms: each pass chooses its own, and asks the next what would follow."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from torchtailor.passes.progress import Progress
from torchtailor.passes.sample import Sample, Unrepresentative
from torchtailor.passes.transform import Candidate, Stack, Transform
from torchtailor.profiling.step import Step
from torchtailor.records.checkpoint import TradeOff

Answer = TypeVar("Answer")


class Pass(Protocol):
    """The search for one lever, on top of a `Base`. Limits are bytes, and `None` asks for the fewest."""

    def search(self, limit: int | None) -> Candidate:
        """Return the fastest plan within `limit`, or else the smallest, as traced on the whole model."""

    def propose(self, limit: int) -> Candidate:
        """Return the first plan that `search` would trace, which may be a little above the limit or below."""

    def forecast(self, limit: int | None) -> TradeOff:
        """Return about what `search` would need and take, for less work."""

    def may_keep(self, limit: int) -> bool:
        """Return whether a search for `limit` is worth its traces."""

    def trade_offs(self, chosen: Candidate) -> list[TradeOff]:
        """Return some plans for other budgets, or nothing if there was nothing to choose."""

    def obstacles(self) -> list[str]:
        """Return why the lever could not be used on some modules."""


@dataclass(frozen=True)
class Base:
    """What the earlier passes have chosen, and the passes that are still to choose."""

    sample: Sample
    progress: Progress
    passes: Sequence[Callable[["Base"], Pass]]
    stack: Stack
    """For the whole model."""
    sampled: Candidate
    _replaced: dict[Transform, "Base"] = field(default_factory=dict, init=False, compare=False)

    def next_pass(self) -> Pass:
        return self.passes[0](Base(self.sample, self.progress, self.passes[1:], self.stack, self.sampled))

    def replacing(self, sampled: Transform, whole: Transform) -> "Base":
        """Trace the sample under one more choice. `whole` is the same choice for the whole model."""
        if sampled not in self._replaced:
            traced = Candidate.under(self.sample.step, self.sampled.stack.replacing(sampled))
            stack = self.stack.replacing(whole) if self.sample.stand_ins else traced.stack
            self._replaced[sampled] = Base(self.sample, self.progress, self.passes, stack, traced)
        return self._replaced[sampled]

    @property
    def whole(self) -> Candidate | None:
        """The whole model's step under the stack, if that has been traced."""
        return next((each for each in (self.sample.whole, self.sampled) if each.stack is self.stack), None)

    @functools.cached_property
    def seconds(self) -> float:
        return self.whole.trace.seconds if self.whole else self.sample.seconds(self.sampled.trace)


class PlanSearch(Protocol):
    """The search for a whole plan. See `Pass` for its methods."""

    before: Candidate
    """The step as it is."""

    def search(self, limit: int | None) -> Candidate: ...

    def forecast(self, limit: int | None) -> TradeOff: ...

    def trade_offs(self, chosen: Candidate) -> list[TradeOff]: ...

    def obstacles(self) -> list[str]: ...


class Planner:
    """Runs some passes on a padded step: on a sample of its layers, if what they find there carries over."""

    def __init__(
        self,
        step: Step,
        idle: Iterable[Transform],
        passes: Sequence[Callable[[Base], Pass]],
        progress: Progress,
    ) -> None:
        """`idle` are transforms that save nothing, in the order in which the passes' choices will stack."""
        self._step, self._passes, self._progress = step, passes, progress
        self.before = Candidate.estimate(step, *idle)
        self._first: Pass | None = None

    def search(self, limit: int | None) -> Candidate:
        return self._ask(limit, lambda first: first.search(limit))

    def propose(self, limit: int) -> Candidate:
        return self._ask(limit, lambda first: first.propose(limit))

    def forecast(self, limit: int | None) -> TradeOff:
        return self._ask(limit, lambda first: first.forecast(limit))

    def trade_offs(self, chosen: Candidate) -> list[TradeOff]:
        """Return the step as it is, and then other plans that the search came across."""
        others = self._ask(chosen.needed, lambda first: first.trade_offs(chosen))
        return [self.before.point, *sorted(others, key=lambda point: -point.peak)]

    def obstacles(self) -> list[str]:
        return list(dict.fromkeys(self._first.obstacles() if self._first else ()))

    def _ask(self, limit: int | None, question: Callable[[Pass], Answer]) -> Answer:
        with contextlib.suppress(Unrepresentative):
            return question(self._first or self._start(Sample.of(self._step, self.before, limit)))
        return question(self._start(Sample(self._step, self.before)))

    def _start(self, sample: Sample) -> Pass:
        first = Base(sample, self._progress, self._passes, self.before.stack, sample.plain).next_pass()
        self._first = first
        return first
