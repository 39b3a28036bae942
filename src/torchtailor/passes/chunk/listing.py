"""A graph's loops, written out as code to read."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Node

from torchtailor.ops.dimensions import Axis
from torchtailor.passes.chunk.loop import Item, Loop

_INDENT = "    "


def listing(items: Sequence[Item]) -> tuple[str, ...]:
    return tuple(line for item in items if isinstance(item, Loop) for line in _loop(item, ""))


def _loop(loop: Loop, suffix: str) -> Iterator[str]:
    """A piece is named after its whole, with one `_` for each loop around it."""
    cutting, inner = loop.cutting, f"{suffix}_"
    for out, index in loop.reuse.items():
        yield f"{cutting.outputs[out]}{suffix} = {cutting.reads[index]}{suffix}  # its memory is free to take"
    yield f"for piece{suffix} in pieces({cutting.size}, length={loop.step}):"
    body = [f"{node}{inner} = {node}{suffix}{_index(axis, suffix)}" for node, axis in cutting.inputs if axis]
    whole = {node.name for node, axis in cutting.inputs if not axis}
    for item in loop.body or cutting.inside:
        body += _loop(item, inner) if isinstance(item, Loop) else [_statement(item, inner, whole)]
    for node, merge in zip(cutting.outputs, cutting.merges, strict=True):
        total, part = f"{node}{suffix}", f"{node}{inner}"
        is_joined = isinstance(merge, Axis)
        body.append(
            f"{total}{_index(merge, suffix)} = {part}" if is_joined else f"{total} = {merge}({total}, {part})"
        )  # type: ignore[arg-type]
    yield from (_INDENT + line for line in body)


def _index(axis: Axis, suffix: str) -> str:
    return f"[{':, ' * axis.dim}piece{suffix}]"


def _statement(node: Node, suffix: str, whole: set[str]) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, Node):
            return value.name + ("" if value.name in whole or value.name in ("start", "stop") else suffix)
        return f"[{', '.join(map(spell, value))}]" if isinstance(value, (list, tuple)) else repr(value)

    target: Any = getattr(getattr(getattr(node.target, "__self__", None), "factor", None), "op", node.target)
    arguments = [*map(spell, node.args), *(f"{name}={spell(value)}" for name, value in node.kwargs.items())]
    return f"{node.name}{suffix} = {target.__name__.partition('.')[0]}({', '.join(arguments)})"
