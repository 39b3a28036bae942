"""The module that `apply` returns, and how it takes the original's calls."""

import dataclasses
import inspect
import itertools
import operator
from collections.abc import Mapping
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from torchtailor._torch.dispatch import untapped
from torchtailor._torch.export import storage_key
from torchtailor._torch.splitting import call_with_hooks, input_guards, share_tables
from torchtailor.errors import PlanError
from torchtailor.graph.export import Exported
from torchtailor.graph.structure import build, flatten
from torchtailor.passes.calls import Call
from torchtailor.passes.split.backends import with_order
from torchtailor.passes.split.example import without_values
from torchtailor.passes.split.source import Source, capture, placeholder_values
from torchtailor.passes.split.stitching import wire
from torchtailor.passes.twin import twin
from torchtailor.profiling.step import describe_input
from torchtailor.records.split import SplitRecord
from torchtailor.trace.nesting import tensors_inside

_DYNAMIC = "For other shapes, split an ExportedProgram with dynamic shapes."


class SplitModule(nn.Module):
    """Runs its children, the parts, in order. A child that is replaced is used from then on."""

    _wiring: GraphModule

    def __init__(
        self, source: Source, plan: SplitRecord, parts: Mapping[str, nn.Module], *, compiled: bool
    ) -> None:
        super().__init__()
        graph, held = wire(source.graph_module, plan.parts)
        for name, value in (*parts.items(), *held.items()):
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)
        self.training = source.model.training
        # Outside the tables, so that the parts are the only children.
        # Given the parts themselves here, it would generate their code.
        vars(self)["_wiring"] = GraphModule(dict.fromkeys(parts, nn.Identity()) | held, graph)
        share_tables(self, self._wiring)
        self._caller = (_ExportedCaller if source.exported else _GraphCaller)(source, plan, compiled)
        self._gradients = plan.gradients and not compiled
        self._inputs_must_be_apart = compiled and plan.writes_inputs
        vars(self)["forward"] = _Forward(self)

    @property
    def graph(self) -> Graph:
        """The graph that calls the parts."""
        return self._wiring.graph

    def _run_parts(self, *args: Any, **kwargs: Any) -> Any:
        if self._inputs_must_be_apart:
            _require_apart(tensors_inside((args, kwargs)))
        share_tables(self, self._wiring)  # Again, since a copy of a GraphModule makes its own.
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._gradients):
            return self._wiring.forward(*args, **kwargs)


class _Forward:
    """A `forward` that shows the original's signature."""

    def __init__(self, split: SplitModule) -> None:
        self._split = split

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._split._caller.model.forward)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it."""
        return type(self).__call__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._split._caller(self._split, args, kwargs)


def _require_apart(tensors: list[Tensor]) -> None:
    keys = [storage_key(tensor) for tensor in tensors]
    if len(set(keys)) < len(keys):
        raise PlanError(
            "Two inputs share memory and the model writes to its inputs, which a back end with copies "
            "of them would get wrong. Clone them first."
        )


class _GraphCaller:
    """For a `GraphModule`, whose graph takes the call as it is."""

    def __init__(self, source: Source, plan: SplitRecord, compiled: bool) -> None:
        self.model = cast(GraphModule, source.model)
        self._mode_is_fixed = compiled and any(self.model.graph.find_nodes(op="call_module"))

    def __call__(self, split: SplitModule, args: Any, kwargs: Any) -> Any:
        if self._mode_is_fixed and split.training != self.model.training:
            raise _other_mode(split)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if guards := input_guards(self.model):
                guards(*placeholder_values(self.model, args, kwargs))
            return split._run_parts(*args, **kwargs)

        return call_with_hooks(self.model, forward, args, kwargs)


class _ExportedCaller:
    """For any other module, whose graph is right only for calls like the example."""

    def __init__(self, source: Source, plan: SplitRecord, compiled: bool) -> None:
        exported = cast(Exported, source.exported)
        self.model, self._example = source.model, without_values(source.call)
        self._digest, self._gradients, self._ignores_mode = plan.graph, plan.gradients, False
        self._writes_inputs = plan.writes_inputs
        self._is_stateful = bool(exported.assigned)
        placeholders = set(source.graph_module.graph.find_nodes(op="placeholder"))
        everything = (*exported.constants, *exported.state, *exported.inputs)
        self._positions = [number for number, node in enumerate(everything) if node in placeholders]
        # Nodes can be neither copied nor pickled, and running needs only their number.
        nameless: dict[str, Any] = {
            "constants": dict(enumerate(exported.constants.values())),
            "state": dict(enumerate(exported.state.values())),
        }
        self._exported = dataclasses.replace(exported, graph_module=None, inputs=(), **nameless)  # type: ignore[arg-type]

    def __call__(self, split: SplitModule, args: Any, kwargs: Any) -> Any:
        if split.training != self.model.training and not self._mode_is_irrelevant():
            raise _other_mode(split)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise PlanError("A split model has its dtypes built in: call it outside autocast.")
        if self._is_stateful and not self._exported.matches(self.model, *self._example):
            raise PlanError("The model's forward pass has changed attributes that its graph depends on.")

        def graph(*tensors: Tensor) -> Any:
            return split._run_parts(*(tensors[position] for position in self._positions))

        return self._exported.run(self.model, *self._like_example(args, kwargs), graph=graph)

    def _mode_is_irrelevant(self) -> bool:
        if not self._ignores_mode:
            other = twin(self.model).train(not self.model.training)
            with untapped():  # The caller may be `estimate`.
                digest = capture(other, self._example, gradients=self._gradients).digest()
            self._ignores_mode = digest == self._digest
        return self._ignores_mode

    def _like_example(self, args: Any, kwargs: Any) -> Call:
        """The call with the example's spelling and strides, if it differs in nothing else."""
        call = _respelt(self.model, (args, kwargs), self._example)
        given, planned = flatten(call), flatten(self._example)
        if given.structure != planned.structure:
            raise PlanError(
                "The arguments other than tensors, or which tensors are the same one, differ from those that "
                "the split was planned for. Make a plan for this call."
            )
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
        if (given.shape, given.dtype) != (planned.shape, planned.dtype):
            raise PlanError(
                f"The split was planned for {describe_input(f'input {number}', planned)}, "
                f"not {describe_input(f'input {number}', given)}. Make a plan for this call. {_DYNAMIC}"
            )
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
    """Move arguments between positions and names, and order the names, as in the example."""
    (args, kwargs), count = call, len(example[0])
    if len(args) != count:
        names = [
            p.name
            for p in inspect.signature(model.forward).parameters.values()
            if p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        if max(len(args), count) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)]):
            kwargs = dict(zip(names, args, strict=False)) | kwargs
            args = tuple(
                kwargs.pop(name) for name in list(itertools.takewhile(kwargs.__contains__, names[:count]))
            )
    return args, {name: kwargs[name] for name in example[1] if name in kwargs} | kwargs


def _other_mode(split: SplitModule) -> PlanError:
    planned, wanted = ("eval", "train") if split.training else ("train", "eval")
    return PlanError(
        f"The model was split in {planned} mode, and differs in {wanted} mode. "
        f"Call {wanted}() on it first, then split it."
    )
