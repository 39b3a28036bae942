"""A graph's nodes as the op rules see them."""

from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torchtailor._torch.schema import Op
from torchtailor.ops.call import Call


def call_of(node: Node) -> Call | None:
    """The call on the example values, if the node is an op whose arguments are tensors and constants."""
    known = "val" in node.meta and all(isinstance(n.meta.get("val"), Tensor) for n in node.all_input_nodes)
    if not isinstance(node.target, Op) or not known:
        return None
    values: Any = map_arg((node.args, node.kwargs), lambda argument: argument.meta["val"])
    return Call(node.target, tuple(values[0]), dict(values[1]), node.meta["val"])


def operands(node: Node) -> list[Node]:
    """The nodes behind `call_of(node).inputs`: in order, with repeats."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found
