"""ONNX Runtime gets only the ops that it computes rightly, in as few sessions as can be."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchtailor as tt
from support.split_graphs import Function
from torchtailor.errors import SplitWarning
from torchtailor.passes.split import onnx_runtime as backend

aten = torch.ops.aten


class Pool(nn.Module):
    def forward(self, x, index):
        return x.cos().scatter_reduce(0, index, x.sin(), "mean", include_self=False).exp()


def pool_inputs():
    return torch.randn(6, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 0, 1, 1, 1, 3])


@pytest.mark.parametrize(
    ("example", "options"),
    [(torch.zeros_like, {}), (lambda tensor: tensor.to("meta"), {"supports": lambda node: True})],
    ids=["zeros", "meta"],
)
def test_a_mean_that_onnx_runtime_gets_wrong_comes_out_right(onnx_runtime, example, options):
    model, args = Pool(), pool_inputs()
    plan = tt.split(model, tuple(map(example, args)), backend="onnxruntime", **options)
    assert {op.op for op in plan.left_behind} <= {"aten.scatter_reduce"} and plan.parts[0].accelerated
    assert_close(plan.apply(model)(*args), model(*args))


@pytest.fixture
def wrong_on_second_axis(onnx_runtime, monkeypatch):
    """Makes the translation to ONNX sum along the first axis, whichever is asked for."""
    translate = backend.exported

    def mistranslate(*args):
        program = translate(*args)
        for node in program.graph.find_nodes(op="call_function", target=aten.cumsum.default):
            node.args = (node.args[0], 0)
        program.graph_module.recompile()
        return program

    monkeypatch.setattr(backend, "exported", mistranslate)


def test_an_op_is_tried_with_each_of_its_numbers(wrong_on_second_axis):
    model, x = Function(lambda x: x.cumsum(0).cumsum(1)), torch.randn(3, 3)
    plan = tt.split(model, x, backend="onnxruntime")
    assert [op.node for op in plan.left_behind] == ["cumsum_1"] and "other values" in str(plan)
    with pytest.raises(tt.PlanError, match=r"cumsum_1.*other values"):
        tt.split(model, x).apply(model, backend="onnxruntime")


def small_net():
    return nn.Sequential(nn.Conv2d(2, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)).eval()


def test_one_session_serves_every_batch_size(sessions):
    model, batch = small_net(), torch.export.Dim("batch")
    program = torch.export.export(model, (torch.randn(3, 2, 2, 2),), dynamic_shapes=({0: batch},))
    plan = tt.split(program, backend="onnxruntime")
    sessions.clear()
    split = plan.apply(program)
    for x in (torch.randn(size, 2, 2, 2) for size in (3, 5, 1, 8, 2)):
        assert_close(split(x), model(x))
    assert [session.runs for session in sessions] == [5]


def test_a_modules_changing_size_becomes_dynamic(sessions):
    model = Function(lambda x: x.sin().view(x.shape[0], 2, 2) if x.shape[0] < 9 else x.cos())
    split = tt.split(model, torch.ones(2, 4), backend="onnxruntime").apply(model)
    split(torch.ones(3, 4))
    count = len(sessions)
    for x in (torch.randn(size, 4) for size in (4, 8, 2, 5)):
        assert_close(split(x), model(x))
    assert len(sessions) == count
    assert_close(split(x := torch.randn(9, 4)), x.cos())


def test_tf32_follows_torchs_flags(sessions, onnx_runtime, monkeypatch):
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    plan, providers = tt.split(model, x, backend="onnxruntime"), ["CUDAExecutionProvider"]
    monkeypatch.setattr(onnx_runtime, "get_available_providers", lambda: providers)
    split = plan.apply(model)
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    try:
        for matmul.fp32_precision, expected in (("ieee", 0), ("tf32", 1)):
            split(x)
            assert sessions[-1].providers[0] == ("CUDAExecutionProvider", {"use_tf32": expected})
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data[70, 3].add_(1),
        lambda layer: layer.weight.data[-1, -1].add_(1),
        lambda layer: layer.weight.data.copy_(layer.weight.flip(0)),
        lambda layer: layer.bias.detach().numpy().fill(2),
    ],
)
def test_a_back_end_sees_writes_that_no_version_counter_shows(write):
    model, x = nn.Linear(100, 100), torch.randn(2, 100)
    split = tt.split(model, x, backend="cpu").apply(model)
    split(x)
    with torch.no_grad():
        write(model)
    assert_close(split(x), model(x))


def test_a_dynamic_translation_that_is_wrong_is_not_used(sessions, monkeypatch):
    translate = backend.exported

    def mistranslate(module, inputs, dims=()):
        program = translate(module, inputs, dims)
        for node in (
            program.graph.find_nodes(op="call_function", target=aten.sin.default) if any(dims) else ()
        ):
            node.target = aten.cos.default
        program.graph_module.recompile()
        return program

    monkeypatch.setattr(backend, "exported", mistranslate)
    monkeypatch.setattr(backend, "_MOST_SESSIONS", 2)
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Function(torch.sin), (torch.ones(3),), dynamic_shapes=shapes)
    split = tt.split(program, backend="onnxruntime").apply(program)
    assert_close(split(x := torch.randn(3)), x.sin())
    with pytest.warns(SplitWarning, match="keep changing"):
        assert_close(split(x := torch.randn(4)), x.sin())


def test_clamps_in_a_row_keep_their_order(onnx_runtime):
    model, x = Function(lambda x: (x.clamp(-2, -1).relu(), x.clamp(-3, -1).clamp(1, 2))), torch.randn(4)
    torch.testing.assert_close(tt.split(model, x, backend="onnxruntime").apply(model)(x), model(x))
