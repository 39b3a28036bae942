"""Which tensors are kept whole: a few plain choices, and a local search from them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchtailor.ops.dimensions.halo import Halo
from torchtailor.passes.chunk.tiles.forecast import Forecast, Forecaster
from torchtailor.passes.chunk.tiles.schedule import Sweep, depths, makes
from torchtailor.passes.chunk.tiles.steps import Step, Steps

_ROUNDS = 6
_EFFORT = 150_000
"""How many steps the forecasts of one local search may visit, in all."""


class Choice(NamedTuple):
    forecaster: Forecaster
    forecast: Forecast

    def rank(self, target: int) -> tuple[int, float]:
        return self.forecast.excess(target), self.forecast.seconds(target)


def _overlap(step: Step) -> float:
    return max((axis.halo.overlap for axis in step.axes if axis and isinstance(axis.halo, Halo)), default=0)


def kept_at_first(steps: Steps, most_rows: float) -> frozenset[Step]:
    """Keep so much that only cheap steps run twice, and that no sweep has much more than this halo."""
    kept = set(steps.forced)
    kept |= {each for step in steps.all if step.reduces for each in step.piped if len(steps.users[each]) > 1}
    _end_deep_sweeps(steps, kept, most_rows)
    depth = depths(steps, kept)
    latest: dict[Step, int] = {}
    earliest: dict[Step, int] = {}
    for step in reversed(steps.all):
        sweeps = [depth[step]] if step in kept or not step.merge else []
        sweeps = sweeps or [each[user] for user in steps.users[step] for each in (earliest, latest)] or [0]
        earliest[step], latest[step] = min(sweeps), max(sweeps)
    is_cheap: dict[Step, bool] = {}
    for step in (step for step in steps.all if step.merge):
        cut = [each for each, axis in zip(step.operands, step.axes, strict=True) if axis]
        is_cheap[step] = (
            len(cut) <= 1 and not _overlap(step) and all(e in kept or is_cheap.get(e, True) for e in cut)
        )
        forks = len({(earliest[user], latest[user]) for user in steps.users[step]}) > 1
        if forks and not is_cheap[step]:
            kept.add(step)
    return frozenset(kept)


def _end_deep_sweeps(steps: Steps, kept: set[Step], most_rows: float) -> None:
    """Before a halo grows beyond `most_rows`, keep a tensor where few bytes pass, as between two blocks."""
    tiled = [step for step in steps.all if step.merge and not step.reduces]
    last = {each: index for index, step in enumerate(tiled) for each in step.piped}
    change = [0] * (len(tiled) + 1)
    for index, step in enumerate(tiled):
        change[index] += step.nbytes
        change[last.get(step, index)] -= step.nbytes
    passing, rows = list(itertools.accumulate(change)), dict[Step, float]()
    first = index = 0
    while index < len(tiled):
        step = tiled[index]
        before = max((rows[each] for each in step.piped if each not in kept), default=0)
        rows[step] = before + _overlap(step)
        if before and _overlap(step) and rows[step] > most_rows:
            late = [
                at for at in range(first, index) if 2 * rows[tiled[at]] >= before and tiled[at] not in kept
            ]
            if late:
                first = index = min(reversed(late), key=passing.__getitem__)
                kept.add(tiled[index])
        index += 1


def improved(choice: Choice, target: int, *, is_hasty: bool = False) -> Choice:
    """Drop or keep one tensor at a time: until all fits, and then, unless `is_hasty`, to save time."""
    forecaster, best = choice
    tries = max(_EFFORT // len(forecaster.steps.all), 4 * _ROUNDS) // _ROUNDS
    for _ in range(_ROUNDS):
        excess, seconds = start = Choice(forecaster, best).rank(target)
        if is_hasty and not excess:
            break
        gains = {}
        for step in list(_moves(forecaster.steps, best, target))[:tries]:
            less, later = Choice(forecaster, forecaster(best.kept ^ {step})).rank(target)
            if (less, later) < start:
                gains[step] = (later - seconds) / (excess - less or 1)
        for step in sorted(gains, key=gains.__getitem__):
            trial = forecaster(best.kept ^ {step})
            if Choice(forecaster, trial).rank(target) < Choice(forecaster, best).rank(target):
                best = trial
        if not gains:
            break
    return Choice(forecaster, best)


def _moves(steps: Steps, forecast: Forecast, target: int) -> Iterator[Step]:
    """List the tensors that may be worth dropping or keeping, the likeliest first."""
    over = [index for index, floor in enumerate(forecast.floors) if floor > target]
    items, kept = forecast.items, forecast.kept
    born = {step: index for index, item in enumerate(items) for step in makes(item)}
    counts: dict[Step, int] = defaultdict(int)
    for item in items:
        for step in item.members if isinstance(item, Sweep) else ():
            counts[step] += 1
    optional = [step for step in born if step in kept and step not in steps.forced]
    ends = [step for step in counts if step not in kept and _is_good_end(step, steps.users[step])]
    if over:
        yield from sorted((s for s in optional if born[s] <= over[-1]), key=lambda step: -step.nbytes)
        crowded = {s for index in over if isinstance(item := items[index], Sweep) for s in item.members}
        yield from sorted((step for step in ends if step in crowded), key=lambda step: step.nbytes)
    else:
        yield from sorted((step for step in ends if counts[step] > 1), key=lambda step: -counts[step])
        yield from (step for step in optional if step.needs_grad)
        yield from (step for step in ends if counts[step] == 1)


def _is_good_end(step: Step, users: Sequence[Step]) -> bool:
    """A sweep ends best at a fork, after an op with a halo, or at a tensor smaller than a neighbour."""
    return (
        len(users) > 1
        or _overlap(step) > 0
        or any(each.nbytes > step.nbytes for each in (*step.piped, *users))
    )
