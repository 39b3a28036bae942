"""The profile of a split model, from parts that interpret their nodes."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node

from torchtailor.passes.split.facts import profile_of, run_on_ghosts
from torchtailor.passes.split.interpreter import attribute, run_nodes
from torchtailor.passes.split.source import Source, placeholder_values
from torchtailor.passes.split.stitching import outer_nodes
from torchtailor.records.split import Part
from torchtailor.report.profile import Profile


def split_profile(source: Source, parts: Sequence[Part]) -> Profile:
    """With every part where the model is; `modules` has a row for each."""
    inputs = placeholder_values(source.graph_module, *source.graph_call())
    return profile_of(SplitModule(source, parts), (tuple(inputs), {}), source.home)


class _Holder(nn.Module):
    def __init__(self, root: GraphModule, nodes: Sequence[Node]) -> None:
        super().__init__()
        for node in nodes:
            if node.op in ("get_attr", "call_module"):
                held = attribute(root, node)
                is_buffer = isinstance(held, Tensor) and not isinstance(held, nn.Parameter)
                (self.register_buffer if is_buffer else self.__setattr__)(f"held_{node.name}", held)

    def fetch(self, node: Node) -> Any:
        return getattr(self, f"held_{node.name}")


class InterpretedPart(_Holder):
    def __init__(self, source: Source, part: Part, named: dict[str, Node]) -> None:
        nodes = [named[name] for name in part.nodes]
        super().__init__(source.graph_module, nodes)
        inputs, outputs = ([named[tensor.node] for tensor in side] for side in (part.inputs, part.outputs))
        # In a closure, since a trace looks through a module's lists for tensors.
        self.layout = lambda: (inputs, nodes, outputs, source.outcomes)

    def forward(self, *arguments: Any) -> list[Any]:
        inputs, nodes, outputs, outcomes = self.layout()
        values = dict(zip(inputs, arguments, strict=True))
        run = functools.partial(run_on_ghosts, fetch=self.fetch, outcomes=outcomes)
        return run_nodes(nodes, values, outputs, run)


class SplitModule(_Holder):
    """Named after what it stands for, which a profile shows."""

    def __init__(self, source: Source, parts: Sequence[Part]) -> None:
        root = source.graph_module
        named = {node.name: node for node in root.graph.nodes}
        outer = [node for node in outer_nodes(root.graph, parts) if node.op == "get_attr"]
        super().__init__(root, outer)
        for part in parts:
            self.add_module(part.name, InterpretedPart(source, part, named))
        last_readers = {tensor.node: part.name for part in parts for tensor in part.inputs}
        returned = {node.name for node in root.graph.output_node().all_input_nodes}
        placeholders = [node.name for node in root.graph.find_nodes(op="placeholder")]
        self.layout = lambda: (placeholders, outer, parts, last_readers, returned)

    def forward(self, *inputs: Any) -> None:
        placeholders, outer, parts, last_readers, returned = self.layout()
        values = dict(zip(placeholders, inputs, strict=True)) | {
            node.name: self.fetch(node) for node in outer
        }
        for part in parts:
            results = getattr(self, part.name)(*(values[tensor.node] for tensor in part.inputs))
            values.update(zip((tensor.node for tensor in part.outputs), results, strict=True))
            del results
            for tensor in part.inputs:
                if last_readers[tensor.node] == part.name and tensor.node not in returned:
                    del values[tensor.node]
