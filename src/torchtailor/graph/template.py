"""A graph with symbolic sizes, from which one for given sizes is made without running the model's Python."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from torchtailor._torch.symbolic import Expression, Symbolic, as_value, conditions_on, evaluate, expression_of
from torchtailor.graph.examples import example_at
from torchtailor.graph.export import ExportError

aten = torch.ops.aten
_CHECKS_OF_SIZES = ("aten._assert_scalar", "aten.sym_constrain_range")


class Template:
    """Takes over a graph from `export(dynamic=True)`.

    `static` is the same call's plain export, and `spare` are the placeholders that only lent their symbols.
    """

    def __init__(self, graph: Graph, static: Graph, spare: Sequence[Node] = ()) -> None:
        if any(node.op == "get_attr" for node in graph.nodes):
            raise ExportError("it has a region with a graph of its own")
        _drop_whole_slices(graph, static)
        self.nodes = [node for node in graph.nodes if node not in spare and not _is_about_sizes(node)]
        examples = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
        self.conditions = conditions_on(
            size for value in examples if value is not None for size in value.shape
        )

    def specialised(self, sizes: "Sizes") -> Graph:
        """The graph that a static export would give, with example values on `meta`."""
        graph, copies, storages = Graph(), dict[Node, Node](), dict[int, UntypedStorage]()

        def example(value: Any) -> Any:
            return example_at(value, sizes.of, storages) if isinstance(value, Tensor) else sizes.of(value)

        for node in self.nodes:
            args, kwargs = map_arg(
                (node.args, node.kwargs),
                lambda arg: sizes.of(arg.meta["val"]) if is_size(arg) else copies[arg],
            )
            copy = copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
            copy.meta.update(node.meta, val=map_aggregate(node.meta.get("val"), example))
        return graph


def _is_about_sizes(node: Node) -> bool:
    return is_size(node) or str(node.target).startswith(_CHECKS_OF_SIZES)


def _drop_whole_slices(graph: Graph, static: Graph) -> None:
    """Spell indexing as `static` does. With known sizes, torch leaves out a `:`, or makes it an alias."""
    expected = [node for node in static.nodes if node.op == "call_function"][::-1]
    for node in [node for node in graph.nodes if node.op == "call_function" and not _is_about_sizes(node)]:
        if is_whole_slice(node) and not (expected and is_whole_slice(expected[-1])):
            if not (expected and expected[-1].target is aten.alias.default):
                node.replace_all_uses_with(node.all_input_nodes[0])
                graph.erase_node(node)
                continue
            node.target, node.args = aten.alias.default, node.args[:1]
        del expected[-1:]


def is_whole_slice(node: Node) -> bool:
    return node.target is aten.slice.Tensor and node.args[2:] in ((), (0, sys.maxsize))


def is_size(node: Node) -> bool:
    """Whether the node computes with sizes alone."""
    return node.op == "call_function" and isinstance(node.meta.get("val"), (*Symbolic, int, float, bool))


class UnknownSizeError(LookupError):
    """A size depends on values, as that of `nonzero` does."""


class Sizes:
    """The values of a template's symbols in one call, as far as they are known."""

    def __init__(self, template: Template, values: Mapping[Any, Any] | None = None) -> None:
        self._values = dict(values or {})
        self._known: dict[Expression, Any] = {}
        self._open: list[tuple[Expression, Any]] = [(condition, True) for condition in template.conditions]

    def learn(self, examples: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
        """Take in the tensors that stand for these example values, and say if the template still holds."""
        for example, tensor in zip(examples, tensors, strict=True):
            if (example.dim(), example.dtype) != (tensor.dim(), tensor.dtype):
                return False
            pairs = zip((*example.shape, *example.stride()), (*tensor.shape, *tensor.stride()), strict=True)
            for symbolic, size in pairs:
                expression = expression_of(symbolic)
                if expression.is_Symbol and expression not in self._values:
                    self._values[expression] = as_value(size)
                else:
                    self._open.append((expression, size))
        found = [(expression, wanted, self._value(expression)) for expression, wanted in self._open]
        self._open = [(expression, wanted) for expression, wanted, value in found if value is None]
        return all(value is None or value == wanted for _, wanted, value in found)

    @property
    def are_complete(self) -> bool:
        return not self._open

    def of(self, size: Any) -> Any:
        if not isinstance(size, Symbolic):
            return size
        if (value := self._value(expression_of(size))) is None:
            raise UnknownSizeError(size)
        return value

    def _value(self, expression: Expression) -> Any:
        if self._known.get(expression) is None:
            self._known[expression] = evaluate(expression, self._values)
        return self._known[expression]
