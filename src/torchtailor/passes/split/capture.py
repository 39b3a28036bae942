"""Captures a module, an `ExportedProgram` or a `GraphModule` as one graph whose weights are attributes."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from torchtailor._torch.dynamo import concrete, outside_compilation
from torchtailor._torch.splitting import drop_export_checks, generate_code, own_graph
from torchtailor._torch.symbolic import Symbolic
from torchtailor.graph.captured import CapturedGraph
from torchtailor.graph.digests import split_v1
from torchtailor.graph.export import Exported, ExportError, export
from torchtailor.passes.split.sizes import read_sizes_from_tensors, sizes_passed
from torchtailor.profiling.step import Call, make_step
from torchtailor.state.replicas import replicate
from torchtailor.state.rng import rng_kept
from torchtailor.state.structure import Constant, flatten, references_in


class ModelGraph(CapturedGraph):
    """The graph of a module, an `ExportedProgram` or a `GraphModule`, with the call that it was made for."""

    root: GraphModule

    def __init__(self, model: nn.Module, call: Call, graph: GraphModule, exported: Exported | None) -> None:
        """`model` is a replica of the user's. `exported` is `None` where the model is the graph."""
        super().__init__(graph, exported)
        self.model, self.call = model, call
        self.outcomes: dict[str, Any] = {}
        """By name, what the nodes gave in a real run, without the values. Empty unless one was needed."""

    def graph_call(self) -> Call:
        """Return the arguments that the graph takes for the example call."""
        if self.exported is None:
            return self.call
        state = [slot for slot in self.exported.state.values() if slot in self.exported.assigned]
        return (*(slot.table(self.model)[slot.attribute] for slot in state), *flatten(self.call).tensors), {}

    @property
    def home(self) -> torch.device:
        """The model's device, on which the parts that no accelerator takes run."""
        tensors = (*self.model.parameters(), *self.model.buffers(), *flatten(self.call).tensors)
        return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))

    @functools.cached_property
    def digest(self) -> str:
        return split_v1(self.fx)


def as_module(model: Any) -> Any:
    return model.module() if isinstance(model, ExportedProgram) else model


def call_for(model: Any, args: Any, kwargs: Any) -> Call:
    """Check the example arguments, and return them. An `ExportedProgram` that is given none has its own."""
    if isinstance(model, ExportedProgram):
        if isinstance(args, tuple) and not args and not kwargs and model.example_inputs:
            args, kwargs = model.example_inputs
        model = model.graph_module
    if isinstance(model, GraphModule) and type(args) in (tuple, list):  # perhaps from Dynamo
        args = type(args)(map(concrete, args))
    step = make_step(model, args, kwargs)
    return step.args, step.kwargs


def capture(
    model: nn.Module, call: Call, *, gradients: bool, dynamic: Sequence[Sequence[int]] = ()
) -> ModelGraph:
    """Capture the model in its present mode. With `gradients`, the graph keeps its `no_grad` regions.

    `dynamic` has, for each tensor of the call, the dimensions to leave symbolic.
    """
    generate_code(model)
    model = replicate(model)
    if isinstance(model, GraphModule):
        drop_export_checks(model)
        if sizes_passed(model.graph):
            read_sizes_from_tensors(own_graph(model))
        return ModelGraph(model, call, model, None)
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), without_autocast():
        exported = _export(model, call, dynamic)
    _attach_weights(exported, model)
    return ModelGraph(model, call, exported.graph_module, exported)


def _export(model: nn.Module, call: Call, dynamic: Sequence[Sequence[int]]) -> Exported:
    with rng_kept() as rng, outside_compilation():
        exported = export(model, *call, dynamic=dynamic)
        if rng.has_moved():
            raise ExportError(
                f"Cannot split {type(model).__name__}: it draws from Python's or NumPy's generator, and a "
                "graph would keep one outcome. Draw with torch, or call eval() if only training draws."
            )
    if (dynamic and exported.assigned) or _returns_symbols(exported):
        raise ExportError(
            f"Cannot split {type(model).__name__}: it returns or keeps a Python number that depends on its "
            "inputs, and a graph gives only tensors."
        )
    return exported


def _returns_symbols(exported: Exported) -> bool:
    values = (each.value for each in references_in(exported.result) if isinstance(each, Constant))
    return any(
        isinstance(item, Symbolic)
        for value in values
        for item in (value if isinstance(value, torch.Size) else (value,))
    )


def placeholder_values(graph_module: GraphModule, args: Any, kwargs: Any) -> list[Any]:
    """Bind a call as the graph's own `forward` would, and return one value for each placeholder."""
    bound = inspect.signature(type(graph_module).forward).bind(graph_module, *args, **kwargs)
    bound.apply_defaults()
    return list(graph_module.graph.process_inputs(*list(bound.arguments.values())[1:]))


def without_autocast() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack


def _attach_weights(exported: Exported, model: nn.Module) -> None:
    """Turn placeholders into `get_attr` nodes, but for what the model replaces on each call."""
    graph_module = exported.graph_module
    weights = dict(exported.constants)
    for node, slot in exported.state.items():
        if slot not in exported.assigned:
            weights[node] = slot.table(model)[slot.attribute]
    last = graph_module.graph.find_nodes(op="placeholder")[-1] if weights else None
    for node, tensor in weights.items():
        setattr(graph_module, node.name, tensor)
        with graph_module.graph.inserting_after(last):
            last = attribute = graph_module.graph.create_node("get_attr", node.name, name=f"{node.name}_")
        attribute.meta = node.meta
        node.replace_all_uses_with(attribute)
    for node in weights:
        graph_module.graph.erase_node(node)
    graph_module.recompile()
