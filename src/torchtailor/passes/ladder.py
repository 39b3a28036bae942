"""The `Pass` for a lever that has a few levels: each is tried under the later passes, and the best wins."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torchtailor.errors import TraceError
from torchtailor.passes.budget import room_at
from torchtailor.passes.search import Base, Pass
from torchtailor.passes.transform import Candidate, Transform
from torchtailor.records.checkpoint import TradeOff

# A level costs traces, and cannot gain much on a plan that is this quick.
_QUICK_ENOUGH = 1.03
_MOST_IDLE_LEVELS = 2
_FORECAST_LEVELS = 1
_WORTH_A_LEVEL = 0.01  # of the time, or of the memory beside the weights


class Level(NamedTuple):
    """One choice of a lever, as a transform for the sample and one for the whole model."""

    sampled: Transform
    whole: Transform
    faster: Callable[[], Iterable[Transform]] = tuple
    """Gives variants of `whole` that are ever faster and need ever more memory."""


class _Tried(NamedTuple):
    level: Level | None
    base: Base
    later: Pass

    def merit(self, limit: int, levels: int) -> tuple[int, float]:
        """Rank this level for a limit; lower is better. Each level must gain some time."""
        forecast = self.later.forecast(limit)
        return max(forecast.peak, limit), forecast.seconds * (1 + _WORTH_A_LEVEL * levels)


class Ladder:
    def __init__(self, base: Base, levels: Callable[[int | None], Iterable[Level]]) -> None:
        """`levels(limit)` gives ever stronger choices, each of which costs more time than the last."""
        self._base, self._levels, self._sample = base, levels, base.sample
        self._unused = _Tried(None, base, base.next_pass())
        self._tried: dict[Transform | None, _Tried] = {None: self._unused}

    def search(self, limit: int | None) -> Candidate:
        if limit is not None:
            for tried in (each for each in self._promising(limit) if each.later.may_keep(limit)):
                if (found := tried.later.search(limit)).needed <= limit:
                    return self._hastened(tried, found, limit)
        tried, found = self._lowest()
        if limit is None:  # at the budget that a `BudgetError` names
            return self._hastened(tried, found, found.needed)._replace(needed=found.needed)
        return self._hastened(tried, tried.later.search(limit), limit) if found.needed <= limit else found

    def propose(self, limit: int) -> Candidate:
        return next(iter(self._promising(limit)), self._unused).later.propose(limit)

    def forecast(self, limit: int | None) -> TradeOff:
        if limit is not None and (promising := self._promising(limit)):
            return promising[0].later.forecast(limit)
        return self._ever_lower(_FORECAST_LEVELS)[-1].later.forecast(None)

    def may_keep(self, limit: int) -> bool:
        return any(each.later.may_keep(limit) for each in self._promising(limit))

    def is_needed(self, limit: int | None) -> bool:
        """Return whether the later passes are not forecast to keep the limit by themselves."""
        return limit is None or self._unused.later.forecast(limit).peak > limit

    def trade_offs(self, chosen: Candidate) -> list[TradeOff]:
        return [point for each in self._tried.values() for point in each.later.trade_offs(chosen)]

    def obstacles(self) -> list[str]:
        return [obstacle for each in self._tried.values() for obstacle in each.later.obstacles()]

    def _promising(self, limit: int) -> list[_Tried]:
        """Return the two best levels. A higher one is tried only while the lower ones do not fit."""
        if limit < self._sample.floor:
            return []
        found, merits = [self._unused], [self._unused.merit(limit, 0)]
        if merits[0] > (limit, _QUICK_ENOUGH * self._base.seconds):
            for tried in self._climb(limit):
                if (limit, tried.base.seconds) >= min(merits):
                    break
                merits.append(tried.merit(limit, len(found)))
                found.append(tried)
                if min(merits)[0] <= limit or merits.index(min(merits)) < len(merits) - _MOST_IDLE_LEVELS:
                    break
        return [found[index] for index in sorted(range(len(found)), key=merits.__getitem__)[:2]]

    def _ever_lower(self, most_levels: int | None = None) -> list[_Tried]:
        """Return the levels that each lower the forecast minimum."""
        found, idle, before = [self._unused], 0, self._sample.whole.trace
        lowest, floor = self._unused.later.forecast(None).peak, self._sample.floor
        higher, resident = itertools.islice(self._climb(None), most_levels), before.ledger.levels()[0]
        while idle < _MOST_IDLE_LEVELS:
            worthwhile = lowest - _WORTH_A_LEVEL * (lowest - resident)
            if floor + room_at(floor, before) >= worthwhile or (tried := next(higher, None)) is None:
                break
            peak = tried.later.forecast(None).peak
            found, lowest, idle = (
                ([*found, tried], peak, 0) if peak < worthwhile else (found, lowest, idle + 1)
            )
        return found

    def _lowest(self) -> tuple[_Tried, Candidate]:
        """Return the smallest plan. Forecasts are rough, so the runner-up gets a try too."""
        *others, best = self._ever_lower()
        found = [(best, best.later.search(None))]
        least = found[0][1].needed
        if self._sample.stand_ins:  # a trace of all the layers is slow, so it must promise a gain
            least -= int(_WORTH_A_LEVEL * (self._sample.whole.needed - least))
        rivals = (each for each in others[-1:] if each.later.may_keep(least))
        found += [(each, each.later.search(None)) for each in rivals]
        return min(found, key=lambda pair: pair[1].needed)

    def _hastened(self, tried: _Tried, best: Candidate, limit: int) -> Candidate:
        """Spend what the limit leaves over on faster variants of the level."""
        ideal = best.point.seconds - tried.base.seconds + self._base.seconds
        is_quick = not self._sample.is_slow_to_trace(tried.base.sampled.trace)
        variants = iter(tried.level.faster() if tried.level and is_quick else ())
        while best.point.seconds > _QUICK_ENOUGH * ideal and (variant := next(variants, None)):
            try:
                found = Candidate.under(self._sample.whole_step, best.stack.replacing(variant))
            except TraceError:
                break
            if found.needed > limit or found.trace.seconds > best.trace.seconds:
                break
            best = found._replace(overhead=best.overhead)
        return best

    def _climb(self, limit: int | None) -> Iterator[_Tried]:
        for level in self._levels(limit):
            if level.sampled not in self._tried:
                try:
                    base = self._base.replacing(level.sampled, level.whole)
                except TraceError:  # the model cannot run so: it writes to a tensor that a loop keeps, say
                    continue
                self._tried[level.sampled] = _Tried(level, base, base.next_pass())
            yield self._tried[level.sampled]
