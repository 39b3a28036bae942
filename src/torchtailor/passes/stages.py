"""Cuts a step into a chain of stages, and reads each one's memory from a trace."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torchtailor.profiling.summary import Trace
from torchtailor.trace.attribution import Scope
from torchtailor.units import format_bytes

Place = TypeVar("Place")

_FAR_ABOVE = 1.25


@dataclass(frozen=True, slots=True)
class Option:
    """One way to run a stage, or several in a row. Peaks leave out what earlier stages keep."""

    seconds: float
    forward_kept: int
    """The bytes that it leaves for the rest of the forward pass."""
    backward_kept: int
    """The bytes that it leaves until its own turn in backward."""
    forward_peak: int
    backward_peak: int
    stages: int = 1
    action: Any = None


def peak_of(path: Sequence[Option]) -> int:
    peak = forward = backward = 0
    for option in path:
        peak = max(peak, forward + option.forward_peak, backward + option.backward_peak)
        forward, backward = forward + option.forward_kept, backward + option.backward_kept
    return peak


def stages_of(trace: Trace, blocks: Iterable[str]) -> list[tuple[str, ...]]:
    """Each stage's blocks: one, or several whose calls interleave. The first and last have none."""
    owner = functools.cache(functools.partial(_owner, {name: name for name in blocks}))
    spans: dict[str, tuple[int, int]] = {}
    forward = _last_micro_batch(trace)[0]
    for index in forward:
        if (name := owner(trace.ops[index].scope)) is not None:
            spans[name] = spans.get(name, (index,))[0], index
    if any(trace.ops[index].phase == "backward" and owner(trace.ops[index].scope) for index in forward):
        return [(), tuple(spans), ()]  # with several backward passes there is no one chain
    stages: list[tuple[str, ...]] = [()]
    end = -1
    for name, (first, last) in spans.items():
        if first < end:
            stages[-1] += (name,)
        else:
            stages.append((name,))
        end = max(end, last)
    return [*stages, ()]


def measure(trace: Trace, stages: Sequence[tuple[str, ...]]) -> list[Option]:
    """How each stage ran in this trace, apart from its time."""
    forward, backward = _windows(trace, stages)
    levels = trace.ledger.levels()
    in_stages = [index for index, stage in forward.items() if stage < len(stages) - 1]
    forward_kept = _kept(trace, forward, len(stages), max(in_stages, default=min(forward)))
    backward_kept = _kept(trace, forward, len(stages), min(backward, default=max(forward)))

    def peaks(window: dict[int, int], kept: list[int]) -> list[int]:
        below, found = [0, *itertools.accumulate(kept)], [0] * len(stages)
        for index, stage in window.items():
            found[stage] = max(found[stage], levels[trace.ops[index].events] - below[stage])
        return found

    forward_peaks, backward_peaks = peaks(forward, forward_kept), peaks(backward, backward_kept)
    backward_peaks[0] = max(backward_peaks[0], floor_of(trace))
    return [
        Option(0.0, *figures)
        for figures in zip(forward_kept, backward_kept, forward_peaks, backward_peaks, strict=True)
    ]


def one_block_too_many(
    trace: Trace, stages: Sequence[tuple[str, ...]], ran: Sequence[Option], limit: int
) -> int:
    """Return the peak of a stage that is far above the limit even if no other keeps anything, or else 0.

    Only looking inside its block can help then, so whole blocks need not be tried.
    """
    is_chain = all(
        len(names) < 2 and all(trace.calls[n] <= trace.calls[""] for n in names) for names in stages
    )
    peak = max(max(option.forward_peak, option.backward_peak) for option in ran)
    return peak if is_chain and not trace.differentiated_twice and peak > _FAR_ABOVE * limit else 0


def floor_of(trace: Trace) -> int:
    """What no plan lowers: the level once backward has ended, and through the optimizer's step."""
    levels = trace.ledger.levels()
    passes = (index for index, op in enumerate(trace.ops) if op.phase == "backward")
    last = max(passes, default=len(trace.ops) - 1)
    return max([levels[0], *(levels[op.events] for op in trace.ops[last + 1 :]), levels[-1]])


def floor_note(best: Trace, limit: int) -> list[str]:
    """Explain a limit below the floor. Recomputation stops there, so a plan's peak may hide that cause."""
    if not best.step.train or (floor := floor_of(best)) <= limit:
        return []
    what = "Weights, gradients and the optimizer's step" if best.step.optimizer else "Weights and gradients"
    return [f"{what} take {format_bytes(floor)} without any activations."]


def _owner(places: Mapping[str, Place], scope: Scope) -> Place | None:
    return next((places[name] for name in scope.owners if name in places), None)


def _last_micro_batch(trace: Trace) -> tuple[range, range]:
    """Its forward and its backward ops. A forward pass that takes gradients has some of those too."""
    ops = trace.micro_batch
    turn = next((index + 1 for index in reversed(ops) if trace.ops[index].phase == "forward"), ops.start)
    return range(ops.start, turn), range(turn, ops.stop)


def _windows(trace: Trace, stages: Sequence[tuple[str, ...]]) -> tuple[dict[int, int], dict[int, int]]:
    """The stage of each forward and each backward op. One between blocks goes with the earlier."""
    places = {name: number for number, names in enumerate(stages) for name in names}
    owner = functools.cache(functools.partial(_owner, places))
    forward_ops, backward_ops = _last_micro_batch(trace)
    owners = [owner(trace.ops[index].scope) or 0 for index in forward_ops]
    tail = max((position + 1 for position, stage in enumerate(owners) if stage), default=0)
    last = len(stages) - 1
    forward = [*itertools.accumulate(owners[:tail], max), *[last] * (len(owners) - tail)]
    backward = itertools.accumulate((owner(trace.ops[index].scope) or last for index in backward_ops), min)
    return dict(zip(forward_ops, forward, strict=True)), dict(zip(backward_ops, backward, strict=True))


def _kept(trace: Trace, forward: dict[int, int], count: int, op: int) -> list[int]:
    """For each stage, the bytes that its forward pass allocated and that are alive at this op."""
    kept = [0] * count
    for block in trace.ledger.blocks_after(trace.ops[op].events):
        if block.op in forward and block.kind != "temporary":
            kept[forward[block.op]] += block.nbytes
    return kept
