"""Small splits with known answers."""

import operator

import pytest
import torch
from torch import fx, nn

import torchtailor as tt
from support.split_graphs import Function, chain, separate_memory

aten = torch.ops.aten
CAPTURES = {
    "module": lambda model, x: model,
    "program": lambda model, x: torch.export.export(model, (x,)),
    "traced": lambda model, x: fx.symbolic_trace(model),
}


@pytest.fixture(params=CAPTURES)
def captured(request):
    return CAPTURES[request.param]


def is_named(*names):
    return lambda node: getattr(node.target, "__name__", node.target).split(".")[0] in names


def children(module):
    return [name for name, _ in module.named_children()]


def sides(plan):
    return "".join("A" if part.accelerated else "c" for part in plan.parts)


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        return x * self.scale + self.shift, self.shift


def test_weights_make_no_part(captured):
    model, x = Weights(), torch.randn(3)
    source = captured(model, x)
    split = tt.split(source, x, supports=lambda node: True).apply(source)
    assert children(split) == ["_run_on_acc_0"] and isinstance(split._run_on_acc_0, fx.GraphModule)
    assert len(list(split._run_on_acc_0.parameters())) == 2
    torch.testing.assert_close(split(x), model(x))


@pytest.mark.parametrize(
    ("function", "parts"), [(lambda x: x, []), (lambda x: x.sin() + 1, ["_run_on_cpu_0"])]
)
def test_nothing_to_offload(captured, function, parts):
    x = torch.randn(3)
    source = captured(Function(function), x)
    split = tt.split(source, x, supports=()).apply(source)
    assert children(split) == parts and torch.equal(split(x), function(x))


def write_between(x):
    a = x + 1
    a.mul_(2)
    return a + 3


def write_after_read(x):
    y = x * 2
    z = y + 1
    y.add_(10)
    return z, y


@pytest.mark.parametrize("backend", [None, separate_memory, "cpu"])
@pytest.mark.parametrize(
    ("function", "supported", "expected", "layout"),
    [(write_between, ["add"], 7, "AcA"), (write_after_read, ["mul", "add_"], (3, 12), "AcA")],
)
def test_writes_keep_their_place(captured, backend, function, supported, expected, layout):
    x = torch.tensor(1)
    source = captured(Function(function), x)
    plan = tt.split(source, x, supports=is_named(*supported), backend=backend)
    assert plan.apply(source)(x) == expected and sides(plan) == layout


def test_alternating_ops_and_min_size():
    model, x = chain(20, 2), torch.randn(3)
    assert sides(tt.split(model, x, supports={aten.relu})) == "Ac" * 10
    plan = tt.split(model, x, supports={aten.relu}, min_size=2)
    assert sides(plan) == "c" and torch.equal(plan.apply(model)(x), model(x))
    assert {op.reason for op in plan.left_behind if op.op == "aten.relu"} == {
        "its part had fewer ops than min_size=2"
    }


def test_a_long_chain():
    model, x = chain(5000, 10), torch.randn(3)
    plan = tt.split(model, x, supports={aten.relu})
    assert sides(plan) == "Ac" * 500 and torch.equal(plan.apply(model)(x), model(x))


def top_two(x):
    values, indices = torch.topk(x.sin(), 2)
    return values * 2 + indices


def sized(x):
    return x.sin().reshape(x.cos().size(0) // 2, -1)


@pytest.mark.parametrize("refused", ["topk", "mul", "size", "floordiv", "reshape", "sin", "getitem"])
@pytest.mark.parametrize("function", [top_two, sized])
def test_only_tensors_cross(function, refused):
    model, x = fx.symbolic_trace(function), torch.randn(4, 3)
    split = tt.split(model, x, supports=lambda node: not is_named(refused)(node)).apply(model)
    crossed = []
    for name, part in split.named_children():
        part.register_forward_hook(lambda _, inputs, outputs: crossed.extend((*inputs, *outputs)))
        ops = [
            node
            for node in part.graph.nodes
            if node.op.startswith("call") and node.target is not operator.getitem
        ]
        assert ops and ("cpu" in name or not any(map(is_named(refused), ops)))
    assert torch.equal(split(x), function(x))
    assert crossed and all(isinstance(value, torch.Tensor) for value in crossed)


def test_a_size_that_everything_uses_holds_nothing_back():
    def function(x):
        rows = x.size(0)
        return x.view(rows, -1).sin().view(rows, -1), rows

    model = fx.symbolic_trace(function)
    plan = tt.split(model, torch.randn(4, 3), exclude=["sin"])
    assert sides(plan) == "AcA"
    x = torch.randn(5, 2)
    torch.testing.assert_close(plan.apply(model)(x), function(x))


def test_the_cut_falls_where_the_tensor_is_small():
    def function(x):
        side = x.exp().sum(0).expand(100, 8).cos()
        return x[:1].tanh().sin() + side

    x = torch.randn(100, 8)
    first, _, last = tt.split(Function(function), x, exclude=[aten.sin]).parts
    assert (first.bytes_in, first.bytes_out, last.bytes_in) == (3200, 64, 64)
