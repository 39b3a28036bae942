"""Runs the plan for a function or a trainer. The function stays the user's, so its modules carry the plan."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from torchtailor._torch.autograd import running_node
from torchtailor.profiling.step import named_inputs
from torchtailor.records.budget import Entry, Terms
from torchtailor.records.profile import Shape
from torchtailor.runtime import coverage, threads
from torchtailor.runtime.forward_overrides import ForwardOverrides, Wrappers
from torchtailor.runtime.overrides import Forward, override_forward, overrides_on, remove_overrides
from torchtailor.runtime.padding import has_padding
from torchtailor.state.structure import flatten
from torchtailor.units import format_shape

_REMEDY = "so its budget may not hold. Make the plan from the largest step that you run."


def input_shapes(args: Any, kwargs: Any) -> list[Shape]:
    return [tuple(t.shape) for t in flatten((args, kwargs)).tensors if t.dim() and not t.is_nested]


def is_within(shape: Shape, others: Iterable[Shape]) -> bool:
    """Return whether one of the others is nowhere smaller."""
    return any(len(shape) == len(other) and all(map(int.__le__, shape, other)) for other in others)


def trainable_in(module: nn.Module) -> int:
    return sum(weight.requires_grad for weight in module.parameters())


def _idle(holder: nn.Module, called: Iterable[str]) -> Iterator[str]:
    """Yield the outermost modules with weights that the planned step does not call itself."""
    covered = {module for path in called for module in holder.get_submodule(path).modules()}
    for path, module in holder.named_modules():
        can_be_called = type(module).forward is not nn.Module.forward
        if can_be_called and covered.isdisjoint(module.modules()) and any(True for _ in module.parameters()):
            covered.update(module.modules())
            if not isinstance(module, torch.jit.ScriptModule):
                yield path


class FunctionRuntime:
    """Gives a function's modules their wrappers, and warns of calls beyond those that were planned."""

    def __init__(self, terms: Terms, wrappers: Wrappers, train: bool) -> None:
        self.terms, self.wrappers, self.train = terms, wrappers, train
        self.board = ForwardOverrides(self, wrappers)

    def install(self, holder: nn.Module) -> None:
        entries = self.terms.entries or ()
        paths = dict.fromkeys(entry.module for entry in entries)
        self.board.connect(holder, (*paths, *self.wrappers))
        for path in (*paths, *(_idle(holder, paths) if self.train else ())):
            own = {entry.gradients: entry for entry in entries if entry.module == path}
            override_forward(holder.get_submodule(path), _Guard(self, path, own))

    def remove_from(self, holder: nn.Module) -> None:
        for module in holder.modules():
            remove_overrides(module, lambda wrapper: getattr(wrapper, "board", None) is self.board)

    def called_directly(self, path: str) -> None:
        """Take no notice: evaluation and sampling share the modules, and are not the planned step."""


def runtimes_on(holder: nn.Module) -> list[FunctionRuntime]:
    wrappers = (override.wrapper for module in holder.modules() for override in overrides_on(module))
    return list(dict.fromkeys(each.runtime for each in wrappers if isinstance(each, _Guard)))


class _Guard:
    """The wrapper of a module that the function calls itself, or might call in another step."""

    def __init__(self, runtime: FunctionRuntime, path: str, planned: dict[bool, Entry]) -> None:
        self.runtime, self.board, self._path, self._planned = runtime, runtime.board, path, planned

    def __call__(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        gradients = torch.is_grad_enabled()
        if self.board.is_busy or running_node() is not None:
            return forward(*args, **kwargs)
        if gradients != self.runtime.train:  # a teacher, or evaluation
            if gradients and any(weight.requires_grad for weight in module.parameters()):
                coverage.warn(f"{self._path!r} was planned for no_grad, and runs with gradients, {_REMEDY}")
            return forward(*args, **kwargs)
        if entry := self._planned.get(gradients):
            self._check(entry, input_shapes(args, kwargs))
        if self.runtime.terms.unpadded and has_padding(named_inputs(module, args, kwargs)):
            coverage.warn(
                f"{self._path!r} was planned for a sequence without padding, and gets some, {_REMEDY}"
            )
        if gradients and trainable_in(module) > (entry.trainable if entry else 0):
            coverage.warn(f"{self._path!r} trains weights that it did not in the planned step, {_REMEDY}")
        with threads.together(), self.board.using(self.runtime.wrappers):
            output = forward(*args, **kwargs)
        if gradients:
            is_covered = self.runtime.terms.has_second_order
            coverage.note_graph(self, output, 1, has_room_for_derivatives=is_covered)
        return output

    def _check(self, entry: Entry, shapes: list[Shape]) -> None:
        if larger := next((shape for shape in shapes if not is_within(shape, entry.shapes)), None):
            alike = [format_shape(shape) for shape in entry.shapes if len(shape) == len(larger)]
            planned = " and ".join(alike) or "other dimensions"
            coverage.warn(
                f"{self._path!r} was planned for inputs of up to {planned}, "
                f"and is called with larger ones, {_REMEDY}"
            )
        if entry.gradients and coverage.held_by_graphs(self) >= entry.calls:
            coverage.warn(
                f"{self._path!r} is called more often before a backward pass than planned, {_REMEDY}"
            )
