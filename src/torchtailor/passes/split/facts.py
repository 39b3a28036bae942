"""What each node yields and costs, from one run of the graph on ghosts."""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from torchtailor._torch.dispatch import current_handler
from torchtailor.errors import TraceError
from torchtailor.graph.state import model_tensors
from torchtailor.hardware.devices import DeviceLike
from torchtailor.passes.real_run import Call
from torchtailor.passes.split.example import without_values
from torchtailor.passes.split.interpreter import attribute, run_node, run_nodes
from torchtailor.passes.split.source import Source, placeholder_values
from torchtailor.passes.twin import twin, wrap_forward
from torchtailor.profiling.estimate import estimate
from torchtailor.report.profile import Profile


class Layout(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


class Fact(NamedTuple):
    value: Any
    """With a `Layout` for each tensor in it."""
    flops: int = 0
    seconds: float = 0.0
    allocated: int = 0
    """Bytes of new memory in its value."""
    highest: int = 0
    """The most new memory while it runs."""
    weights: int = 0
    """Bytes that it reads from the module."""

    @property
    def is_tensor(self) -> bool:
        return type(self.value) is Layout


Facts = dict[Node, Fact]


def layouts_in(value: Any) -> list[Layout]:
    if type(value) is Layout:
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return [layout for item in items for layout in layouts_in(item)]


def observe(source: Source, device: DeviceLike = None) -> tuple[Facts, Profile]:
    """The facts of every node but the output, and the graph's profile."""
    facts: Facts = {}
    observed = twin(source.graph_module)
    wrap_forward(observed, functools.partial(_run_graph, facts))
    return facts, profile_of(observed, source.graph_call(), device)


def profile_of(model: nn.Module, call: Call, device: DeviceLike) -> Profile:
    """A trace computes with small inputs' values, which is slow, so it gets them only if it misses them."""
    with contextlib.suppress(TraceError):
        if not (profile := estimate(model, *without_values(call), device=device)).assumptions:
            return profile
    return estimate(model, *call, device=device)


def _run_graph(facts: Facts, root: Any, _: Any, args: Any, kwargs: Any) -> list[Any]:
    recorder: Any = current_handler()
    graph, ops, events = root.graph, recorder.ops, recorder.ledger.events
    fetch = functools.partial(attribute, root)

    def run(node: Node, values: dict[Node, Any]) -> Any:
        first_op, first_event = len(ops), len(events)
        value = run_node(node, values, fetch)
        flops, seconds = 0, 0.0
        for op in ops[first_op:]:
            flops += op.facts.counts.flops
            seconds += op.facts.time.seconds
        levels = list(itertools.accumulate((change for _, change in events[first_event:]), initial=0))
        weights = _weight_bytes(fetch(node)) if node.op in ("get_attr", "call_module") else 0
        facts[node] = Fact(_described(value), flops, seconds, levels[-1], max(levels), weights)
        return value

    values = dict(
        zip(graph.find_nodes(op="placeholder"), placeholder_values(root, args, kwargs), strict=True)
    )
    facts.update((node, Fact(_described(value))) for node, value in values.items())
    nodes = [n for n in graph.nodes if n.op not in ("placeholder", "output")]
    return run_nodes(nodes, values, graph.output_node().all_input_nodes, run)


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided:
            return "an irregular tensor"  # No back end takes one, so it is treated as a tuple is.
        return Layout(tuple(value.shape), value.stride(), value.dtype, value.nbytes)
    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items()}
    is_sequence = isinstance(value, (list, tuple)) and not isinstance(value, torch.Size)
    return [_described(item) for item in value] if is_sequence else value


def _weight_bytes(held: Any) -> int:
    tensors = model_tensors(held).values() if isinstance(held, nn.Module) else [held]
    return sum({id(t): t.numel() * t.element_size() for t in tensors if isinstance(t, Tensor)}.values())
