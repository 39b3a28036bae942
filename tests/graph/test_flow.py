import itertools
import random

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

from support.random_graphs import ALIASING, COMPUTING, WRITING, Program, matrices
from torchtailor.graph.calls import operands
from torchtailor.graph.export import export
from torchtailor.graph.flow import Propagator
from torchtailor.ops.dimensions import Axis, combine


def run_flow(graph_module, flow, tensors, step):
    """Run a graph with one region in pieces, just as `Flow` describes."""
    nodes, interpreter = list(graph_module.graph.nodes), fx.Interpreter(graph_module)
    whole = interpreter.env = dict(zip(graph_module.graph.find_nodes(op="placeholder"), tensors, strict=True))
    region = {*flow.before, *flow.inside, *flow.after}
    first = min(map(nodes.index, region))
    for node in (*nodes[len(tensors) : first], *flow.before):
        whole[node] = interpreter.run_node(node)
    merged = {}
    for start, stop in itertools.pairwise([*range(0, flow.size, step), flow.size]):
        pieces = {}
        for node, cut in flow.inside.items():
            values = iter(
                [
                    pieces[n] if n in pieces else axis.take(whole[n], start, stop) if axis else whole[n]
                    for n, axis in zip(operands(node), cut.inputs, strict=True)
                ]
            )
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _, values=values: next(values))
            pieces[node] = cut.run(start, stop, *args, **kwargs)
        for node in flow.outputs:
            (how,), like = flow.inside[node].outputs, node.meta["val"]
            if not isinstance(how, Axis):
                merged[node] = combine(how, merged.get(node), pieces[node])
                continue
            if node not in merged:
                merged[node] = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
            how.put(merged[node], pieces[node], start, stop)
    whole.update(merged)
    for node in (*flow.after, *(node for node in nodes[first:] if node not in region)):
        whole[node] = interpreter.run_node(node)
    return list(whole[nodes[-1]])


def flows_of(function, *args):
    class Model(nn.Module):
        def forward(self, *args):
            return function(*args)

    exported = export(Model(), args)
    region = [node for node in exported.graph_module.graph.nodes if node.op == "call_function"]
    flows = list(Propagator(exported.graph_module).flows(region))
    for flow in flows:
        torch.testing.assert_close(run_flow(exported.graph_module, flow, args, 2), [function(*args)])
    return flows


def names(nodes):
    return [node.name for node in nodes]


@pytest.mark.parametrize("seed", range(24))
def test_random_regions_give_the_original_results(seed):
    rng = random.Random(seed)
    graph_module = export(Program(seed, COMPUTING + ALIASING + WRITING), matrices()).graph_module
    nodes, propagator = list(graph_module.graph.nodes)[2:-1], Propagator(graph_module)
    inputs, tried = matrices(), 0
    wanted = [*graph_module(*inputs), *inputs]
    for node in nodes:
        at = nodes.index(node)
        for flow in propagator.flows(nodes[rng.randint(0, at) : rng.randint(at + 1, len(nodes))], node):
            inputs, tried = matrices(), tried + 1
            torch.testing.assert_close(
                [*run_flow(graph_module, flow, inputs, rng.randint(1, 4)), *inputs], wanted
            )
    assert tried


def test_a_factor_that_reaches_two_dimensions_is_hoisted():
    rows, _ = flows_of(lambda x: ((y := x.sin()) @ y.mT).softmax(-1) @ x.cos(), torch.randn(5, 3))[:2]
    assert names(rows.before) == ["sin", "m_t", "cos"]
    assert names(rows.inside) == ["matmul", "softmax", "matmul_1"]
    assert names(rows.outputs) == ["matmul_1"]


def test_a_loss_is_followed_through_a_merge_and_a_label_shift():
    def loss(hidden, weight, labels):
        logits = F.linear(hidden, weight)[:, :-1]
        return F.cross_entropy(logits.reshape(-1, 7), labels[:, 1:].reshape(-1))

    labels = torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, -100, -100, -100]])
    flows = flows_of(loss, torch.randn(2, 6, 4), torch.randn(7, 4), labels)
    assert {flow.size: "linear" in names(flow.inside) for flow in flows} == {10: False, 2: True, 5: True}


def test_writes_to_a_regions_own_values_stay_inside():
    flows = flows_of(lambda x: x.sin().relu_().add_(x).cos(), torch.randn(5, 3))
    assert [len(flow.inside) for flow in flows] == [4, 4]


def test_heads_flow_through_fused_projections_and_back():
    def attend(x, weight):
        q, k, v = (t.view(5, 3, 4).transpose(0, 1) for t in (x @ weight).split(12, -1))
        return ((q @ k.mT).softmax(-1) @ v).transpose(0, 1).reshape(5, 12) @ weight[:, :12]

    flows = flows_of(attend, *(torch.randn(n, m, dtype=torch.float64) for n, m in ((5, 12), (12, 36))))
    assert [names(flow.before) for flow in flows if flow.size == 3] == [[]]
