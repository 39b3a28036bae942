"""Dimensions whose size depends on values, such as the edges of a graph once its self-loops are removed.

Their example values get the largest size that they can have, so that the ops can be priced. A loop may cut
such a dimension, and then takes its size from the tensors at run time.
"""

from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Graph, Node

from torchtailor._torch.symbolic import upper_bound
from torchtailor.graph.calls import operands
from torchtailor.graph.examples import example_at
from torchtailor.ops.call import tensors_in
from torchtailor.ops.dimensions import Axis, Factor


def bound_sizes(graph: Graph) -> None:
    """Give such example values their largest size, if they have one, and note which dimensions are open."""
    storages: dict[int, UntypedStorage] = {}
    for node in graph.nodes:
        value: Any = node.meta.get("val")
        dims = (
            [d for d, n in enumerate(value.shape) if type(n) is not int] if isinstance(value, Tensor) else []
        )
        if dims and value.layout is torch.strided:
            sizes = (*value.shape, *value.stride(), value.storage_offset(), value.untyped_storage().nbytes())
            if None not in map(upper_bound, sizes):
                node.meta.update(val=example_at(value, upper_bound, storages), open=tuple(dims))


def open_dims(node: Node) -> tuple[int, ...]:
    dims: tuple[int, ...] = node.meta.get("open", ())
    return dims


def has_open_dims(node: Node) -> bool:
    return any(map(open_dims, (node, *node.all_input_nodes)))


def holds_at_any_size(node: Node, factor: Factor, *, is_view: bool) -> bool:
    """Whether a piece is computed alike whatever the open sizes are. A mean, for one, divides by its size."""
    if not has_open_dims(node):
        return True
    if len(tensors_in(node.meta["val"])) != 1:
        return False
    pairs = zip((*operands(node), node), (*factor.inputs, *factor.outputs), strict=True)
    axes = [(axis, open_dims(each)) for each, axis in pairs if isinstance(axis, Axis)]
    result = factor.outputs[0]
    cuts_them = all(dims == (axis.dim,) and axis == Axis(axis.dim, axis.size) for axis, dims in axes)
    is_closed = isinstance(result, Axis) or not open_dims(node)
    return cuts_them and is_closed and (factor.runner is None or factor.copies or is_view)
