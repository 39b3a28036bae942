"""Graphs to split, and an accelerator with a memory of its own."""

import operator
import random

import torch
from torch import fx, nn

aten = torch.ops.aten


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def separate_memory(graph_module, example_inputs):
    """A back end that sees only copies, and returns contiguous copies."""

    def run(*inputs):
        assert all(isinstance(tensor, torch.Tensor) for tensor in inputs)
        results = graph_module(*(tensor.clone() for tensor in inputs))
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in results]

    return run


def chain(length, period):
    """Every `period`th op is `sin`, and the others are `relu`."""
    graph = fx.Graph()
    value = graph.placeholder("x")
    for index in range(1, length + 1):
        value = graph.call_function(aten.relu.default if index % period else aten.sin.default, (value,))
    graph.output(value)
    return fx.GraphModule(nn.Module(), graph)


def _item(call, whole, index):
    return call(operator.getitem, whole, index)


def _both_items(call, a, b):
    pair = call(aten.sort.default, a)
    return call(aten.add.Tensor, call(aten.add.Tensor, _item(call, pair, 0), b), _item(call, pair, 1))


# Each takes 4 x 4 tensors and gives one.
PURE = (
    lambda call, a, b: call(aten.add.Tensor, a, b),
    lambda call, a, b: call(aten.sub.Tensor, a, b),
    lambda call, a, b: call(aten.sin.default, a),
)
TUPLES = (
    lambda call, a, b: _item(call, call(aten.sort.default, a), 0),
    _both_items,
)
EFFECTS = (
    lambda call, a, b: call(aten.t.default, a),
    lambda call, a, b: call(aten.view.default, call(aten.reshape.default, a, [16]), [4, 4]),
    lambda call, a, b: call(aten.t.default, call(aten.contiguous.default, call(aten.t.default, a))),
    lambda call, a, b: call(aten.add_.Scalar, a, 1.5),
    lambda call, a, b: call(aten.add_.Tensor, a, call(aten.cos.default, b)),
    lambda call, a, b: [call(aten.mul_.Scalar, call(aten.select.int, a, 0, 1), -2), a][1],
    lambda call, a, b: [call(aten.neg_.default, _item(call, call(aten.split.Tensor, a, 2, 1), 1)), a][1],
    lambda call, a, b: [
        call(aten.copy_.default, call(aten.diagonal.default, a), call(aten.sum.dim_IntList, b, [0])),
        a,
    ][1],
    lambda call, a, b: [call(aten._foreach_mul_.Scalar, [a], 0.5), a][1],
    lambda call, a, b: call(
        aten.reshape.default, call(aten.cos.default, a), [call(aten.sym_size.int, b, 0), -1]
    ),
    lambda call, a, b: call(aten.add.Tensor, a, call(aten.rand.default, [4, 4])),
    lambda call, a, b: [call(aten.rand.default, [2]), a][1],
    lambda call, a, b: call(aten.t_.default, call(aten.cos.default, a)),
    lambda call, a, b: call(aten.as_strided.default, call(aten.select.int, a, 0, 0), [4, 4], [1, 4]),
    lambda call, a, b: _item(call, call(aten.sort.default, a), 0),
)


def random_graph(seed, steps, kinds):
    """Of two 4 x 4 inputs, a weight and a buffer. Returns it and the names of the nodes to refuse."""
    draw, graph, root = random.Random(seed), fx.Graph(), nn.Module()
    root.weight = nn.Parameter(torch.randn(4, 4), requires_grad=False)
    root.register_buffer("state", torch.randn(4, 4))
    values = [
        graph.placeholder("x"),
        graph.placeholder("y"),
        graph.get_attr("weight"),
        graph.get_attr("state"),
    ]

    def call(target, *args):
        return graph.call_function(target, args)

    for _ in range(steps):
        operands = (draw.choice(values[-3:] if draw.random() < 0.6 else values) for _ in range(2))
        values.append(draw.choice(kinds)(call, *operands))
    graph.output((values[-1], *draw.sample(values, 2)))
    share = draw.choice([0.1, 0.3, 0.5])
    refused = {
        n.name
        for n in graph.nodes
        if n.op == "call_function" and n.target is not operator.getitem and draw.random() < share
    }
    return fx.GraphModule(root, graph), refused
