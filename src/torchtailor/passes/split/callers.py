"""How a split model takes the original's calls."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.export import tables
from torchtailor._torch.portable import Pickled
from torchtailor._torch.splitting import call_with_hooks, input_guards
from torchtailor.errors import PlanError
from torchtailor.graph.export import Exported
from torchtailor.graph.state import Slot, model_tensors
from torchtailor.passes.split.backends import with_order
from torchtailor.passes.split.capture import ModelGraph, capture, placeholder_values
from torchtailor.passes.split.example import without_values
from torchtailor.passes.split.stitching import Cut
from torchtailor.profiling.step import Call, describe_input
from torchtailor.state.replicas import replicate
from torchtailor.state.structure import build, flatten

if TYPE_CHECKING:
    from torchtailor.passes.split.module import SplitModule


class GraphCaller:
    """Calls the parts of a split `GraphModule`, whose graph takes the call as it is."""

    def __init__(self, captured: ModelGraph, cut: Cut, compiled: bool) -> None:
        self.model = cast(GraphModule, captured.model)
        self._mode_is_fixed = compiled and any(self.model.graph.find_nodes(op="call_module"))
        self.note_weights()

    def note_weights(self) -> None:
        """Remember the weights that the parts hold themselves, and not through a shared module."""
        paths = {str(node.target) for node in self.model.graph.find_nodes(op="get_attr")}
        self._weights = {
            slot: weight for slot, weight in model_tensors(self.model).items() if slot.name in paths
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphCaller:
        copied = object.__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "model": Pickled(self.model)}

    def __call__(self, split: SplitModule, args: Any, kwargs: Any) -> Any:
        if self._mode_is_fixed and split.training != self.model.training:
            raise other_mode(split)
        for slot, weight in self._weights.items():
            if slot.table(self.model).get(slot.attribute) is not weight:
                raise _other_weight(slot)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if guards := input_guards(self.model):
                guards(*placeholder_values(self.model, args, kwargs))
            return split._run_parts(*args, **kwargs)

        return call_with_hooks(self.model, forward, args, kwargs)


class ExportedCaller:
    """Calls the parts of an exported module, whose graph is right only for calls like the example."""

    def __init__(self, captured: ModelGraph, cut: Cut, compiled: bool) -> None:
        exported = cast(Exported, captured.exported)
        self.model, self._example = captured.model, without_values(captured.call)
        self._digest, self._gradients, self._ignores_mode = cut.graph, cut.gradients, False
        self._writes_inputs = cut.writes_inputs
        self.is_stateful = bool(exported.assigned)
        placeholders = set(captured.placeholders)
        everything = (*exported.constants, *exported.state, *exported.inputs)
        slots = (slot for slot in exported.state.values() if slot not in exported.assigned)
        weights = ((slot, slot.table(self.model)[slot.attribute]) for slot in slots)
        self._weights = [
            (slot, self.model.get_submodule(slot.module), weight, weight.dtype, weight.device)
            for slot, weight in weights
        ]
        self._positions = [number for number, node in enumerate(everything) if node in placeholders]
        # Nodes can be neither copied nor pickled, and running needs only their number.
        nameless: dict[str, Any] = {
            "constants": dict(enumerate(exported.constants.values())),
            "state": dict(enumerate(exported.state.values())),
        }
        self._exported = dataclasses.replace(exported, graph_module=None, inputs=(), **nameless)  # type: ignore[arg-type]

    def __call__(self, split: SplitModule, args: Any, kwargs: Any) -> Any:
        return self.prepared(split, args, kwargs)()

    def prepared(self, split: SplitModule, args: Any, kwargs: Any) -> Callable[[], Any]:
        """Return the call, ready to run. One that the graph would get wrong raises `PlanError` first."""
        if split.training != self.model.training and not self._mode_is_irrelevant():
            raise other_mode(split)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise PlanError("A split model has its dtypes built in: call it outside autocast.")
        if self.is_stateful and not self._exported.matches(self.model, *self._example):
            raise PlanError("The model's forward pass has changed attributes that its graph depends on.")
        self._require_same_weights()
        serving, call = self.serving(split, args, kwargs)
        if serving is not split:
            return cast(ExportedCaller, serving._caller).prepared(serving, *call)

        def graph(*tensors: Tensor) -> Any:
            return split._run_parts(*(tensors[position] for position in self._positions))

        return functools.partial(self._exported.run, self.model, *self._like_example(call), graph=graph)

    def serving(self, split: SplitModule, args: Any, kwargs: Any) -> tuple[SplitModule, Call]:
        """The module that has the call's sizes, and the call in the example's spelling."""
        call = _respelt(self.model, (args, kwargs), self._example)
        given, planned = flatten(call), flatten(self._example)
        if given.structure != planned.structure:
            raise PlanError(
                "The arguments other than tensors, or which tensors are the same one, differ from those that "
                "the split was planned for. Make a plan for this call."
            )
        pairs = list(zip(given.tensors, planned.tensors, strict=True))
        for number, (tensor, example) in enumerate(pairs):
            if (tensor.dim(), tensor.dtype) != (example.dim(), example.dtype):
                raise PlanError(
                    f"The split was planned for {describe_input(f'input {number}', example)}, "
                    f"not {describe_input(f'input {number}', tensor)}. Make a plan for this call."
                )
        if split._variants is None or all(tensor.shape == example.shape for tensor, example in pairs):
            return split, call
        return split._variants.for_call(split, self.model, call), call

    def _require_same_weights(self) -> None:
        for slot, owner, weight, dtype, device in self._weights:
            is_same = tables(owner)[slot.kind].get(slot.attribute) is weight
            if not is_same or weight.dtype != dtype or weight.device != device:
                raise _other_weight(slot)

    def _mode_is_irrelevant(self) -> bool:
        if not self._ignores_mode:
            other = replicate(self.model).train(not self.model.training)
            with unintercepted():  # The caller may be `estimate`.
                digest = capture(other, self._example, gradients=self._gradients).digest
            self._ignores_mode = digest == self._digest
        return self._ignores_mode

    def _like_example(self, call: Call) -> Call:
        """The call with the example's strides."""
        given, planned = flatten(call), flatten(self._example)
        tensors = [
            self._like(number, *pair)
            for number, pair in enumerate(zip(given.tensors, planned.tensors, strict=True))
        ]
        if all(map(operator.is_, tensors, given.tensors)):
            return call
        # Refilling the caller's own containers would change them; new ones would miss a cache's update.
        if self._exported._changed_arguments:
            raise PlanError(
                "An input has other strides than the split was planned for. Make a plan for this call."
            )
        return cast(Call, build(given.structure, tensors)[0])

    def _like(self, number: int, given: Tensor, planned: Tensor) -> Tensor:
        strides = zip(given.shape, given.stride(), planned.stride(), strict=True)
        if all(size < 2 or mine == wanted for size, mine, wanted in strides):
            return given
        if self._writes_inputs:
            raise PlanError(
                f"Input {number} has the strides {given.stride()}, not {planned.stride()} as planned, "
                "and the model writes to its inputs. Make a plan for this call."
            )
        return with_order(given, planned.stride())


