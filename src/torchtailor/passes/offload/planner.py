"""Weighs offloading weights and optimizer state against the other levers.

Both are on the device throughout a step, so to the other levers each byte that leaves is a byte more of
budget. Their planners are asked what that would gain, and against it count the copies that no work hides.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchtailor.errors import TraceError
from torchtailor.passes.budget import room_at
from torchtailor.passes.offload.candidates import (
    WeightGroup,
    ahead_for,
    fetches_for,
    in_order_of_leaving,
    missed_owners,
    movable_weights,
    window_of,
)
from torchtailor.passes.offload.places import FEWEST_BYTES, bandwidth, footprint
from torchtailor.passes.offload.state import StateOffloading
from torchtailor.passes.progress import Progress
from torchtailor.passes.search import Planner
from torchtailor.passes.stages import floor_of
from torchtailor.passes.transform import Candidate
from torchtailor.profiling.step import Step
from torchtailor.records.checkpoint import TradeOff
from torchtailor.records.offload import OffloadedState

_MOST_OPTIONS, _MOST_CORRECTIONS = 3, 4
_HIDDEN = 0.8  # of the computation's time, how much can hide copies
# Shares of the step's time. Offloading takes room elsewhere, so it must gain the first to be chosen.
_WORTH_OFFLOADING, _WORTH_A_SECOND_SEARCH = 0.05, 0.15
_NEGLIGIBLE = 0.02


class _Level(NamedTuple):
    """The other levers' search, with optimizer state on the device or off it."""

    planner: Planner
    record: OffloadedState


class _Split(NamedTuple):
    seconds: float
    limit: int
    """For the other levers. Weights make up for any excess over the real one, and state fills any room."""
    level: _Level


