"""Saying what the accelerator takes, and limiting its parts."""

import itertools

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.operator_support import OperatorSupport, OpSupports, create_op_support

import torchtailor as tt
from support.allocator import transient_peak
from support.split_graphs import Function
from torchtailor.errors import InputError

aten = torch.ops.aten


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers).eval(), torch.randn(4, widths[0])


def left(plan):
    return [op.module or op.node for op in plan.left_behind]


@pytest.mark.parametrize(
    "supports",
    [
        {aten.linear.default},
        aten.linear,
        ["aten.linear"],
        "aten::linear",
        [torch.nn.functional.linear],
        [nn.Linear],
        lambda node: node.target is aten.linear.default,
        create_op_support(lambda modules, node: "linear" in node.name),
    ],
    ids=range(8),
)
def test_spellings_of_support(supports):
    plan = tt.split(*mlp(3, 5, 2), supports=supports)
    assert left(plan) == ["1", "3"] and plan.left_behind[0].reason == "it is not supported"


@pytest.mark.parametrize(
    "table",
    [
        OpSupports.decline_if_input_dtype(torch.float64),
        OperatorSupport({"sin": (([torch.float32],), {}), "double": None}),
    ],
)
def test_torchs_dtype_rules_work_and_leave_no_metadata(table):
    model = fx.symbolic_trace(lambda x: x.sin().double().sin())
    assert left(tt.split(model, torch.ones(2), supports=table)) == ["sin_1"]
    assert not any("tensor_meta" in node.meta for node in model.graph.nodes)


def test_exclusion_by_node_module_and_op():
    inner, x = mlp(3, 5, 2)
    model = nn.Sequential(inner, nn.ReLU(), nn.Linear(2, 2))
    assert left(tt.split(model, x, exclude=["linear_2", "0"])) == ["0.0", "0.1", "0.2", "0.3", "2"]
    assert left(tt.split(fx.symbolic_trace(model), x, exclude=[nn.Tanh])) == ["0.1", "0.3"]


def test_excluding_an_op_covers_its_in_place_form_and_needs_no_match():
    model = Function(lambda x: x.relu().sin().relu_())
    assert left(tt.split(model, torch.ones(2), exclude=["aten.relu", "aten.gelu"])) == ["relu", "relu_"]


def test_pinned_nodes_share_a_part():
    model, x = Function(lambda x: x.exp().cos().sin() + x.tanh().sum()), torch.randn(50)
    apart = tt.split(model, x, exclude=["sin"])
    assert "tanh" in apart.parts[0].nodes
    assert "tanh" in tt.split(model, x, exclude=["sin"], together=[("tanh", "add")]).parts[-1].nodes
    spanning = tt.split(model, x, exclude=["sin"], together=[("cos", "add")])
    assert {op.node: op.reason for op in spanning.left_behind}["cos"] == "it cannot be parted from sin"


def test_max_parts_keeps_the_most_work():
    model, x = mlp(4, 8, 64, 32, 2)
    plan = tt.split(model, x, supports={aten.linear}, max_parts=2)
    assert [part.modules[0] for part in plan.parts if part.accelerated] == ["2", "4"]
    torch.testing.assert_close(plan.apply(model)(x), model(x))


def test_work_with_slack_leaves_a_dropped_part():
    model = Function(lambda x: (x.exp().sin() @ x) + x.cos().sum())
    plan = tt.split(model, torch.randn(8, 8), exclude=["sin"], max_parts=1)
    assert left(plan) == ["exp", "sin"]


def test_figures_of_a_part():
    model, x = mlp(16, 32, 8)
    first, middle, last, _ = tt.split(model, x, supports={aten.linear}).parts
    assert first.ops == {"aten.linear": 1} and first.flops == 2 * 4 * 16 * 32 + 4 * 32
    assert (first.weight_bytes, first.bytes_in, first.bytes_out) == (4 * 17 * 32, 4 * 4 * 16, 4 * 4 * 32)
    assert middle.weight_bytes == 0 and last.modules == ("2", "2")


def test_parts_fit_the_accelerators_memory():
    model, x = mlp(64, 64, 64, 64, 512, 8)
    plan = tt.split(model, x, device=tt.Device("small", memory=40_000), must_pay=False)
    assert [(op.module, "does not fit" in op.reason) for op in plan.left_behind] == [("6", True)]
    assert [part.accelerated for part in plan.parts] == [True, True, False, True]
    value = x
    with torch.no_grad():
        for record, part in zip(plan.parts, plan.apply(model).children(), strict=True):
            real = record.weight_bytes + value.nbytes + transient_peak(lambda: part(value))  # noqa: B023
            assert real <= record.memory and (record.memory <= 40_000 or not record.accelerated)
            [value] = part(value)
    torch.testing.assert_close(value, model(x))


def test_weights_that_stay_on_a_device_fit_together():
    plan = tt.split(
        *mlp(64, 64, 64, 64, 64), device=tt.Device("small", memory=40_000), must_pay=False, backend="cpu"
    )
    assert 30_000 < sum(part.weight_bytes for part in plan.parts if part.accelerated) <= 40_000


def test_a_part_must_pay_for_its_transfers():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2048, 2048), nn.Tanh(), nn.Flatten(0), nn.Tanh())
        plan = tt.split(model, torch.empty(2048, 2048), exclude=[aten.tanh], device="h100")
    assert left(plan) == ["1", "2", "3"] and "with its transfers" in plan.left_behind[1].reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"supports": 3}, "must be a collection"),
        ({"supports": [3]}, "takes ops"),
        ({"supports": lambda node: 1 / 0}, "ZeroDivisionError.*'linear'"),
        ({"exclude": ["aten.tahn"]}, "Did you mean 'aten.tanh'"),
        ({"together": ["linear", "tanh"]}, "takes groups"),
        ({"min_size": 1.5}, "whole number"),
        ({"max_parts": -1}, "whole number"),
        ({"backend": "onnxrutime"}, "Did you mean 'onnxruntime'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        tt.split(*mlp(3, 2), **options)
