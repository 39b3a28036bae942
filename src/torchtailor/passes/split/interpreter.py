"""Running nodes without generating code, which on a large graph takes longer than a trace of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

Fetch = Callable[[Node], Any]
"""The attribute behind a `get_attr` or a `call_module`."""


def attribute(root: Any, node: Node) -> Any:
    return functools.reduce(getattr, str(node.target).split("."), root)


def run_node(node: Node, values: dict[Node, Any], fetch: Fetch) -> Any:
    if node.op == "get_attr":
        return fetch(node)
    args: Any = [values[arg] if type(arg) is Node else map_arg(arg, values.__getitem__) for arg in node.args]
    kwargs: Any = map_arg(node.kwargs, values.__getitem__) if node.kwargs else {}
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    function: Any = fetch(node) if node.op == "call_module" else node.target
    return function(*args, **kwargs)


def run_nodes(
    nodes: Sequence[Node],
    values: dict[Node, Any],
    results: Sequence[Node],
    run: Callable[[Node, dict[Node, Any]], Any],
) -> list[Any]:
    """Each value is dropped after its last use, as generated code does."""
    last_users: dict[Node, Node | None] = {a: node for node in nodes for a in node.all_input_nodes}
    last_users |= dict.fromkeys(results)
    for node in nodes:
        values[node] = run(node, values)
        for used in (*node.all_input_nodes, node):
            if last_users.get(used, node) is node:
                del values[used]
    return [values[node] for node in results]
