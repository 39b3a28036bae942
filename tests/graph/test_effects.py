import graphlib
import operator
import random

import pytest
import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from support.random_graphs import ALIASING, COMPUTING, DRAWING, WRITING, Program, matrices
from torchtailor.graph.effects import Effects
from torchtailor.graph.export import export

TRACERS = {
    "symbolic": fx.symbolic_trace,
    "make_fx": lambda model: make_fx(model)(*matrices()),
    "export": lambda model: export(model, matrices()).graph_module,
}


def run_shuffled(graph_module, inputs, predecessors, rng):
    """Run in a random order that respects `predecessors`."""
    nodes, interpreter = list(graph_module.graph.nodes), fx.Interpreter(graph_module)
    interpreter.env = dict(zip(graph_module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    sorter, ready = graphlib.TopologicalSorter({node: predecessors(node) for node in nodes}), []
    sorter.prepare()
    torch.manual_seed(0)
    while sorter.is_active():
        ready += sorter.get_ready()
        node = ready.pop(rng.randrange(len(ready)))
        if node.op != "placeholder":
            interpreter.env[node] = interpreter.run_node(node)
        sorter.done(node)
    return [*interpreter.env[nodes[-1]], *inputs]


@pytest.mark.parametrize("tracer", TRACERS)
def test_every_allowed_order_gives_the_same_results(tracer):
    rng, caught = random.Random(0), 0
    for seed in range(40 if tracer == "symbolic" else 12):
        model = Program(seed, COMPUTING[:7] + ALIASING + WRITING + DRAWING)
        graph_module = TRACERS[tracer](model)
        effects, inputs = Effects(graph_module), matrices()
        torch.manual_seed(0)
        wanted = [*graph_module(*inputs), *inputs]
        for _ in range(8):
            torch.testing.assert_close(
                run_shuffled(graph_module, matrices(), effects.predecessors, rng), wanted
            )
        naive = run_shuffled(graph_module, matrices(), lambda node: node.all_input_nodes, rng)
        caught += not all(map(torch.equal, naive, wanted))
    assert caught > 1


def mystery(x):
    return x


fx.wrap("mystery")


def last_of(function):
    graph_module = fx.symbolic_trace(function)
    return Effects(graph_module), list(graph_module.graph.nodes)[-2]


@pytest.mark.parametrize(
    ("function", "aliases", "writes", "draws"),
    [
        (lambda x: x + 1, False, False, False),
        (lambda x: x.sort(), False, False, False),
        (lambda x: x.size(0), False, False, False),
        (lambda x: x.shape, False, False, False),
        (lambda x: torch.relu(x), False, False, False),
        (lambda x: F.linear(x, x), False, False, False),
        (lambda x: F.layer_norm(x, (3,)), False, False, False),
        (lambda x: F.max_pool2d(x, 2), False, False, False),
        (lambda x: F.scaled_dot_product_attention(x, x, x), False, False, False),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), False, False, True),
        (lambda x: x.T, True, False, False),
        (lambda x: x[0], True, False, False),
        (lambda x: x.float(), True, False, False),
        (lambda x: x.to(torch.half), True, False, False),
        (lambda x: torch.flatten(input=x), True, False, False),
        (lambda x: torch.split(x, 1), True, False, False),
        (lambda x: F.dropout(x, training=False), True, False, False),
        (lambda x: F.dropout(x, inplace=True), True, True, True),
        (lambda x: F.hardtanh(x, 0.0, 1.0, True), True, True, False),
        (lambda x: torch.sin(x, out=x), True, True, False),
        (lambda x: torch.relu_(x), True, True, False),
        (lambda x: x.normal_(), True, True, True),
        (lambda x: F.batch_norm(x, x, x, training=True), False, True, False),
        (lambda x: F.batch_norm(x, x, x), False, False, False),
        (lambda x: F.embedding(x, x, max_norm=1.0), False, True, False),
        (lambda x: mystery(x), True, True, True),
        (nn.Sequential(nn.Linear(2, 2)), False, False, False),
        (nn.Sequential(nn.Flatten()), True, False, False),
        (nn.Sequential(nn.ReLU(inplace=True)), True, True, False),
        (nn.Sequential(nn.Dropout()).eval(), True, False, True),
    ],
)
def test_what_a_node_does(function, aliases, writes, draws):
    effects, node = last_of(function)
    assert (bool(effects.bases(node)), bool(effects.writes(node)), effects.is_random(node)) == (
        aliases,
        writes,
        draws,
    )


def test_augmented_assignment_waits_for_readers_of_any_input():
    graph = fx.Graph()
    x, y = graph.placeholder("x"), graph.placeholder("y")
    read = graph.call_function(torch.sin, (y,))
    write = graph.call_function(operator.iadd, (x, 1))
    graph.output(read)
    effects = Effects(fx.GraphModule(nn.Module(), graph))
    assert effects.after[write] == (read,)
    assert effects.is_written(y)
    assert effects.is_external(write)


class ReadsStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        old = x + self.norm.running_mean
        return self.norm(x), old


@pytest.mark.parametrize("train", [False, True])
def test_batch_norm_writes_its_statistics(train):
    graph_module = export(ReadsStatistics(), torch.ones(2, 3), train=train).graph_module
    read, *_, norm = graph_module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.add.Tensor
    ) + list(graph_module.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default))
    assert (read in Effects(graph_module).after[norm]) == train


def test_a_batch_norm_module_follows_readers_of_its_buffers():
    graph_module = fx.symbolic_trace(ReadsStatistics())
    *_, read, norm, _ = graph_module.graph.nodes
    assert Effects(graph_module).after[norm] == (read,)


def test_writes_inside_a_higher_order_op():
    class Model(nn.Module):
        def forward(self, x, y):
            x, y = x.sin(), y.cos()
            old = x + 1
            with torch.no_grad():
                x.add_(y)
            return old, x

    graph_module = export(Model(), matrices()).graph_module
    effects, nodes = Effects(graph_module), {node.name: node for node in graph_module.graph.nodes}
    (region,) = (node for node in nodes.values() if "set_grad" in str(node.target))
    assert effects.writes(region) == (nodes["sin"],)
    assert nodes["add"] in effects.after[region]


def test_a_long_chain_of_writes_has_linearly_many_edges():
    graph = fx.Graph()
    value = graph.placeholder("x")
    for _ in range(2_000):
        graph.call_method("sin", (value,))
        value = graph.call_method("relu_", (graph.call_method("t", (value,)),))
    graph.output(value)
    assert 2_000 <= sum(map(len, Effects(fx.GraphModule(nn.Module(), graph)).after.values())) <= 6_000
