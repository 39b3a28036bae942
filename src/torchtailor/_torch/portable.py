"""`GraphModule`s that survive pickling.

torch pickles one as source code, and traces that again on loading. The trace runs every op that does not
depend on an input: a random draw becomes a constant, and a counter advances once and never again.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_aggregate, map_arg

from torchtailor._torch.export import HigherOrderOperator
from torchtailor._torch.schema import Op, OpPacket

# An exported module has closures for `train` and `eval`.
_REBUILT = frozenset({"_graph", "_code", "_lineno_map", "_prologue_start", "meta", "train", "eval"})


class Row(NamedTuple):
    """A node as it is now, whatever becomes of its graph."""

    name: str
    op: str
    target: Any
    arguments: Any


class _Earlier:
    """Stands for a node among arguments."""

    def __init__(self, node: fx.Node) -> None:
        self.name = node.name


class _Named:
    """Is pickled as the name of an op or a memory format, which cannot be themselves."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self.path,)


def _look_up(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch)


def _picklable(value: Any) -> Any:
    if isinstance(value, (Op, OpPacket)):
        return _Named(f"ops.{value}")
    if isinstance(value, HigherOrderOperator):
        return _Named(f"ops.higher_order.{value.name()}")
    is_constant = isinstance(value, (torch.memory_format, torch.layout))
    return _Named(str(value).removeprefix("torch.")) if is_constant else value


def rows_of(graph: fx.Graph) -> list[Row]:
    return [
        Row(node.name, node.op, node.target, map_arg((node.args, node.kwargs), _Earlier))  # type: ignore[arg-type]
        for node in graph.nodes
    ]


def graph_from(rows: Iterable[Row]) -> fx.Graph:
    graph, nodes = fx.Graph(), dict[str, fx.Node]()
    for name, op, target, arguments in rows:
        args, kwargs = map_aggregate(arguments, lambda a: nodes[a.name] if isinstance(a, _Earlier) else a)
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
        nodes[name].name = name  # torch changes a name that shadows a builtin.
    return graph


class PortableGraphModule(_LazyGraphModule):
    """Generates its code on first use, which for a part that a back end compiles is never."""

    def real_recompile(self) -> None:
        # A trace puts a module's attributes back as they were, the code that it caused among them.
        if self._needs_recompile() or "_code" not in vars(self):
            self._real_recompile()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduced(self)


class Pickled:
    """Is unpickled as a module like the given one."""

    def __init__(self, graph_module: fx.GraphModule) -> None:
        self._graph_module = graph_module

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduced(self._graph_module)


def _reduced(graph_module: fx.GraphModule) -> tuple[Any, ...]:
    rows = [
        row._replace(target=_picklable(row.target), arguments=map_aggregate(row.arguments, _picklable))
        for row in rows_of(graph_module.graph)
    ]
    bodies = {
        name: Pickled(child)
        for name, child in graph_module._modules.items()
        if isinstance(child, fx.GraphModule) and not isinstance(child, PortableGraphModule)
    }
    state = {name: value for name, value in vars(graph_module).items() if name not in _REBUILT}
    if bodies:
        state["_modules"] = graph_module._modules | bodies
    return _restore, (state, rows, graph_module.graph._codegen)


def _restore(state: dict[str, Any], rows: list[Row], codegen: Any) -> fx.GraphModule:
    restored = PortableGraphModule(nn.Module(), fx.Graph())
    vars(restored).update(state)
    graph = graph_from(rows)
    graph.set_codegen(codegen)
    restored.graph = graph
    restored.real_recompile()
    return restored
