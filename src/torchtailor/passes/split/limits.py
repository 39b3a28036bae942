"""Cutting accelerator parts to fit, and giving those that are not worth having back to the CPU."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchtailor.passes.split.partition import Units
from torchtailor.passes.split.parts import Occupancy, PartReporter, Stage
from torchtailor.records.split import Part
from torchtailor.units import format_bytes, format_seconds

Run = tuple[bool, list[int]]
"""Whether it is on the accelerator, and its units in order."""


@dataclass(frozen=True)
class Limits:
    min_size: int = 1
    max_parts: int | None = None
    memory: int | None = None
    weights_stay: bool = False
    """Whether all parts' weights are on the accelerator at once."""
    must_pay: bool = False


def limited_parts(
    levels: Sequence[int], units: Units, reporter: PartReporter, limits: Limits
) -> tuple[Part, ...]:
    """Notes a reason for each node that it moves to the CPU."""
    placement = reporter.placement

    def parts_of(runs: list[Run]) -> tuple[Part, ...]:
        nodes = ([placement.nodes[m] for unit in run for m in units.members[unit]] for _, run in runs)
        return reporter.parts([Stage(side, found) for (side, _), found in zip(runs, nodes, strict=True)])

    ordered = sorted(range(len(levels)), key=levels.__getitem__)
    runs = [(bool(level % 2), list(run)) for level, run in itertools.groupby(ordered, levels.__getitem__)]
    if limits.memory is not None:
        runs = [piece for run in runs for piece in _cut_to_fit(run, units, reporter, limits.memory)]
    parts = parts_of(runs := _joined(runs))
    cpu_seconds = [
        sum(placement.facts[placement.nodes[m]].cost.seconds for unit in run for m in units.members[unit])
        for _, run in runs
    ]
    if not (dropped := _dropped(parts, cpu_seconds, limits)):
        return parts
    if limits.memory is None:
        runs = _rescued(runs, units, set(dropped))
    for number, reason in dropped.items():
        placement.refuse(
            (placement.nodes[m] for unit in runs[number][1] for m in units.members[unit]), reason
        )
    return parts_of(
        _joined([(side and number not in dropped, run) for number, (side, run) in enumerate(runs)])
    )


def _joined(runs: list[Run]) -> list[Run]:
    """Drop empty runs, and merge neighbours that are both on the CPU."""
    joined: list[Run] = []
    for accelerated, run in runs:
        if joined and not (accelerated or joined[-1][0]):
            joined[-1][1].extend(run)
        elif run:
            joined.append((accelerated, list(run)))
    return [(accelerated, sorted(run)) for accelerated, run in joined]


def _cut_to_fit(run: Run, units: Units, reporter: PartReporter, memory: int) -> Iterator[Run]:
    if not run[0]:
        yield run
        return
    piece: list[int] = []
    placement, occupancy = reporter.placement, Occupancy(reporter, True)
    for unit in run[1]:
        nodes = [placement.nodes[member] for member in units.members[unit]]
        for node in nodes:
            occupancy.add(node)
        if occupancy.total > memory and piece:
            yield True, piece
            piece, occupancy = [], Occupancy(reporter, True)
            for node in nodes:
                occupancy.add(node)
        if occupancy.total > memory:
            placement.refuse(nodes, f"it does not fit the accelerator's {format_bytes(memory)}")
            yield False, [unit]
            occupancy = Occupancy(reporter, True)
        else:
            piece.append(unit)
    yield True, piece


def _dropped(parts: Sequence[Part], cpu_seconds: Sequence[float], limits: Limits) -> dict[int, str]:
    """The numbers of the parts to give up, with the reasons. Those with the most work are weighed first."""
    dropped, kept, weights, working = {}, 0, 0, 0
    candidates = [(number, part) for number, part in enumerate(parts) if part.accelerated]
    for number, part in sorted(candidates, key=lambda pair: (-pair[1].flops, -sum(pair[1].ops.values()))):
        together = weights + part.weight_bytes + max(working, part.memory - part.weight_bytes)
        if sum(part.ops.values()) < limits.min_size:
            dropped[number] = f"its part had fewer ops than min_size={limits.min_size}"
        elif limits.must_pay and part.seconds >= cpu_seconds[number]:
            dropped[number] = (
                f"its part would take {format_seconds(part.seconds)} with its transfers, "
                f"and takes {format_seconds(cpu_seconds[number])} on the CPU"
            )
        elif kept == limits.max_parts:
            dropped[number] = f"max_parts={limits.max_parts} keeps parts with more work"
        elif limits.weights_stay and limits.memory is not None and together > limits.memory:
            dropped[number] = "its part does not fit the accelerator beside the other parts' weights"
        else:
            kept, weights = kept + 1, weights + part.weight_bytes
            working = together - weights
    return dropped


def _rescued(runs: list[Run], units: Units, dropped: set[int]) -> list[Run]:
    """Move what can leave a dropped part into one that stays."""
    kept = [number for number, (accelerated, _) in enumerate(runs) if accelerated and number not in dropped]
    where = {unit: number for number, (_, run) in enumerate(runs) for unit in run}
    for unit in range(len(where)):
        before = bisect.bisect(kept, where[unit]) if where[unit] in dropped else 0
        if before and all(where[other] <= kept[before - 1] for other in units.predecessors[unit]):
            where[unit] = kept[before - 1]
    for unit in reversed(range(len(where))):
        after = bisect.bisect(kept, where[unit]) if where[unit] in dropped else len(kept)
        if after < len(kept) and all(where[other] >= kept[after] for other in units.successors[unit]):
            where[unit] = kept[after]
    moved: list[Run] = [(accelerated, []) for accelerated, _ in runs]
    for unit in range(len(where)):
        moved[where[unit]][1].append(unit)
    return moved
