"""Adds a trace up into a `Profile`."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from torch import nn

from torchtailor.hardware.devices import Device
from torchtailor.ops.timing import OpTime, overlapped
from torchtailor.profiling.timeline import holdings, timeline
from torchtailor.records.profile import (
    Capacity,
    Communication,
    Memory,
    ModuleCost,
    OpCost,
    Phase,
    Phases,
    Shape,
    StepSummary,
    Traffic,
)
from torchtailor.report.profile import Profile
from torchtailor.state.quantized import parameter_counts
from torchtailor.trace.attribution import Scope
from torchtailor.trace.ledger import Block, Kind, Ledger
from torchtailor.trace.recorder import TracedOp
from torchtailor.trace.weight_uses import WeightUse

_PHASES: tuple[Phase, ...] = get_args(Phase)


class ModuleFacts(NamedTuple):
    kind: str
    params: int


@dataclass
class Trace:
    """All that was seen of one step. It holds no tensor."""

    step: StepSummary
    device: Device
    modules: dict[str, ModuleFacts]
    trainable_params: int
    ops: list[TracedOp]
    ledger: Ledger
    calls: Counter[str]
    output_shapes: dict[str, tuple[Shape, ...]]
    saved: dict[Block, Scope]
    """What autograd kept for backward, and which module first had it kept."""
    assumptions: list[str]
    allocator: Callable[[], tuple[int | None, Capacity | None]] = lambda: (None, None)
    """Replays a GPU's allocator for the bytes that it reserves. That is slow, and planners do not need it."""
    read_values: bool = False
    """Whether other values in the same tensors might have given another trace."""
    sized_by_values: tuple[str, ...] = ()
    """The lines at which the inputs' values gave a size."""
    micro_batch: range = range(0)
    """In training, the ops of the last micro-batch that was run. Any later ones are copies of it."""
    micro_batch_counts: int = 1
    """Each of those ops has the work of this many, if the copies were too many to list."""
    saved_earlier: dict[Block, Scope] = field(default_factory=dict)
    """As `saved`, with what was offloaded, and for all backward passes where `saved` has the largest."""
    differentiated_twice: frozenset[str] = frozenset()
    """The modules through which it takes a gradient with `create_graph`, as a gradient penalty does."""
    communicators: int = 0
    """How many process groups it uses."""
    weights: dict[str, list[WeightUse]] = field(default_factory=dict)
    """For each module, the storages of its own weights."""

    @functools.cached_property
    def seconds(self) -> float:
        return sum(time.seconds for time in overlapped([op.facts.time for op in self.ops]))


def describe_modules(model: nn.Module) -> dict[str, ModuleFacts]:
    sizes: dict[int, dict[int, int]] = {}

    def parameters_of(module: nn.Module) -> dict[int, int]:
        if id(module) not in sizes:
            found = sizes[id(module)] = parameter_counts(module)
            for child in module.children():
                found.update(parameters_of(child))
        return sizes[id(module)]

    return {
        name: ModuleFacts(type(module).__name__, sum(parameters_of(module).values()))
        for name, module in model.named_modules()
    }


def _unknown_scratch(trace: Trace) -> list[str]:
    unknown = filter(None, (op.facts.counts.unknown_scratch for op in trace.ops))
    return [f"Scratch memory inside {kernel} is left out." for kernel in unknown]


def summarise(trace: Trace) -> Profile:
    levels = trace.ledger.levels()
    times = overlapped([op.facts.time for op in trace.ops])
    modules = _module_costs(trace, times)
    at_peak = trace.ledger.blocks_after(levels.index(max(levels)))
    whole, (reserved, capacity) = modules[""], trace.allocator()
    return Profile(
        step=trace.step,
        params=whole.params,
        trainable_params=trace.trainable_params,
        macs=whole.macs,
        flops=whole.flops,
        seconds=whole.seconds,
        memory=_memory(trace, at_peak, reserved),
        modules=modules,
        ops=tuple(_op_cost(op, time, levels[op.events]) for op, time in zip(trace.ops, times, strict=True)),
        uncounted=tuple(dict.fromkeys(op.facts.name for op in trace.ops if op.facts.counts.family is None)),
        assumptions=tuple(dict.fromkeys([*trace.assumptions, *_unknown_scratch(trace)])),
        capacity=capacity,
        peak_flops=_peak_flops(trace),
        timeline=timeline(trace.ledger, trace.ops),
        at_peak=holdings(at_peak, trace.ops),
        communication=communication_of(trace.ops),
    )


