"""A model with few of its equal layers, on which a search tries things out, and what that says of the whole.

Its figures are only forecasts. Each plan that the search then proposes is traced on the whole model.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from torchtailor.errors import TailorError
from torchtailor.ops.timing import overlapped
from torchtailor.passes.blocks import Outline, is_within
from torchtailor.passes.stages import Option, floor_of, measure, peak_of, stages_of
from torchtailor.passes.transform import Candidate
from torchtailor.profiling.step import Step
from torchtailor.profiling.summary import Trace
from torchtailor.records.checkpoint import Recomputation
from torchtailor.state.replicas import replicate
from torchtailor.trace.attribution import Scope

Stages = Sequence[tuple[str, ...]]

FEWEST_LEFT_OUT = 3
_TOLERANCE = 0.01
_MANY_OPS = 20_000


class Unrepresentative(Exception):
    """What was found on a sample does not carry over to the whole model."""


class Sample:
    """A step and its trace, with a shallower step in which one layer stands in for those that equal it."""

    def __init__(self, step: Step, whole: Candidate, stand_ins: Mapping[str, str] | None = None) -> None:
        self.whole_step, self.whole = step, whole
        self.stand_ins = stand_ins or {}
        """For each layer that is left out, the one that stands in for it."""
        self.step, self.plain = step, whole
        if self.stand_ins:
            self.step = dataclasses.replace(step, model=without_layers(step.model, self.stand_ins))
            self.plain = Candidate.under(self.step, whole.stack)

    @classmethod
    def of(cls, step: Step, whole: Candidate, limit: int | None) -> "Sample":
        """Leave out as many layers as can be, if the forecast for the step as it is then comes true."""
        is_worthwhile = step.train and step.is_replicable and whole.needed > (limit or 0)
        stand_ins = stand_ins_of(step.model, whole.trace) if is_worthwhile else {}
        if len(stand_ins) >= FEWEST_LEFT_OUT:
            with contextlib.suppress(TailorError, Unrepresentative):  # the model counts on all its layers
                sample = cls(step, whole, stand_ins)
                trace = sample.plain.trace
                stages = stages_of(trace, Outline(sample.step.model, trace).blocks())
                peak = peak_of(sample.measure(trace, stages))
                errors = peak / max(whole.trace.ledger.levels()), sample.seconds(trace) / whole.trace.seconds
                if all(abs(ratio - 1) < _TOLERANCE for ratio in errors):
                    return sample
        return cls(step, whole)

    def alike(self, names: Iterable[str]) -> list[str]:
        """Return these modules of the sample, with those that they stand in for."""
        found = dict.fromkeys(names := list(names))
        for layer, stand_in in self.stand_ins.items():
            found |= {_moved(name, stand_in, layer): None for name in names if is_within(name, stand_in)}
        return [name for name in self.whole.trace.modules if name in found] if self.stand_ins else names

    def has_same_graph(self, module: str, opaque: Iterable[str]) -> bool:
        """Return whether a graph of this module, which calls those submodules, is also the whole model's."""
        called = [f"{module}.{name}".removeprefix(".") for name in opaque]
        stacks = (stack for stack in map(_container, self.stand_ins) if is_within(stack, module))
        return all(any(is_within(stack, name) for name in called) for stack in stacks)

    def spread(self, stages: Stages) -> list[tuple[int, str | None]]:
        """Return for each stage of the whole model the sample's stage, and the layer if that is left out."""
        numbers = {names[0]: number for number, names in enumerate(stages) if len(names) == 1}
        if not numbers.keys() >= {*self._following, *self.stand_ins.values()}:
            raise Unrepresentative
        found: list[tuple[int, str | None]] = []
        for number, names in enumerate(stages):
            left_out = self._following.get(names[0], ()) if names else ()
            found += (number, None), *((numbers[self.stand_ins[layer]], layer) for layer in left_out)
        return found

    def measure(self, trace: Trace, stages: Stages) -> list[Option]:
        """Return how each stage would have run, had this trace of the sample had them all."""
        measured, spread = measure(trace, stages), self.spread(stages)
        if not self.stand_ins:
            return measured
        absent = self.whole.trace.ledger.levels()[0] - self.plain.trace.ledger.levels()[0]
        gradients = self._gradients
        if self.step.accumulate > 1:  # they exist before the last micro-batch begins
            absent, gradients = absent + sum(gradients[layer] for layer in self.stand_ins), Counter()
        own = [sum(gradients[name] for name in names) for names in stages]
        later_here, later = _sums_after(own), _sums_after([own[number] for number, _ in spread])
        options = [
            dataclasses.replace(
                measured[number],
                forward_peak=measured[number].forward_peak + absent,
                backward_peak=measured[number].backward_peak + absent + made - later_here[number],
            )
            for (number, _), made in zip(spread, later, strict=True)
        ]
        options[0] = dataclasses.replace(options[0], backward_peak=max(options[0].backward_peak, self.floor))
        return options

    def seconds(self, trace: Trace) -> float:
        """Return how long the whole step would take, run as in this trace of the sample."""
        if not self.stand_ins:
            return trace.seconds
        copies = Counter(self.stand_ins.values())
        count = functools.cache(lambda scope: 1 + sum(copies[name] for name in scope.owners))
        passes = (op for op in trace.ops if op.phase != "optimizer")
        times = [op.facts.time for op in passes for _ in range(count(op.scope))]
        times += [op.facts.time for op in self.whole.trace.ops if op.phase == "optimizer"]
        return sum(time.seconds for time in overlapped(times))

    def renamed(self, action: Recomputation, layer: str) -> Recomputation:
        """Turn an action on a layer's stand-in into the same action on that layer."""
        move = functools.partial(_moved, old=self.stand_ins[layer], new=layer)
        blocks = tuple(dataclasses.replace(block, module=move(block.module)) for block in action.blocks)
        return Recomputation(blocks, tuple(tuple(map(move, segment)) for segment in action.segments))

    def is_slow_to_trace(self, trace: Trace) -> bool:
        """Return whether the whole model takes so long, run as in this trace, that one try should do."""
        return len(trace.ops) * len(self.whole.trace.ops) > _MANY_OPS * len(self.plain.trace.ops)

    @functools.cached_property
    def floor(self) -> int:
        return floor_of(self.whole.trace)

    @functools.cached_property
    def _following(self) -> dict[str, list[str]]:
        """The layers that are left out, by the last one before them that is not."""
        found: dict[str, list[str]] = defaultdict(list)
        containers = {_container(layer) for layer in self.stand_ins}
        kept = ""
        for name in self.whole.trace.calls:
            if name in self.stand_ins:
                found[kept].append(name)
            elif name and _container(name) in containers:
                kept = name
        return dict(found)

    @functools.cached_property
    def _gradients(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        trace = self.whole.trace
        last = max((op.events for op in trace.ops if op.phase != "optimizer"), default=0)
        for block in trace.ledger.blocks_after(last):  # offloaded ones do not add up
            if block.kind == "gradients" and block.scope:
                sizes.update(dict.fromkeys(block.scope.owners, block.nbytes))
        return sizes


def without_layers(model: nn.Module, names: Iterable[str]) -> nn.Module:
    shallow = replicate(model)
    for name in names:
        container, _, key = name.rpartition(".")
        delattr(shallow.get_submodule(container), key)
    return shallow


def _moved(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old)


def _container(name: str) -> str:
    return name.rpartition(".")[0]


def _sums_after(values: Sequence[int]) -> list[int]:
    total = sum(values)
    return [total - so_far for so_far in itertools.accumulate(values)]


def stand_ins_of(model: nn.Module, trace: Trace) -> dict[str, str]:
    """Each stack keeps its ends. Of the layers between that run the same ops, the last stands for all."""
    stages = stages_of(trace, Outline(model, trace).blocks())
    layers = dict.fromkeys(names[0] for names in stages if len(names) == 1 and names[0])

    @functools.cache
    def place(scope: Scope) -> tuple[str | None, str]:
        layer = next((name for name in scope.owners if name in layers), None)
        return layer, scope.path.removeprefix(layer or "")

    work: dict[str | None, list[Any]] = defaultdict(list)
    for op in trace.ops[trace.micro_batch.start : trace.micro_batch.stop]:
        layer, path = place(op.scope)
        work[layer].append((path, op.facts.name, op.facts.input_shapes, op.facts.dtype))
    found: dict[str, str] = {}
    for container, stack in itertools.groupby(layers, _container):
        if isinstance(model.get_submodule(container), (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
            kinds = {name: (trace.modules[name], *work[name]) for name in list(stack)[1:-1]}
            lasts = {kind: name for name, kind in kinds.items()}
            found |= {name: lasts[kind] for name, kind in kinds.items() if lasts[kind] != name}
    return found
