"""The sizes that differ between the calls that one program serves. No strategy cuts along them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torchtailor._torch.symbolic import Formula, expression_of
from torchtailor.graph.calls import operands
from torchtailor.graph.template import is_size
from torchtailor.ops.call import tensors_in
from torchtailor.ops.dimensions import Axis, Factor
from torchtailor.passes.shard.capture import PRODUCTS, ShardGraph, is_lender, name_of

ORIGINAL = "symbolic"
"""In the `meta` of a node of a specialised template: the node that has the symbols."""
_SAME_AT_ANY_SIZE = PRODUCTS | {"aten.embedding"}


def varying_dims(node: Node) -> list[frozenset[int]]:
    """Return the dimensions that vary, for each tensor of a node's value."""
    values = tensors_in(node.meta.get(ORIGINAL, node).meta.get("val")) if ORIGINAL in node.meta else ()
    return [
        frozenset(dim for dim, size in enumerate(value.shape) if expression_of(size).free_symbols)
        for value in values
    ]


def takes_sizes(node: Node) -> bool:
    return ORIGINAL in node.meta and any(map(is_size, node.meta[ORIGINAL].all_input_nodes))


def variation_of(node: Node) -> Hashable:
    """Return a key that is equal for ops that vary alike, and `None` for one that does not vary."""
    if ORIGINAL not in node.meta:
        return None
    dims = tuple(tuple(varying_dims(each)) for each in (node, *operands(node)))
    return (dims, takes_sizes(node)) if takes_sizes(node) or any(map(any, dims)) else None


def holds_at_any_size(node: Node, factor: Factor, source: ShardGraph) -> bool:
    """Whether a cut is right whatever the varying sizes are."""
    if variation_of(node) is None:
        return True
    dims = [each for value in (*source.operands[node], node) for each in varying_dims(value)]
    places = zip((*factor.inputs, *factor.outputs), dims, strict=True)
    if any(isinstance(axis, Axis) and axis.dim in varying for axis, varying in places):
        return False
    # Other rules may build a size into their function, as that of a mean does.
    is_factory = all(is_lender(node, position) for position in range(len(source.operands[node])))
    is_view = bool(source.effects.bases(node)) and not source.effects.writes(node)
    return factor.runner is None or is_factory or is_view or name_of(node) in _SAME_AT_ANY_SIZE


class LiveSizes:
    """The values of a template's symbols in the call that is running, which its program reads."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}

    def example(self, node: Node) -> Callable[[], Tensor]:
        """Return a function that gives the node's whole value on `meta`, as it is in this call."""
        value = node.meta[ORIGINAL].meta["val"]
        shape, strides = Formula.of_sizes(value.shape), Formula.of_sizes(value.stride())
        return lambda: torch.empty_strided(shape(self.values), strides(self.values), device="meta")

    def on_operands(
        self, node: Node, function_for: Callable[[tuple[int, ...]], Callable[..., Any]]
    ) -> Callable[..., Any]:
        """Return an op as a function of its tensors. `function_for` takes the whole shape of its result."""
        original: Node = node.meta[ORIGINAL]
        arguments = original.args, original.kwargs
        are_sizes = list(map(is_size, operands(original)))
        sizes = Formula.of_sizes([each.meta["val"] for each in operands(original) if is_size(each)])
        results: Sequence[Tensor] = tensors_in(original.meta.get("val"))
        shape = Formula.of_sizes(results[0].shape if results else ())

        def run(*tensors: Any) -> Any:
            sources = iter(tensors), iter(sizes(self.values))
            filling = (next(sources[is_a_size]) for is_a_size in are_sizes)
            filled: Any = map_arg(arguments, lambda _: next(filling))
            return function_for(shape(self.values))(*filled[0], **filled[1])

        return run