def communication_of(ops: Sequence[TracedOp]) -> Communication | None:
    alike: dict[Traffic, list[Traffic]] = defaultdict(list)
    for traffic in filter(None, (op.facts.traffic for op in ops)):
        alike[dataclasses.replace(traffic, count=0, nbytes=0, seconds=0)].append(traffic)
    totals = (
        dataclasses.replace(
            key,
            count=sum(each.count for each in members),
            nbytes=sum(each.nbytes for each in members),
            seconds=sum(each.seconds for each in members),
        )
        for key, members in alike.items()
    )
    exposed = sum(op.facts.time.seconds for op in ops if op.facts.time.bound == "communication")
    return Communication(tuple(totals), exposed) if alike else None


def _peak_flops(trace: Trace) -> float | None:
    """The rate at which the step's products would run if each reached the peak of the units that it uses."""
    products = [op.facts for op in trace.ops if op.facts.counts.macs and op.facts.time.peak]
    least_time = sum(facts.counts.macs / facts.time.peak for facts in products)
    return sum(facts.counts.macs for facts in products) / least_time if products else None


def _op_cost(op: TracedOp, time: OpTime, live: int) -> OpCost:
    facts = op.facts
    shapes = facts.input_shapes, facts.output_shapes
    work = facts.counts.macs, facts.counts.flops
    return OpCost(
        facts.name, op.scope.name, op.phase, *shapes, facts.dtype, *work, time.seconds, live, time.bound
    )


def _memory(trace: Trace, at_peak: list[Block], reserved: int | None) -> Memory:
    by_kind: dict[str, int] = dict.fromkeys(get_args(Kind), 0)
    for block in at_peak:
        by_kind[block.kind] += block.nbytes
    saved = sum(block.nbytes for block in trace.saved)
    offloaded = trace.ledger.most_off_device
    return Memory(peak=sum(by_kind.values()), **by_kind, saved=saved, reserved=reserved, offloaded=offloaded)


def _module_costs(trace: Trace, times: list[OpTime]) -> dict[str, ModuleCost]:
    # A row has the MACs, the FLOPs and the seconds of each phase, and then the bytes saved.
    empty: list[Any] = [0] * 6 + [0.0] * 3 + [0]
    by_scope: dict[Scope, list[Any]] = defaultdict(empty.copy)
    for (facts, scope, phase, _), time in zip(trace.ops, times, strict=True):
        row, column = by_scope[scope], _PHASES.index(phase)
        row[column] += facts.counts.macs
        row[column + 3] += facts.counts.flops
        row[column + 6] += time.seconds
    for block, scope in trace.saved.items():
        by_scope[scope][-1] += block.nbytes
    rows: dict[str, list[list[Any]]] = defaultdict(list)
    for scope, row in by_scope.items():
        for owner in scope.owners:
            rows[owner].append(row)

    def cost(name: str, facts: ModuleFacts) -> ModuleCost:
        sums: list[Any] = list(map(sum, zip(empty, *rows[name], strict=True)))
        macs, flops, seconds = Phases(*sums[:3]), Phases(*sums[3:6]), Phases(*sums[6:9])
        shapes = trace.output_shapes.get(name, ())
        return ModuleCost(facts.kind, facts.params, trace.calls[name], macs, flops, seconds, sums[-1], shapes)

    return {name: cost(name, facts) for name, facts in trace.modules.items()}
