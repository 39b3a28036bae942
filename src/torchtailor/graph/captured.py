"""The one form in which passes hold a graph: its nodes, and the analyses of them, each made on first use."""

import functools
import operator
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torchtailor._torch.export import storage_key
from torchtailor._torch.schema import Op
from torchtailor.graph.digests import chunk_v1
from torchtailor.graph.effects import Effects
from torchtailor.graph.export import Exported
from torchtailor.graph.flow import Propagator
from torchtailor.ops.call import tensors_in


class CapturedGraph:
    """An FX graph with its effects, storages and digest. A pass derives a class that adds what only it needs.

    Rewrite the graph first: no analysis notices a later change. Storages, barriers, cuts and the digest need
    example values on the nodes. `graph.costs.meter` prices the nodes, and `graph.codegen` runs them.
    """

    def __init__(self, graph: GraphModule | Graph, exported: Exported | None = None) -> None:
        self.root: Any = types.SimpleNamespace(graph=graph) if isinstance(graph, Graph) else graph
        """What the `get_attr` nodes read: the `GraphModule`, if there is one."""
        self.fx: Graph = self.root.graph
        self.exported = exported
        """How a model's state and arguments become the graph's inputs, if it comes from `export`."""
        self.placeholders: list[Node] = list(self.fx.find_nodes(op="placeholder"))
        self.nodes: list[Node] = [node for node in self.fx.nodes if node.op not in ("placeholder", "output")]
        self.output: Node = self.fx.output_node()

    @functools.cached_property
    def position(self) -> dict[Node, int]:
        """The index of each node in the graph, counting the placeholders."""
        return {node: index for index, node in enumerate(self.fx.nodes)}

    @functools.cached_property
    def effects(self) -> Effects:
        return Effects(self.root)

    @functools.cached_property
    def propagator(self) -> Propagator:
        return Propagator(self.root, self.effects)

    @functools.cached_property
    def digest(self) -> str:
        """A text that is equal for graphs that compute alike, whatever their device and unused inputs."""
        return chunk_v1(self.fx)

    @functools.cached_property
    def barriers(self) -> set[Node]:
        """The nodes that cannot be cut or priced: all but plain ops on dense tensors of known sizes."""
        return {node for node in self.nodes if not _is_static(node)}

    @functools.cached_property
    def base(self) -> dict[Node, Node]:
        """Map each view or write in place to the argument whose memory it shares."""
        storages = {node: _storages(node).keys() for node in (*self.placeholders, *self.nodes)}
        pairs = ((node, arg) for node in self.nodes for arg in reversed(node.all_input_nodes))
        return {node: arg for node, arg in pairs if storages[arg] & storages[node]}

    @functools.cached_property
    def nbytes(self) -> dict[Node, int]:
        """Map each node that has no `base` to the bytes that it allocates."""
        return {node: sum(_storages(node).values()) for node in self.nodes if node not in self.base}


def values_of(node: Node) -> list[Tensor]:
    """List the tensors in a node's example value."""
    return tensors_in(node.meta.get("val"))


def dense_bytes(node: Node) -> int:
    return sum(value.numel() * value.element_size() for value in values_of(node))


def dense_strides(shape: tuple[int, ...], like: Tensor) -> list[int]:
    """Strides without gaps or overlaps, with the dimensions in the same order as `like` has them."""
    return strides_in_order(shape, order_of(like.shape, like.stride()))


def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """List the dimensions from the innermost in memory to the outermost."""
    return tuple(sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] > 1, -dim)))


def strides_in_order(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return strides


def _is_static(node: Node) -> bool:
    """Whether the node is a plain op, all of whose sizes are known."""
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
