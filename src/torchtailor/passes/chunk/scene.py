"""A graph, with what the search and the executor need to know of its values."""

import functools
import hashlib
import operator
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from torchtailor._torch.export import storage_key
from torchtailor._torch.schema import Op
from torchtailor.graph.flow import Propagator
from torchtailor.ops.call import tensors_in


class Scene:
    def __init__(self, graph: Graph, root: Any = None, barriers: Collection[Node] = ()) -> None:
        """`root` holds what the graph's `get_attr` nodes read. No region may contain a barrier."""
        self.root: Any = root or types.SimpleNamespace(graph=graph)
        self.placeholders: list[Node] = list(graph.find_nodes(op="placeholder"))
        self.nodes: list[Node] = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        self.output: Node = graph.output_node()
        self.barriers = {*barriers, *(node for node in self.nodes if not _is_static(node))}
        self.source: dict[Node, Node] = {}
        """For a view or a write in place, the argument whose memory it is."""
        self.nbytes: dict[Node, int] = {}
        """For the other nodes, the memory that they make."""

    def read_storages(self) -> "Scene":
        """Fill in `source` and `nbytes` from the example values."""
        storages = {node: _storages(node) for node in (*self.placeholders, *self.nodes)}
        for node in self.nodes:
            shared = (arg for arg in node.all_input_nodes if storages[arg].keys() & storages[node].keys())
            if source := next(shared, None):
                self.source[node] = source
            else:
                self.nbytes[node] = sum(storages[node].values())
        return self

    @functools.cached_property
    def propagator(self) -> Propagator:
        return Propagator(self.root)

    @functools.cached_property
    def digest(self) -> str:
        """Equal for graphs that compute alike, whatever their device and their unused inputs."""
        numbers = {node: index for index, node in enumerate(self.nodes)}

        def describe(value: Any) -> Any:
            if isinstance(value, Node):
                return numbers.setdefault(value, len(numbers)), tuple(map(_layout, values_of(value)))
            return "device" if isinstance(value, torch.device) else value

        steps = [
            (
                str(node.target) if isinstance(node.target, Op) else node.op,
                map_aggregate((node, node.args, node.kwargs), describe),
            )
            for node in self.nodes
        ]
        results = sorted(numbers[node] for node in self.output.all_input_nodes if node.op != "placeholder")
        return hashlib.sha256(repr((steps, results)).encode()).hexdigest()[:16]


def values_of(node: Node) -> list[Tensor]:
    return tensors_in(node.meta.get("val"))


def dense_bytes(node: Node) -> int:
    return sum(value.numel() * value.element_size() for value in values_of(node))


def dense_strides(shape: tuple[int, ...], like: Tensor) -> list[int]:
    """Strides without gaps or overlaps, with the dimensions in the same order as `like` has them."""
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (like.stride(dim), like.shape[dim] > 1, -dim)):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return strides


def _layout(value: Tensor) -> str:
    return f"{tuple(value.shape)}{value.dtype}"


def _is_static(node: Node) -> bool:
    """Whether it is a plain op, all of whose sizes are known."""
    is_plain = isinstance(node.target, Op) or node.target is operator.getitem
    groups = [values_of(each) for each in (node, *node.all_input_nodes)]
    return (
        is_plain
        and all(groups)
        and all(
            value.layout is torch.strided and all(type(n) is int for n in value.shape)
            for values in groups
            for value in values
        )
    )


def _storages(node: Node) -> dict[int, int]:
    dense = (value for value in values_of(node) if value.layout is torch.strided)
    sizes = {storage_key(value): value.untyped_storage().nbytes() for value in dense}
    return {key: size if type(size) is int else 0 for key, size in sizes.items()}
