"""Generates the code of a graph whose regions are loops."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtailor.graph.calls import attribute_of
from torchtailor.graph.captured import CapturedGraph
from torchtailor.graph.codegen import Ref, Statement, generate
from torchtailor.passes.chunk.backward import run_loop
from torchtailor.passes.chunk.loop import Item, Loop
from torchtailor.passes.chunk.pieces import Slices

aten = torch.ops.aten
Program = Callable[..., Sequence[Tensor]]
"""A function that is called like a graph: with a tensor for each placeholder."""


def program_of(graph: CapturedGraph, items: Sequence[Item]) -> Program:
    """Generate a function that runs `items`, which are the graph's nodes with some of them in loops."""
    return _generated(graph, [], items)


def resumed(graph: CapturedGraph, items: Sequence[Item], done: int, made: dict[str, Any]) -> Program:
    """Generate a function for one call, which goes on after the first `done` items.

    It takes their live results out of `made`, by name, so that each is still freed after its last use.
    """
    taken = [Statement(node, made.pop, (node.name,)) for node in graph.nodes[:done] if node.name in made]
    return _generated(graph, taken, items[done:])


def loop_function(loop: Loop) -> Program:
    """Generate a function from the tensors that a loop reads to those that it makes."""
    piece = loop.cutting.piece(of_one=loop.body is not None)
    body = program_of(piece, piece.nodes if loop.body is None else loop.body)
    return functools.partial(run_loop, Slices(loop, body))


def _generated(graph: CapturedGraph, first: list[Statement], items: Sequence[Item]) -> Program:
    statements = [*first, *(statement for item in items for statement in _statements(graph, item))]
    results: Any = graph.output.args[0]
    return generate(graph.placeholders, statements, results)


def _statements(graph: CapturedGraph, item: Item) -> Iterator[Statement]:
    if isinstance(item, Loop):
        yield Statement(item, loop_function(item), item.cutting.reads)
        for index, node in enumerate(item.cutting.outputs):
            yield Statement(node, operator.getitem, (Ref(item), index))
    elif item.op == "get_attr":
        yield Statement(item, functools.partial(attribute_of, graph.root, item))
    else:
        # A kernel may lay its result out otherwise than the example value, and a view of that can fail.
        may_copy = item.target is aten.view.default and not graph.effects.is_written(item)
        target: Any = aten.reshape.default if may_copy else item.meta.get("run", item.target)
        yield Statement(item, target, item.args, item.kwargs)
