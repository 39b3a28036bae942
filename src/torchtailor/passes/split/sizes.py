"""The sizes that a graph leaves dynamic, and which inputs it is therefore right for."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchtailor._torch.dynamo import example_of
from torchtailor._torch.symbolic import as_value, conditions_on, evaluate, expression_of

Shapes = tuple[tuple[int, ...], ...]


def shapes_of(tensors: Iterable[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def dynamic_dims(node: Node) -> tuple[int, ...]:
    """Return the dimensions of a node's tensor whose sizes are symbolic."""
    value = example_of(node)
    shape = value.shape if isinstance(value, Tensor) and not value.is_nested else ()
    return tuple(dim for dim, size in enumerate(shape) if not expression_of(size).is_number)


class SizeRange:
    """The input shapes for which an export holds, read from its placeholders."""

    def __init__(self, placeholders: Iterable[Node]) -> None:
        shapes = [example_of(node).shape for node in placeholders]
        self._shapes = [list(map(expression_of, shape)) for shape in shapes]
        self._conditions = conditions_on(size for shape in shapes for size in shape)
        self.admits = functools.lru_cache(maxsize=256)(self._admits)

    def _admits(self, shapes: Shapes, small_too: bool = False) -> bool:
        """Export assumes that a dynamic size is at least 2. With `small_too`, 1 passes for 2."""
        if list(map(len, shapes)) != list(map(len, self._shapes)):
            return False
        pairs = [pair for both in zip(self._shapes, shapes, strict=True) for pair in zip(*both, strict=True)]
        values = {size: as_value(given) for size, given in pairs if size.is_Symbol}
        if any(evaluate(size, values) != given for size, given in pairs):
            return False
        raised = {size: as_value(2) if small_too and given == 1 else given for size, given in values.items()}
        return all(
            evaluate(condition, values) is not False or evaluate(condition, raised)
            for condition in self._conditions
        )


def sizes_passed(graph: Graph) -> dict[Node, tuple[Node, int]]:
    """Map each size that the graph takes as a number, as Dynamo's graphs do, to a tensor's dimension."""
    placeholders: Sequence[Any] = graph.find_nodes(op="placeholder")
    homes = {
        expression_of(example_of(node).shape[dim]): (node, dim)
        for node in reversed(placeholders)
        for dim in dynamic_dims(node)
    }
    numbers = (node for node in placeholders if isinstance(example_of(node), torch.SymInt) and node.users)
    return {node: home for node in numbers if (home := homes.get(expression_of(example_of(node))))}


def read_sizes_from_tensors(graph: Graph) -> None:
    """Have the graph ask its tensors for such sizes, since only tensors reach an accelerator."""
    for number, home in sizes_passed(graph).items():
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            size = graph.call_function(torch.ops.aten.sym_size.int, home)
        size.meta["val"] = example_of(number)
        number.replace_all_uses_with(size)
