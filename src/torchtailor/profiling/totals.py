"""Adds real steps up, in memory that does not grow with their number."""

import copy
import dataclasses
import math
from collections import Counter, defaultdict
from typing import Any, get_args

from torchtailor.profiling.summary import Trace, summarise
from torchtailor.profiling.timeline import holdings
from torchtailor.records.profile import Measurement, Memory, ModuleCost, Phase, Phases
from torchtailor.report.profile import Profile
from torchtailor.trace.attribution import Scope
from torchtailor.trace.ledger import Block
from torchtailor.trace.live import MOST_OPS, Stretch
from torchtailor.trace.saved import bytes_in

PHASES: tuple[Phase, ...] = get_args(Phase)
# Where a difference from the allocator's own peak is booked, in this order.
_LEAST_CERTAIN = ("temporary", "activations", "inputs", "gradients", "optimizer", "buffers", "parameters")

Account = tuple[tuple[str, ...], Phase]


@dataclasses.dataclass
class Totals:
    """Of any number of steps, or of the beginning of one."""

    macs: Counter[Account] = dataclasses.field(default_factory=Counter)
    flops: Counter[Account] = dataclasses.field(default_factory=Counter)
    seconds: dict[Account | None, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    calls: Counter[str] = dataclasses.field(default_factory=Counter)
    uncounted: dict[str, None] = dataclasses.field(default_factory=dict)
    steps: int = 0
    fastest: float = math.inf
    slowest: float = 0.0
    samples: float = 0
    backward_passes: int = 0
    op_count: int = 0
    peak: int = 0
    highest: Stretch | None = None
    """The stretch with the peak."""
    is_partial: bool = False
    """Whether `highest` is only a part of its step."""
    saved: dict[Block, Scope] = dataclasses.field(default_factory=dict)

    def add_stretch(self, stretch: Stretch) -> None:
        for op in stretch.ops:
            counts = op.facts.counts
            if counts.flops:
                self.macs[op.scope.owners, op.phase] += counts.macs
                self.flops[op.scope.owners, op.phase] += counts.flops
            if counts.family is None and op.scope.owners:
                self.uncounted[op.facts.name] = None
        self._add_seconds(stretch.times.by_account)
        if self.highest is not None:
            ledger = copy.copy(self.highest.ledger)
            ledger.residents = ledger.residents + stretch.newcomers
            self.highest = self.highest._replace(ledger=ledger)
            self.peak += bytes_in(stretch.newcomers)
        self.op_count += len(stretch.ops)
        self.saved = max(self.saved, stretch.saved, key=bytes_in)
        if (peak := max(stretch.ledger.levels())) > self.peak or self.highest is None:
            self.peak, self.highest = peak, stretch
        self.is_partial = self.op_count > len(self.highest.ops)

    def count_as_one_step(self) -> None:
        self.steps = 1
        self.fastest = self.slowest = sum(self.seconds.values())

    def add(self, other: "Totals") -> None:
        for name in ("macs", "flops", "calls", "uncounted"):
            getattr(self, name).update(getattr(other, name))
        for name in ("steps", "samples", "backward_passes", "op_count"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self._add_seconds(other.seconds)
        self.fastest, self.slowest = min(self.fastest, other.fastest), max(self.slowest, other.slowest)
        self.saved = max(self.saved, other.saved, key=bytes_in)
        if other.peak >= self.peak:  # of equals, the later is the better warmed
            self.peak, self.highest, self.is_partial = other.peak, other.highest, other.is_partial

    def _add_seconds(self, seconds: dict[Account | None, float]) -> None:
        for account, amount in seconds.items():
            self.seconds[account] += amount

    def mean(self, count: int) -> int:
        steps = max(self.steps, 1)
        return (2 * count + steps) // (2 * steps)

    def profile(self, trace: Trace) -> Profile:
        """The mean step. `trace` describes the model; its ops and memory become those of the highest step."""
        stretch, steps = self.highest, max(self.steps, 1)
        assert stretch is not None
        counted = {index: op for index, op in enumerate(stretch.ops) if op.scope.owners}
        trace = dataclasses.replace(
            trace, ops=list(counted.values()), ledger=stretch.ledger, saved=self.saved
        )
        highest = summarise(trace)
        modules, levels = self._module_costs(highest.modules), stretch.ledger.levels()
        seconds = sum(self.seconds.values()) / steps
        partial = f"The ops listed are those around the peak, since a step has over {MOST_OPS:,}."
        return dataclasses.replace(
            highest,
            macs=modules[""].macs,
            flops=modules[""].flops,
            seconds=modules[""].seconds,
            modules=modules,
            ops=tuple(
                dataclasses.replace(op, seconds=stretch.times.by_op.get(index), bound=None)
                for index, op in zip(counted, highest.ops, strict=True)
            ),
            uncounted=tuple(self.uncounted),
            # Blocks know their ops by position among all, ignored ones included.
            at_peak=holdings(stretch.ledger.blocks_after(levels.index(max(levels))), stretch.ops),
            assumptions=(*highest.assumptions, *([partial] if self.is_partial else [])),
            measurement=Measurement(
                steps=steps,
                seconds=seconds,
                fastest=min(self.fastest, seconds),
                slowest=max(self.slowest, seconds),
                samples=self.samples / steps or None,
            ),
        )

    def _module_costs(self, highest: dict[str, ModuleCost]) -> dict[str, ModuleCost]:
        macs, flops, seconds = _by_owner(self.macs), _by_owner(self.flops), _by_owner(self.seconds)
        return {
            name: dataclasses.replace(
                cost,
                calls=self.mean(self.calls[name]),
                macs=Phases(*(self.mean(macs[name, phase]) for phase in PHASES)),
                flops=Phases(*(self.mean(flops[name, phase]) for phase in PHASES)),
                seconds=Phases(*(seconds[name, phase] / max(self.steps, 1) for phase in PHASES)),
            )
            for name, cost in highest.items()
        }


def _by_owner(amounts: dict[Any, Any]) -> dict[tuple[str, Phase], Any]:
    by_owner: dict[tuple[str, Phase], Any] = defaultdict(int)
    for account, amount in amounts.items():
        for owner in account[0] if account else ():
            by_owner[owner, account[1]] += amount
    return by_owner


def with_peak(memory: Memory, peak: int, reserved: int | None) -> Memory:
    """The allocator's own peak, with parts that still add up to it."""
    parts, difference = {}, peak - memory.peak
    for kind in _LEAST_CERTAIN:
        parts[kind] = max(getattr(memory, kind) + difference, 0)
        difference -= parts[kind] - getattr(memory, kind)
    return dataclasses.replace(memory, peak=peak, reserved=reserved, **parts)
