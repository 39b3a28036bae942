"""Frees the source of a scatter from the ops that only borrow its shape or dtype, so that it can be cut.

Message passing is written `src.new_zeros(size).scatter_add_(0, index.expand_as(src), src)`. The zeros must
exist before a loop over the edges starts, and `src` only within it.
"""

import torch
from torch.fx import Graph

from torchtailor.graph.calls import call_of, operands
from torchtailor.graph.open_sizes import open_dims
from torchtailor.ops.dimensions import factors

aten = torch.ops.aten
_FACTORIES = {
    aten.new_zeros.default: aten.zeros.default,
    aten.new_ones.default: aten.ones.default,
    aten.new_full.default: aten.full.default,
}


def stop_borrowing(graph: Graph, device: torch.device) -> None:
    """Respell those ops in place. Every node keeps its position and its value."""
    for node in graph.nodes:
        if node.target not in (*_FACTORIES, aten.expand_as.default):
            continue
        lender, value = operands(node)[-1], node.meta["val"]
        calls = filter(None, map(call_of, lender.users))
        if not any(factor.copies for call in calls for factor in factors(call, copying=True)):
            continue
        if node.target is aten.expand_as.default:
            source = operands(node)[0]
            sizes = [-1 if dim in open_dims(node) else size for dim, size in enumerate(value.shape)]
            if not open_dims(node) or (
                open_dims(source) == open_dims(node) and source.meta["val"].ndim == len(sizes)
            ):
                node.target, node.args = aten.expand.default, (source, sizes)
        elif device.type == "cpu" or not lender.meta["val"].is_cpu:
            node.target, node.args = _FACTORIES[node.target], node.args[1:]
            node.kwargs = {**node.kwargs, "dtype": value.dtype, "device": node.kwargs.get("device") or device}