def _respelt(model: nn.Module, call: Call, example: Call) -> Call:
    """Spell the call as the example is: which arguments are named, in what order, and which are left out."""
    (args, kwargs), count = call, len(example[0])
    if len(args) != count or kwargs.keys() != example[1].keys():
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        if max(len(args), count) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)]):
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            spelt = {*names[:count], *example[1]}
            kwargs = {
                name: value
                for name, value in (defaults | dict(zip(names, args, strict=False)) | kwargs).items()
                if name in spelt or name not in defaults or not _is_same(value, defaults[name])
            }
            args = tuple(
                kwargs.pop(name) for name in list(itertools.takewhile(kwargs.__contains__, names[:count]))
            )
    return args, {name: kwargs[name] for name in example[1] if name in kwargs} | kwargs


def _is_same(value: Any, default: Any) -> bool:
    return value is default or (
        type(value) is type(default) and type(value) in (int, float, str) and value == default
    )


def _other_weight(slot: Slot) -> PlanError:
    return PlanError(
        f"The model's {slot.name} was replaced, converted or moved after the split, whose parts "
        "have the old one built in. Split the model as it is now."
    )


def other_mode(split: nn.Module) -> PlanError:
    planned, wanted = ("eval", "train") if split.training else ("train", "eval")
    return PlanError(
        f"The model was split in {planned} mode, and differs in {wanted} mode. "
        f"Call {wanted}() on it first, then split it."
    )
