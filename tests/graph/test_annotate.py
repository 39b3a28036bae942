"""`annotate`, against `estimate` and against what autograd really keeps."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import torchtailor as tt
from support.models import Custom, mlp
from support.saved import really_saved
from support.zoo import gpt2, torchvision_models

CAPTURES = {
    "symbolic_trace": lambda model, args: fx.symbolic_trace(model),
    "make_fx": lambda model, args: make_fx(model)(*args),
    "export": lambda model, args: torch.export.export(model, args).module(),
    "exported_program": lambda model, args: torch.export.export(model, args),
}
each_capture = pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)


def costs(graph):
    return {node.name: node.meta["cost"] for node in graph.graph.nodes}


def assert_adds_up(graph, model, args, kwargs=None):
    found = costs(tt.annotate(graph, args, kwargs)).values()
    macs = tt.estimate(model, args, kwargs, train=True).macs
    assert sum(cost.macs.forward for cost in found) == macs.forward
    assert sum(cost.macs.backward for cost in found) == macs.backward
    saved = sum(cost.saved_inputs + cost.saved_intermediates + cost.saved_outputs for cost in found)
    runnable = graph.module() if isinstance(graph, torch.export.ExportedProgram) else graph
    assert saved == pytest.approx(really_saved(runnable, args, kwargs), rel=0.001)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(36, 12)
        self.scale = nn.Parameter(torch.ones(6))

    def forward(self, x):
        y = F.relu(self.norm(self.conv(x)), inplace=True)
        y = self.head(y.view(y.size(0), 8, -1)).to(torch.float32)
        left, right = y.chunk(2, -1)
        scores = (left @ right.transpose(1, 2)).clamp(min=torch.finfo(torch.float32).min).softmax(-1)
        return {"out": (scores @ left) * self.scale, "best": scores.topk(2)[0]}


@each_capture
def test_every_kind_of_node(capture):
    model, args = Mixed(), (torch.randn(2, 3, 8, 8),)
    graph = capture(model, args)
    assert_adds_up(graph, model, args)
    found = costs(graph).values()
    assert sum(cost.forward_memory.parameter for cost in found) == tt.parameter_size(model)
    assert sum(cost.backward_memory.parameter for cost in found) == tt.parameter_size(model)
    assert all(parameter.grad is None for parameter in model.parameters())


@each_capture
def test_a_storage_saved_twice_counts_once(capture):
    model, args = mlp(4, 10, nn.ReLU), (torch.randn(5, 4),)
    found = costs(tt.annotate(capture(model, args), args)).values()
    assert [cost.saved_inputs for cost in found if cost.saved_inputs] == [80]
    assert [cost.saved_outputs for cost in found if cost.saved_outputs] == [200]


class WithLoss(nn.ModuleList):
    def forward(self, x):
        return {"loss": self[0](x).sum(), "extra": self[1](x)}


@each_capture
def test_backward_starts_at_the_loss(capture):
    model, args = WithLoss([mlp(), mlp()]), (torch.ones(2, 64),)
    assert_adds_up(capture(model, args), model, args)


def test_a_functional_graph_with_a_slice_assignment():
    def forward(self, x):
        hidden = self.body(x)
        hidden[:, :4] = x[:, :4]
        return hidden

    model, x = Custom(forward, body=mlp()), torch.ones(2, 64)
    found = costs(tt.annotate(torch.export.export(model, (x,)).run_decompositions(), x)).values()
    assert sum(cost.macs.total for cost in found) == tt.estimate(model, x, train=True).macs.total


def test_a_node_costs_what_its_op_does_alone():
    model, x = (
        nn.Sequential(nn.Linear(4, 10), nn.GELU(), nn.LayerNorm(10)),
        torch.randn(5, 4, requires_grad=True),
    )
    found = costs(tt.annotate(fx.symbolic_trace(model), x))
    hidden = torch.randn(5, 10, requires_grad=True)
    assert [found[f"_{i}"] for i in range(3)] == [tt.op_cost(model[i], hidden if i else x) for i in range(3)]


def test_each_user_of_a_value_makes_a_gradient_for_it():
    found = costs(
        tt.annotate(fx.symbolic_trace(lambda x: x.sin() + x.cos()), torch.ones(9, requires_grad=True))
    )
    assert [found[name].backward_memory.activation for name in ("sin", "cos", "add")] == [36, 36, 0]


def test_values_that_are_no_tensors():
    graph = fx.Graph()
    x = graph.placeholder("x")
    limits = graph.call_function(torch.finfo, (graph.call_function(getattr, (x, "dtype")),))
    graph.output(graph.call_method("clamp", (x, graph.call_function(getattr, (limits, "min")))))
    found = costs(tt.annotate(fx.GraphModule(nn.Module(), graph), torch.empty(4, device="meta")))
    assert {name for name, cost in found.items() if cost.forward_memory.activation} == {"clamp"}


def test_autocast_and_no_grad_regions():
    def forward(self, x):
        with torch.no_grad():
            x = self.frozen(x)
        with torch.autocast("cpu"):
            return self.low(x)

    model, args = Custom(forward, frozen=mlp(), low=mlp()), (torch.randn(3, 64),)
    graph = torch.export.export(model, args).module()
    assert sum("wrap_with" in str(node.target) for node in graph.graph.nodes) == 2
    assert_adds_up(graph, model, args)


@pytest.mark.parametrize(("device", "products"), [("cpu", 1), ("meta", 2)])
def test_cond_takes_the_true_branch_or_else_the_costlier(device, products):
    model = Custom(lambda self, x: torch.cond(x.sum() > 0, lambda y: y @ y, lambda y: y @ y @ y, (x,)))
    graph = torch.export.export(model, (torch.ones(4, 4),)).module()
    found = costs(tt.annotate(graph, torch.ones(4, 4, device=device, requires_grad=True)))
    assert (found["cond"].macs.forward, found["cond"].macs.backward) == (64 * products, 128 * products)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_gpt2(attention):
    model, _, kwargs = gpt2(attention)
    kwargs = {**kwargs, "use_cache": False}
    graph = torch.export.export(model, (), kwargs).module()
    assert_adds_up(graph, model, (), dict(reversed(kwargs.items())))


CLASSIFIERS = ["resnet18", "mobilenet_v3_small"]
if os.environ.get("TORCHTAILOR_SLOW") == "1":
    CLASSIFIERS += [
        "alexnet",
        "vgg11",
        "densenet121",
        "convnext_tiny",
        "efficientnet_b0",
        "swin_t",
        "googlenet",
    ]


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_torchvision(name):
    model = torchvision_models().get_model(name)
    assert_adds_up(fx.symbolic_trace(model), model, (torch.randn(2, 3, 64, 64),))


def test_the_table():
    graph = fx.symbolic_trace(mlp())
    with pytest.raises(tt.TailorError, match="Call annotate"):
        tt.node_table(graph)
    lines = tt.node_table(tt.annotate(graph, torch.ones(1000, 64))).splitlines()
    assert lines[-1].split()[:3] == ["Total", "32.8", "M"]
    assert max(map(len, lines)) <= 80


def test_a_failure_names_the_node_and_changes_none():
    graph = fx.symbolic_trace(lambda x: x.relu().view(7))
    with pytest.raises(tt.TailorError, match="node 'view'"):
        tt.annotate(graph, torch.ones(2))
    assert not any("cost" in node.meta for node in graph.graph.nodes)
    with pytest.raises(tt.TailorError, match="GraphModule"):
        tt.annotate(mlp(), torch.ones(64))
