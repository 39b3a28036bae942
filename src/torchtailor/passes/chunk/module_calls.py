"""Every call of a module in one step: what it was given, what it returned, and how high memory rose."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtailor._torch.autograd import own_saving_hooks, running_node
from torchtailor._torch.dispatch import current_handler
from torchtailor._torch.hooks import is_hooked
from torchtailor.graph.outline import Outline, flatten_call
from torchtailor.graph.state import StateWatch
from torchtailor.hardware.devices import Device
from torchtailor.passes import loss_only as stripping
from torchtailor.passes.chunk.channels import Change
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.step import Step, default_loss
from torchtailor.profiling.summary import Trace
from torchtailor.runtime.forward_overrides import wrap
from torchtailor.runtime.guards import Modes, StepAsCalled, modes_now
from torchtailor.runtime.overrides import override_forward
from torchtailor.state.structure import Flat, flatten
from torchtailor.trace.nesting import tensors_inside


def output_shapes(output: Any) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in tensors_inside(output) if not tensor.is_nested)


@dataclass(eq=False)
class TracedCall:
    """One call. A module with hooks is seen twice: around them, and inside."""

    path: str
    module: nn.Module
    arguments: Outline | None
    modes: Modes
    flags: bytes
    events: range
    ops: range
    around_hooks: bool = False
    result: Outline | None = None
    """The output and the arguments' objects as they are afterwards, with the tensors that are new."""
    result_bytes: int = 0
    """Of the new tensors' elements. A view may keep much more alive."""
    output_shapes: tuple[torch.Size, ...] = ()
    changes: list[Change] = field(default_factory=list)
    """The attributes that change anywhere in the forward pass. All its calls share the list."""
    children: list["TracedCall"] = field(default_factory=list)

    def walk(self) -> Iterator["TracedCall"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @functools.cached_property
    def height(self) -> int:
        return max((child.height + (not self.around_hooks) for child in self.children), default=0)


class CallTree(NamedTuple):
    root: TracedCall
    trace: Trace
    levels: list[int]
    is_function: bool = False


def trace_calls(step: Step, *, loss_only: tuple[str, ...] = ()) -> CallTree:
    watcher = _CallRecorder(step.entry_names)
    with step.editable() as edited:
        wrap(edited.model, {path: [stripping.loss_only] for path in loss_only})
        for (path, module), original in zip(edited.model.named_modules(), step.model.modules(), strict=False):
            if not isinstance(module, torch.jit.ScriptModule):
                watcher.watch(module, path, original)
        trace = trace_step(edited)
    whole = range(len(trace.ledger.events)), range(len(trace.ops))
    # With layer drop the step is traced twice; with accumulation it has two forward passes; and a function
    # runs once before its trace begins.
    roots = (
        traced
        for ledger, traced in watcher.roots[:: -1 if step.is_function else 1]
        if ledger is trace.ledger and traced.module is step.model
    )
    root = next(roots, TracedCall("", step.model, None, Modes(step.train, step.autocast), b"", *whole))
    if trace.device.backend == "cuda" and root.arguments:
        _follow_workspaces(root, trace, watcher.marks[id(trace.ledger)])
    return CallTree(root, trace, trace.ledger.levels(), step.is_function)


def _follow_workspaces(root: TracedCall, trace: Trace, marks: dict[int, int]) -> None:
    """cuBLAS's workspaces are booked once the step has run, as pairs of events that move the later ones."""

    def moved(events: int, ops: int) -> int:
        shift = trace.ops[ops - 1].events - marks[ops] if ops in marks and ops <= len(trace.ops) else 0
        return events + shift + shift % 2 if shift > 0 else events

    for traced in root.walk():
        events, ops = traced.events, traced.ops
        traced.events = range(moved(events.start, ops.start), moved(events.stop, ops.stop))


def trace_forward(module: nn.Module, args: Any, kwargs: Any, modes: Modes, device: Device) -> CallTree:
    """Trace the calls in one forward pass of any module, inside its hooks and in its present mode."""
    step = StepAsCalled(
        _InsideHooks(module, modes.train), args, kwargs, False, default_loss, None, 1, modes.autocast, device
    )
    found = trace_calls(step)
    (root,) = found.root.children
    return found._replace(root=root)


class _InsideHooks(nn.Module):
    def __init__(self, module: nn.Module, gradients: bool) -> None:
        super().__init__()
        self.module, self.gradients = module, gradients

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The caller may be inside a checkpoint, which counts the tensors that it is asked to save.
        with torch.set_grad_enabled(self.gradients), own_saving_hooks(Tensor.detach, Tensor.detach):
            return self.module.forward(*args, **kwargs)


class _CallRecorder:
    """Builds the tree of calls while a step is traced.

    Its wrappers are closures, since a trace rewinds every object that it can reach from the model.
    """

    def __init__(self, entries: tuple[str, ...]) -> None:
        self._entries = entries
        self.roots: list[tuple[Any, TracedCall]] = []
        self.marks: dict[int, dict[int, int]] = defaultdict(dict)
        """By ledger and by number of ops: the `events` of the last op, as they were at the time."""
        self._stack: list[tuple[TracedCall, Flat]] = []

    def watch(self, module: nn.Module, path: str, original: nn.Module) -> None:
        def inside(_: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if running_node() is not None:  # a checkpoint's recomputation
                return forward(*args, **kwargs)
            depth = self._enter(path, original, module, args, kwargs)
            state = StateWatch(module) if path in self._entries else None
            try:
                output = forward(*args, **kwargs)
                self._exit(depth, output)
                for slots, in_place in ((state.assigned(), False), (state.mutated(), True)) if state else ():
                    self._stack[depth][0].changes += [
                        Change(original.get_submodule(slot.module), slot.attribute, in_place)
                        for slot in slots
                    ]
            finally:
                del self._stack[depth:]
            return output

        def before_hooks(_: nn.Module, args: Any, kwargs: Any) -> None:
            if running_node() is None:
                self._stack[self._enter(path, original, module, args, kwargs)][0].around_hooks = True

        def after_hooks(_: nn.Module, args: Any, output: Any) -> None:
            if running_node() is None:
                self._exit(len(self._stack) - 1, output)
                self._stack.pop()

        if is_hooked(module):
            module.register_forward_pre_hook(before_hooks, prepend=True, with_kwargs=True)
            module.register_forward_hook(after_hooks)
        override_forward(module, inside)

    def _enter(self, path: str, original: nn.Module, module: nn.Module, args: Any, kwargs: Any) -> int:
        recorder: Any = current_handler()
        flat, (events, ops) = flatten_call(args, kwargs), self._position()
        flags = bytes(each.training for each in module.modules())
        traced = TracedCall(
            path, original, Outline.of(flat), modes_now("cpu"), flags, range(events, 0), range(ops, 0)
        )
        if self._stack:
            self._stack[-1][0].children.append(traced)
            traced.changes = self._stack[-1][0].changes
        else:
            self.roots.append((recorder.ledger, traced))
        self._stack.append((traced, flat))
        return len(self._stack) - 1

    def _exit(self, depth: int, output: Any) -> None:
        (traced, flat), (events, ops) = self._stack[depth], self._position()
        traced.events, traced.ops = range(traced.events.start, events), range(traced.ops.start, ops)
        traced.result = Outline.of(flatten(output, flat.tensors, flat.objects), skip=len(flat.tensors))
        traced.output_shapes = output_shapes(output)
        specs = traced.result.specs if traced.result else ()
        traced.result_bytes = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)

    def _position(self) -> tuple[int, int]:
        recorder: Any = current_handler()
        if recorder.ops:
            self.marks[id(recorder.ledger)][len(recorder.ops)] = recorder.ops[-1].events
        return len(recorder.ledger.events), len(recorder.ops)