class StatePlanner:
    """A `Planner` that may also offload weights, gradients and optimizer state."""

    def __init__(
        self,
        step: Step,
        allowed: OffloadedState,
        planner_for: Callable[[StateOffloading, int | None], Planner],
        progress: Progress,
    ) -> None:
        """`planner_for(transform, the most bytes of activations to offload)` searches the other levers."""
        self._step, self._allowed, self._planner_for, self._progress = step, allowed, planner_for, progress
        first = self._transform(allowed) if allowed.optimizer else StateOffloading()
        self._plain = _Level(planner_for(first, allowed.budget), allowed)
        self.before = self._plain.planner.before
        self._levels = {allowed: self._plain}
        self._staying: set[str] = set()
        """The modules whose weights are used where no schedule reaches, as in a hook."""
        self._bandwidth = bandwidth(allowed.place, step.device)

    def attempt(self, limit: int) -> Candidate | None:
        if self.before.needed <= limit:
            return self._under(self._plain.planner.search(limit), self._allowed)
        options = sorted(self._options(limit), key=lambda option: option[:2])[:_MOST_OPTIONS]
        return next(filter(None, (self._realised(option, limit) for option in options)), None)

    def search(self, limit: int | None) -> Candidate:
        if limit is not None and (found := self.attempt(limit)):
            return found
        lowest = self._lowest
        if limit is not None and lowest.needed < limit:  # the forecasts were too gloomy
            return self._relaxed(lowest, limit)
        return lowest

    def forecast(self, limit: int | None) -> TradeOff:
        if limit is not None:
            first = next(self._options(limit), None)
            return (
                TradeOff(limit, first.seconds)
                if first
                else TradeOff(self.before.needed, self.before.trace.seconds)
            )
        level = self._with_optimizer(overlaps=False) or self._plain
        least = level.planner.forecast(None)
        return TradeOff(least.peak - self._most_freed(level), least.seconds)

    def trade_offs(self, chosen: Candidate) -> list[TradeOff]:
        record = chosen.stack[StateOffloading].record
        return self._plain.planner.trade_offs(chosen) if record == self._allowed else [self.before.point]

    def obstacles(self) -> list[str]:
        found = [obstacle for level in self._levels.values() for obstacle in level.planner.obstacles()]
        return list(dict.fromkeys(found))

    # What to try

    def _options(self, limit: int) -> Iterator[_Split]:
        found = list(self._options_at(self._plain, limit))
        yield from found
        slowest_worth_it = (1 + _WORTH_A_SECOND_SEARCH) * self.before.trace.seconds
        is_small = self._state_bytes < _WORTH_A_SECOND_SEARCH * limit
        if found and (is_small or min(option.seconds for option in found) < slowest_worth_it):
            return
        for overlaps in (True, False):
            level = self._with_optimizer(overlaps=overlaps)
            if level and (options := list(self._options_at(level, limit))):
                yield from options
                return

    def _options_at(self, level: _Level, limit: int) -> Iterator[_Split]:
        planner, most, plain = level.planner, limit + self._most_freed(level), level.planner.before
        floor = floor_of(plain.trace) if self._step.train else plain.trace.ledger.levels()[0]
        floor += room_at(floor, plain.trace)
        points = {plain.needed: plain.trace.seconds}
        at_worst, at_best = (
            self._priced(level, plain.trace.seconds, n - limit) for n in (plain.needed, floor)
        )
        # Weights must leave anyway, and the activations are too few for other levers to gain much.
        is_settled = limit < floor < plain.needed <= most and at_worst < (1 + _WORTH_OFFLOADING) * at_best
        for bound in () if is_settled else (max(limit, floor + int(_NEGLIGIBLE * limit)), most):
            if (
                floor < bound < plain.needed
                and bound <= most
                and (point := planner.forecast(bound)).peak <= bound
            ):
                others = planner.trade_offs(plain._replace(needed=bound))[1:] if self._step.train else []
                points |= {each.peak + room_at(each.peak, plain.trace): each.seconds for each in others}
                points[bound] = point.seconds
                break
        for needed, seconds in points.items():
            # Room to spare is of use only to optimizer state.
            if floor <= needed <= most and (needed >= limit or level.record.optimizer):
                yield _Split(self._priced(level, seconds, needed - limit), needed, level)

    def _priced(self, level: _Level, seconds: float, excess: int) -> float:
        """Return a step's time once weights make up for its excess, or state has filled its room."""
        step = self._step
        if excess > 0:
            passes = (2 if step.train else 1) * step.accumulate
            copying = passes * (excess + ahead_for(self._sizes)) / self._bandwidth
            seconds += max(copying - _HIDDEN * self.before.trace.seconds, 0)
            seconds += 2 * excess / self._bandwidth * self._trained_share
        elif level.record.optimizer and self._state_bytes:
            waits = (op for op in level.planner.before.trace.ops if op.facts.name.startswith("offload."))
            seconds -= sum(op.facts.time.seconds for op in waits) * min(-excess / self._state_bytes, 1)
        is_offloading = excess > 0 or level.record.optimizer
        return seconds + _WORTH_OFFLOADING * self.before.trace.seconds * is_offloading

    @functools.cached_property
    def _trained(self) -> dict[str, int]:
        """The bytes of each trained parameter whose state is worth offloading."""
        weights = self._step.model.named_parameters() if self.before.trace.step.optimizer else ()
        return {name: w.nbytes for name, w in weights if w.requires_grad and w.nbytes >= FEWEST_BYTES}

    @functools.cached_property
    def _state_bytes(self) -> int:
        """Of gradients and optimizer state."""
        residents = self.before.trace.ledger.residents
        return sum(self._trained.values()) + sum(
            each.nbytes for each in residents if each.kind == "optimizer"
        )

    def _state_of(self, name: str) -> int:
        return self._trained[name] * self._state_bytes // sum(self._trained.values())

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [group.nbytes for group in movable_weights(self._step, self.before.trace)]

    @property
    def _trained_share(self) -> float:
        return min(sum(self._trained.values()) / max(sum(self._sizes), 1), 1)

    def _with_optimizer(self, *, overlaps: bool) -> _Level | None:
        """Return the level at which as much state leaves as the place has room for."""
        room, kept = self._allowed.budget, []
        if room is not None:
            for name, nbytes in sorted(self._trained.items(), key=lambda pair: pair[1]):
                size = self._state_of(name) * footprint(self._allowed.place, nbytes) // nbytes
                if size > room:
                    kept.append(name)
                else:
                    room -= size
        if len(kept) == len(self._trained):
            return None
        ahead = ahead_for(self._trained.values()) * overlaps
        record = dataclasses.replace(self._allowed, optimizer=True, ahead=ahead, kept=tuple(kept))
        if record not in self._levels:
            self._progress.tell("trying to offload optimizer state")
            self._levels[record] = _Level(self._planner_for(self._transform(record), room), record)
        return self._levels[record]

    def _most_freed(self, level: _Level) -> int:
        groups = self._groups(level.planner.before, 0)
        return sum(group.nbytes for group in groups) - window_of(groups, 0)

    # Trying it

    def _realised(self, option: _Split, limit: int) -> Candidate | None:
        planner, record = option.level
        if option.limit == limit and not record.optimizer:
            found = planner.search(limit)
        else:  # weights or state will make up for the difference
            found = planner.propose(option.limit)
            if found.needed > limit + self._most_freed(option.level):
                found = planner.search(option.limit)
        if found.needed > limit:
            return self._with_weights(found, record, limit)
        return self._with_state_kept(found, record, limit) if record.optimizer else self._under(found, record)

    def _groups(self, found: Candidate, ahead: int) -> list[WeightGroup]:
        """Return the weights that may leave beside all that has, in the order in which they should."""
        groups = [g for g in movable_weights(self._step, found.trace) if self._staying.isdisjoint(g.owners)]
        groups, budget = in_order_of_leaving(groups, ahead), self._allowed.budget
        if budget is None:
            return groups
        room, fitting = budget - found.trace.ledger.most_off_device, []
        for group in groups:
            size = sum(footprint(self._allowed.place, use.nbytes) for use in group.uses)
            if size <= room:
                room -= size
                fitting.append(group)
        return fitting

    def _with_weights(self, found: Candidate, record: OffloadedState, limit: int) -> Candidate | None:
        """Offload the fewest weights that bring a plan within the limit. Only then look less far ahead."""
        best, tried, excess = None, set(), found.needed - limit
        usual = record.ahead if record.optimizer else ahead_for(self._sizes)
        for _ in range(_MOST_CORRECTIONS):
            groups, freed = self._groups(found, usual), 0
            chosen, ahead = groups, usual
            for count, group in enumerate(groups, 1):
                if (freed := freed + group.nbytes) - window_of(groups[:count], usual) >= excess:
                    chosen = groups[:count]
                    break
            else:
                ahead = min(max(freed - window_of(groups, 0) - excess, 0), usual)
            if not chosen or (key := (len(chosen), ahead, len(self._staying))) in tried:
                break
            tried.add(key)
            if (result := self._with_groups(found, record, chosen, ahead)) is None:
                continue
            excess = sum(g.nbytes for g in chosen) - window_of(chosen, ahead) + result.needed - limit
            if result.needed <= limit:
                best = result
                if limit - result.needed < _NEGLIGIBLE * limit + usual * self._step.train:
                    break
            elif best:
                break
        return best

    def _with_groups(
        self, found: Candidate, record: OffloadedState, groups: list[WeightGroup], ahead: int
    ) -> Candidate | None:
        """Trace a plan without these weights. Return `None` if it turns out that some must stay."""
        record = dataclasses.replace(
            record,
            weights=fetches_for(groups, found.trace),
            weight_bytes=sum(group.nbytes for group in groups),
            ahead=ahead,
        )
        result = self._traced(found, record)
        if result and (missed := missed_owners(result.trace)):
            self._staying |= missed
            return None
        return result

    def _with_state_kept(self, found: Candidate, record: OffloadedState, limit: int) -> Candidate:
        """Keep on the device the state that there is room for: that of the last gradients to be made."""
        room = limit - found.needed
        for _ in range(2):
            kept, left = list(record.kept), int(room * (1 - 2 * _NEGLIGIBLE))
            for name in self._trained:
                if name not in record.kept and self._state_of(name) <= left:
                    kept, left = [*kept, name], left - self._state_of(name)
            if room - left < _NEGLIGIBLE * self._state_bytes or len(kept) == len(record.kept):
                break
            result = self._traced(found, dataclasses.replace(record, kept=tuple(kept)))
            if result is None or result.needed <= limit:
                return result or found
            room -= left + result.needed - limit
        return found

    @functools.cached_property
    def _lowest(self) -> Candidate:
        """The smallest plan. It is the same after any search, so a `BudgetError`'s minimum succeeds."""
        self._staying.clear()
        level = self._with_optimizer(overlaps=False) or self._plain
        least = level.planner.search(None)
        if level.record.optimizer and self._state_bytes < _NEGLIGIBLE * least.needed:
            level = self._plain
            least = level.planner.search(None)
        best = self._under(least, level.record)
        best, half = self._without_weights(least, level.record, best), self._most_freed(level) // 2
        # A chunked module needs all its weights at once, so a plan that chunks less may come out lower.
        if half and best.needed > least.needed - half:
            best = self._without_weights(level.planner.propose(least.needed + half), level.record, best)
        return self._without_weights(level.planner.before, level.record, best)

    def _without_weights(self, found: Candidate, record: OffloadedState, best: Candidate) -> Candidate:
        """Return a plan with all its weights offloaded, unless that is hardly lower than the best so far."""
        worthwhile = (1 - _NEGLIGIBLE) * best.needed
        for _ in range(_MOST_CORRECTIONS):
            groups = self._groups(found, 0)
            if not groups or found.needed - sum(group.nbytes for group in groups) >= worthwhile:
                break
            if result := self._with_groups(found, record, groups, 0):
                return result if result.needed < worthwhile else best
        return best

    def _relaxed(self, lowest: Candidate, limit: int) -> Candidate:
        """Return the smallest plan with as many weights on the device as the limit has room for."""
        record = lowest.stack[StateOffloading].record
        if not (record and record.weights):
            return lowest
        record = dataclasses.replace(record, weights=(), weight_bytes=0)
        found = self._traced(lowest, record)
        return (
            found and (found if found.needed <= limit else self._with_weights(found, record, limit))
        ) or lowest

    def _transform(self, record: OffloadedState) -> StateOffloading:
        return StateOffloading(record, self._step.entry_names)

    def _under(self, found: Candidate, record: OffloadedState) -> Candidate:
        """Return a plan under a record that offloads no more than it did, and so needs no trace."""
        return found._replace(stack=found.stack.replacing(self._transform(record)))

    def _traced(self, found: Candidate, record: OffloadedState) -> Candidate | None:
        self._progress.tell("estimating a plan")
        try:
            result = Candidate.under(self._step, self._under(found, record).stack)
        except TraceError:
            return None
        return result._replace(overhead=found.overhead)
