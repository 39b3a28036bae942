"""Which nodes the user means: those that the back end takes, those to exclude and those to keep together."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupport, OperatorSupportBase
from torch.fx.passes.shape_prop import TensorMetadata

from torchtailor._torch.schema import Op, OpPacket, op_name
from torchtailor.errors import InputError
from torchtailor.graph.origin import module_path, origin
from torchtailor.passes.split.capture import ModelGraph
from torchtailor.passes.split.facts import Facts
from torchtailor.units import suggestion

Supports = Callable[[Node], bool] | Iterable[Any] | OperatorSupportBase | None


class Names:
    """The ways in which a node's op can be spelt."""

    def __init__(self, captured: ModelGraph, path: str = "") -> None:
        """`path` is the name of the graph's module in the user's model."""
        self._path = path
        self.modules = dict(captured.model.named_modules(remove_duplicate=False))
        self._is_exported = captured.exported is not None
        self._spellings: dict[Hashable, frozenset[Hashable]] = {}

    def op(self, node: Node) -> str:
        """Return a node's op by name, like `aten.linear`, `Linear` or `add`."""
        target = self._target(node)
        return op_name(target) if isinstance(target, Op) else getattr(target, "__name__", str(target))

    def module(self, node: Node) -> str:
        """Return the name of the innermost module that a node runs in."""
        return self.qualified(module_path(node))

    def qualified(self, path: str) -> str:
        return ".".join(filter(None, (self._path, path)))

    def is_one_of(self, node: Node, ops: frozenset[Hashable]) -> bool:
        target = self._target(node)
        if target not in self._spellings:
            self._spellings[target] = _spellings(target)
        if not self._spellings[target].isdisjoint(ops):
            return True
        # Export dissolves `nn.Linear` into the ops that it calls.
        owner = type(self.modules[module_path(node)]) if self._is_exported else node.meta.get("module_class")
        return owner in ops

    def _target(self, node: Node) -> Any:
        return type(self.modules[str(node.target)]) if node.op == "call_module" else node.target


def _spellings(target: Any) -> frozenset[Hashable]:
    if not isinstance(target, Op):
        name = getattr(target, "__name__", target)
        return frozenset({target, name, f"aten.{name}"})
    name = op_name(target)
    short = name.partition(".")[2]
    return frozenset({target, target.overloadpacket, str(target), name, short, ("function", short)})


def _op_set(ops: Iterable[Any], option: str) -> frozenset[Hashable]:
    keys: set[Hashable] = set()
    for op in ops:
        if isinstance(op, str):
            keys.add(op.removeprefix("torch.ops.").replace("::", "."))
        elif isinstance(op, (Op, OpPacket, type)):
            keys.add(op)
        elif callable(op) and not isinstance(op, nn.Module):
            # `torch.relu` also stands for the ATen op that export makes of it.
            keys |= {op, ("function", getattr(op, "__name__", ""))}
        else:
            raise InputError(f"{option} takes ops, names, functions and module classes, not {op!r:.60}.")
    return frozenset(keys)


def as_op(name: str) -> str:
    """Read a bare `relu` as the op, though a graph names its first such node so too."""
    return f"aten.{name}" if name.isidentifier() and callable(getattr(torch.ops.aten, name, None)) else name


def listed(value: Any, option: str) -> list[Any]:
    if isinstance(value, (str, Op, OpPacket, type)):
        return [value]
    if not isinstance(value, Iterable):
        raise InputError(f"{option} must be a collection, not {type(value).__name__}.")
    return list(value)


def unsupported(supports: Supports, nodes: Sequence[Node], names: Names, facts: Facts) -> list[Node]:
    if isinstance(supports, Mapping):
        supports = OperatorSupport(supports)
    if isinstance(supports, OperatorSupportBase):
        table = supports
        return _refused(lambda node: table.is_node_supported(names.modules, node), nodes, facts)
    if callable(supports) and not isinstance(supports, (Op, OpPacket, type)):
        return _refused(supports, nodes, facts)
    given = listed(supports, "supports, unless it is a function of a node,")
    ops = _op_set(given, "supports")
    for name in sorted(op for op in ops if isinstance(op, str) and op.startswith("aten.")):
        is_known = hasattr(torch.ops.aten, name.split(".")[1])
        if not is_known and not any(names.is_one_of(node, frozenset([name])) for node in nodes):
            raise InputError(
                f"supports: torch has no op {name!r}.{suggestion(name, set(map(names.op, nodes)))}"
            )
    return [node for node in nodes if not names.is_one_of(node, ops)]


def _refused(accepts: Callable[[Node], bool], nodes: Sequence[Node], facts: Facts) -> list[Node]:
    refused = []
    with _dtypes_noted(facts):
        for node in nodes:
            try:
                if not accepts(node):
                    refused.append(node)
            except Exception as error:
                raise InputError(f"supports raised {error!r} on the node {node.name!r}.") from error
    return refused


@contextlib.contextmanager
def _dtypes_noted(facts: Facts) -> Iterator[None]:
    """torch's dtype rules read what its `ShapeProp` leaves on nodes. The user's graph gets it on loan."""
    originals = {node: node.meta for node in facts}
    for node, fact in facts.items():
        node.meta = {"type": torch.Tensor if fact.is_tensor else type(fact.value), **node.meta}
        if fact.is_tensor:
            shape, strides, dtype, _ = fact.value
            node.meta["tensor_meta"] = TensorMetadata(
                torch.Size(shape), dtype, False, strides, None, False, {}
            )
    try:
        yield
    finally:
        for node, meta in originals.items():
            node.meta = meta


class Selector:
    """Finds nodes by their own names, by a module that they run in, or by their ops."""

    def __init__(self, nodes: Sequence[Node], names: Names) -> None:
        self._nodes, self._names = nodes, names
        self.unknown: dict[str, InputError] = {}
        """The names that select nothing, each with its error."""

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self._nodes:
            parts = self._names.module(node).split(".")
            holders = {".".join(parts[: depth + 1]) for depth in range(len(parts))}
            callers = (self._names.qualified(call.path) for call in origin(node).calls)
            for name in {node.name, *holders, *callers} - {""}:
                found.setdefault(name, []).append(node)
        return found

    def select(self, selectors: Any, option: str) -> list[Node]:
        return [node for selector in listed(selectors, option) for node in self._find(selector, option)]

    def _find(self, selector: Any, option: str) -> list[Node]:
        if isinstance(selector, Node):
            selector = selector.name
        if isinstance(selector, str) and selector in self._by_name:
            return self._by_name[selector]
        ops = _op_set([selector], option)
        name = str(selector).removeprefix("torch.ops.").replace("::", ".")
        is_aten = name.startswith("aten.") and isinstance(getattr(torch.ops.aten, name[5:], None), OpPacket)
        if is_aten:
            ops |= {f"{name}_"}  # Whoever lacks an op lacks its in-place form.
        found = [node for node in self._nodes if self._names.is_one_of(node, ops)]
        if not found and not is_aten and isinstance(selector, str):
            known = {*self._by_name, *map(self._names.op, self._nodes)}
            self.unknown[selector] = InputError(
                f"{option}: the graph has no node, module or op named {selector!r}."
                + suggestion(selector, known)
            )
        return found
