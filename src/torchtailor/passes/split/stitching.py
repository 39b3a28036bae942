"""Building the parts' graphs, and the graph that calls them, from a plan's records."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from torchtailor._torch.portable import PortableGraphModule
from torchtailor._torch.splitting import copy_calling_convention
from torchtailor.graph.calls import attribute_of
from torchtailor.records.split import Part


class Cut(NamedTuple):
    """What a plan says of one graph."""

    parts: tuple[Part, ...]
    graph: str
    gradients: bool
    writes_inputs: bool
    device: str | None = None
    is_fragment: bool = False
    """Whether the graph is one of several, with Python around it."""


def part_modules(root: nn.Module, graph: Graph, parts: Sequence[Part]) -> dict[str, GraphModule]:
    """Build each part as a module that runs on the root's own weights and returns a tuple."""
    named = {node.name: node for node in graph.nodes}
    return {part.name: PortableGraphModule(root, _extracted(part, named)) for part in parts}


def _extracted(part: Part, named: dict[str, Node]) -> Graph:
    graph, copies = Graph(), dict[str, Node]()
    for name in (tensor.node for tensor in part.inputs):
        copies[name] = graph.placeholder(name)
        copies[name].meta = dict(named[name].meta)
    for name in part.nodes:
        copies[name] = graph.node_copy(named[name], lambda argument: copies[argument.name])
    graph.output(tuple(copies[name] for name in (*(tensor.node for tensor in part.outputs), *part.written)))
    return graph


def outer_nodes(graph: Graph, parts: Sequence[Part]) -> list[Node]:
    """List what runs outside the parts: items of arguments, written weights, and what is only returned."""
    made = {tensor.node for part in parts for tensor in part.outputs}
    needed = {tensor.node for part in parts for tensor in part.inputs}
    found = []
    for node in reversed(graph.nodes):
        if node.op == "output" or (
            node.name in needed and node.name not in made and node.op != "placeholder"
        ):
            needed.update(argument.name for argument in node.all_input_nodes)
            found.append(node)
    return found[:0:-1]


def wire(root: nn.Module, whole: Graph, parts: Sequence[Part]) -> tuple[Graph, dict[str, Any]]:
    """Build the graph that calls the parts in order, and find the attributes that it reads besides them."""
    graph, held = Graph(), {}
    copy_calling_convention(whole, graph)
    values = {node.name: graph.node_copy(node) for node in whole.find_nodes(op="placeholder")}
    outer = outer_nodes(whole, parts)
    for node in outer:
        if node.op == "get_attr":
            held[f"held_{node.name}"] = attribute_of(root, node)
            values[node.name] = graph.create_node("get_attr", f"held_{node.name}", name=node.name)
        elif all(argument.name in values for argument in node.all_input_nodes):
            values[node.name] = graph.node_copy(node, lambda argument: values[argument.name])
    for part in parts:
        results = graph.create_node("call_module", part.name, tuple(values[t.node] for t in part.inputs))
        for number, name in enumerate((*(tensor.node for tensor in part.outputs), *part.written)):
            item = graph.create_node("call_function", operator.getitem, (results, number), name=name)
            if number < len(part.outputs):
                values[name] = item
            else:
                graph.call_function(write_back, (values[name], item))
    for node in (*outer, whole.output_node()):
        if node.name not in values:
            values[node.name] = graph.node_copy(node, lambda argument: values[argument.name])
    return graph, held


def write_back(original: Tensor, changed: Tensor) -> None:
    """Bring home what a part wrote to its copy of an input."""
    if changed is not original:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not isinstance(original, nn.Parameter)):
            original.copy_(changed)
