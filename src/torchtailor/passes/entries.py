"""What planning needs to know of a function: which modules it calls itself, and with what."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from torchtailor._torch.autograd import running_node
from torchtailor.errors import InputError
from torchtailor.passes.budget import padded, required_bytes
from torchtailor.passes.own_checkpointing import OwnCheckpointingOff, checkpointed_layers
from torchtailor.passes.search import PlanSearch
from torchtailor.passes.transform import Candidate, Transform
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.steady_state import FIRST_CALL_DID_MORE, IDLE_OPTIMIZER, NO_BACKWARD
from torchtailor.profiling.step import Step
from torchtailor.profiling.summary import Trace
from torchtailor.profiling.trainer import TrainerStep
from torchtailor.records.budget import Entry
from torchtailor.records.profile import Shape
from torchtailor.runtime import coverage
from torchtailor.runtime.entries import input_shapes, is_within, trainable_in
from torchtailor.runtime.overrides import Forward, Wrapper, override_forward
from torchtailor.state.replicas import require_replicable

_HAS_RUN = "_has_run"


class Found(NamedTuple):
    planner: PlanSearch
    chosen: Candidate
    before: Trace
    """The step without a plan."""
    replaces_own: bool = False
    """Whether the plan switches the model's own gradient checkpointing off."""


class Job(NamedTuple):
    """A step that is ready to be planned."""

    step: Step
    as_written: Trace | None = None
    """A function's trace."""
    checkpoints_itself: bool = False

    @classmethod
    def of(cls, step: Step) -> "Job":
        require_replicable(step.model)
        if not step.is_function:
            return cls(step)
        step = step.unwrapped() if isinstance(step, TrainerStep) else step
        recorder = _EntryRecorder(step.warms_up)
        trace = recorder.watch(step)
        for other in step.others() if isinstance(step, TrainerStep) else ():
            recorder.watch(other)
        if not (entries := recorder.entries()):
            raise InputError(
                f"{trace.step.model} calls no module of its state, and a plan can only change modules. "
                'Name them, as in state={"model": model}.'
            )
        if NO_BACKWARD in trace.assumptions:
            raise InputError(NO_BACKWARD)
        for doubt in {FIRST_CALL_DID_MORE, IDLE_OPTIMIZER}.intersection(trace.assumptions):
            coverage.warn(f"The budget may not hold in every step. {doubt}")
        return cls(dataclasses.replace(step, entries=entries), trace, recorder.checkpoints_itself)

    def search(self, limit: int | None, planner_for: Callable[[tuple[Transform, ...]], PlanSearch]) -> Found:
        """Search with `planner_for(transforms to stack outermost)`.

        A model's own checkpointing recomputes all or nothing, so ours takes its place unless that is worse.
        """

        def attempt(*outermost: Transform) -> Found:
            planner = planner_for(outermost)
            before = self.as_written or planner.before.trace
            return Found(planner, planner.search(limit), before, bool(outermost))

        def merit(needed: int, trace: Trace) -> tuple[int, float]:
            return max(needed, limit or 0), trace.seconds

        if not (self.as_written and self.checkpoints_itself):
            return attempt()
        found = attempt(OwnCheckpointingOff(self.step.entry_names))
        ours = merit(found.chosen.needed, found.chosen.trace)
        if ours <= merit(required_bytes(self.as_written), self.as_written):
            return found
        return min(found, attempt(), key=lambda each: merit(each.chosen.needed, each.chosen.trace))


class _EntryRecorder:
    def __init__(self, warms_up: bool) -> None:
        self.checkpoints_itself, self._warms_up, self._is_costed = False, warms_up, False
        self._shapes: dict[tuple[str, bool], dict[Shape, None]] = defaultdict(dict)
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._most_calls: Counter[tuple[str, bool]] = Counter()
        self._trainable: Counter[tuple[str, bool]] = Counter()
        self._is_inside = False

    def watch(self, step: Step) -> Trace:
        with padded(step).editable() as watched:
            for path, module in watched.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    override_forward(module, self._wrapper(path))
            return trace_step(watched)

    def _wrapper(self, path: str) -> Wrapper:
        """Return a closure, since a trace rewinds every object that it can reach from the model."""

        def record(module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
            if not path:
                self._calls.clear()
                # The mark is on the model, so each of a step's traces starts without it.
                self._is_costed = not self._warms_up or _HAS_RUN in vars(module)
                vars(module)[_HAS_RUN] = True
            if not (path and self._is_costed) or self._is_inside or running_node() is not None:
                return forward(*args, **kwargs)
            key = path, torch.is_grad_enabled()
            self._calls[key] += 1
            self._most_calls |= self._calls
            self._shapes[key] |= dict.fromkeys(input_shapes(args, kwargs))
            self._trainable[key] = max(self._trainable[key], trainable_in(module))
            self.checkpoints_itself |= torch.is_grad_enabled() and bool(checkpointed_layers(module))
            self._is_inside = True
            try:
                return forward(*args, **kwargs)
            finally:
                self._is_inside = False

        return record

    def entries(self) -> tuple[Entry, ...]:
        return tuple(
            Entry(*key, self._most_calls[key], _largest(shapes), self._trainable[key])
            for key, shapes in self._shapes.items()
        )


def _largest(shapes: Iterable[Shape]) -> tuple[Shape, ...]:
    kept: list[Shape] = []
    for shape in sorted(shapes, reverse=True):
        kept += [] if is_within(shape, kept) else [shape]
    return tuple(kept)
