"""Building the parts' graphs, and the graph that calls them, from a plan's records."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from torchtailor._torch.portable import PortableGraphModule
from torchtailor._torch.splitting import copy_calling_convention
from torchtailor.passes.split.interpreter import attribute
from torchtailor.records.split import Part


def extract(
    root: GraphModule, inputs: Iterable[Node], nodes: Iterable[Node], outputs: Iterable[Node]
) -> GraphModule:
    """A module that takes `inputs`, runs `nodes` on the root's own weights, and returns a tuple."""
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return PortableGraphModule(root, graph)


def outer_nodes(graph: Graph, parts: Sequence[Part]) -> list[Node]:
    """What runs outside the parts: items of arguments, written weights, and what is only returned."""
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


def wire(root: GraphModule, parts: Sequence[Part]) -> tuple[Graph, dict[str, Any]]:
    """The graph that calls the parts in order, and the attributes that it reads besides them."""
    graph, held = Graph(), {}
    copy_calling_convention(root.graph, graph)
    values = {node.name: graph.node_copy(node) for node in root.graph.find_nodes(op="placeholder")}
    outer = outer_nodes(root.graph, parts)
    for node in outer:
        if node.op == "get_attr":
            held[f"held_{node.name}"] = attribute(root, node)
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
    for node in (*outer, root.graph.output_node()):
        if node.name not in values:
            values[node.name] = graph.node_copy(node, lambda argument: values[argument.name])
    return graph, held


def write_back(original: Tensor, changed: Tensor) -> None:
    """Bring home what a part wrote to its copy of an input."""
    if changed is not original:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not isinstance(original, nn.Parameter)):
            original.copy_(changed)
