"""A graph's loops, written out as code to read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.fx import Node

from torchtailor.ops.dimensions import Axis, Cut
from torchtailor.ops.dimensions.axis import Combiner
from torchtailor.passes.chunk.loop import Item, Loop
from torchtailor.passes.chunk.tiles.schedule import Sweep
from torchtailor.passes.chunk.tiles.steps import TileOf
from torchtailor.passes.chunk.tiles.sweep import size_of

_INDENT = "    "
_COUNTERS = "ijk"
Names = dict[Node, str]


def listing(items: Sequence[Item]) -> tuple[str, ...]:
    return tuple(line for item in items if isinstance(item, Loop) for line in _loop(item, 0, {}))


def _loop(loop: Loop, depth: int, outer: Names) -> Iterator[str]:
    """A piece is named after its whole, with the counters of the loops around it."""
    cutting, counter = loop.cutting, _COUNTERS[depth]
    piece = cutting.piece(of_one=loop.body is not None)
    wholes = {node: outer.get(node, node.name) for node in (*cutting.reads, *cutting.outputs)}
    for out, index in loop.reuse.items():
        yield f"{wholes[cutting.outputs[out]]} = {wholes[cutting.reads[index]]}  # which is not needed again"
    yield f"for {counter} in slices({cutting.size}, length={loop.step}):"
    names = {node: f"{node.name}_{_COUNTERS[: depth + 1]}" for node in piece.nodes}
    for placeholder, (node, axis) in zip(piece.placeholders[2:], cutting.inputs, strict=True):
        names[placeholder] = wholes[node] + (_index(axis, counter) if axis else "")
    body: list[str] = []
    for item in loop.body or piece.nodes:
        body += _loop(item, depth + 1, names) if isinstance(item, Loop) else [_statement(item, names)]
    parts: Any = piece.output.args[0]
    for node, merge, part in zip(cutting.outputs, cutting.merges, parts, strict=True):
        body.append(_merging(wholes[node], names[part], merge, counter))
    yield from (_INDENT + line for line in body)


def tile_listing(lengths: Mapping[Sweep, int]) -> tuple[str, ...]:
    return tuple(line for sweep, length in lengths.items() for line in _sweep(sweep, length))


def _sweep(sweep: Sweep, length: int) -> Iterator[str]:
    """Each op takes as many rows around tile `i` as it needs, which the listing leaves implicit."""
    yield f"for i in tiles({size_of(sweep)}, length={length}):"
    for step in sweep.members:
        names = {
            each.node: each.node.name + ("_i" if each in sweep.members else _index(axis, "i") if axis else "")
            for each, axis in zip(step.operands, step.axes, strict=True)
        }
        if isinstance(step.run, TileOf):
            others = {node: node.name for node in step.run.node.all_input_nodes}
            line = _statement(step.run.node, others | names | {step.run.node: f"{step.node.name}_i"})
            yield _INDENT + line + ("" if step.run.item is None else f"[{step.run.item}]")
        else:
            kind = "moments" if step.reduces else "drop" if "dropout" in step.node.name else "scale_and_shift"
            yield f"{_INDENT}{step.node.name}_i = {kind}({', '.join(names.values())})"
        if step in sweep.targets and step.merge:
            yield _INDENT + _merging(step.node.name, f"{step.node.name}_i", step.merge, "i")


def _merging(total: str, part: str, merge: Axis | Combiner, counter: str) -> str:
    if isinstance(merge, Axis):
        return f"{total}{_index(merge, counter)} = {part}"
    return f"{total} += {part}" if merge == "sum" else f"{total} = {merge}({total}, {part})"


def _index(axis: Axis, counter: str) -> str:
    return f"[{':, ' * axis.dim}{counter}]"


def _statement(node: Node, names: Names) -> str:
    def spell(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(spell, value))}]"
        return names[value] if isinstance(value, Node) else repr(value)

    cut = getattr(node.target, "__self__", None)
    target, args = (cut.factor.op, node.args[2:]) if isinstance(cut, Cut) else (node.target, node.args)
    arguments = [*map(spell, args), *(f"{name}={spell(value)}" for name, value in node.kwargs.items())]
    note = "  # its share of this" if isinstance(cut, Cut) else ""
    return (
        f"{names[node]} = {getattr(target, '__name__', '').partition('.')[0]}({', '.join(arguments)}){note}"
    )
