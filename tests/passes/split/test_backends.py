import os

import pytest
import torch
from torch import fx, nn

import torchtailor as tt
from support.split_graphs import Function, chain, separate_memory
from support.zoo import ZOO
from torchtailor.passes.split.backends import retarget

aten = torch.ops.aten
slow = pytest.mark.skipif(not os.environ.get("TORCHTAILOR_SLOW"), reason="set TORCHTAILOR_SLOW=1")


def nth_part(number, backend):
    """Uses `backend` for that one of every three parts."""
    seen = []

    def choose(graph_module, inputs):
        seen.append(graph_module)
        return (backend if len(seen) % 3 == number else separate_memory)(graph_module, inputs)

    return choose


def test_a_part_that_fails_to_compile_is_named():
    def refuse(graph_module, inputs):
        raise NotImplementedError("no kernel")

    model = chain(6, 2)
    plan = tt.split(model, torch.ones(2), supports={aten.relu}, backend=nth_part(2, refuse))
    with pytest.raises(tt.PlanError, match=r"_run_on_acc_2 \(aten.relu\) failed to compile.*no kernel"):
        plan.apply(model)


def test_verify_names_the_first_part_that_drifts():
    def biased(graph_module, inputs):
        return lambda *tensors: [result + 0.01 for result in graph_module(*tensors)]

    model, x = chain(6, 2), torch.rand(8)
    plan = tt.split(model, x, supports={aten.relu}, backend=nth_part(2, biased))
    with pytest.raises(tt.PlanError, match="_run_on_acc_2 is the first part whose numbers drift"):
        plan.verify(model, x)
    assert 0 < plan.verify(model, x, tolerance=0.1).output_error <= 0.01


def test_a_view_on_the_cpu_finds_the_layout_that_it_needs():
    model, x = Function(lambda x: (x.T + 1).T.view(-1)), torch.randn(3, 4)
    plan = tt.split(model, x, exclude=["numpy_t_1", "view"], backend=separate_memory)
    assert torch.equal(plan.apply(model)(x), model(x))


def test_a_part_is_compiled_once():
    model, x, compiled = nn.Linear(4, 4), torch.randn(2, 4), []
    split = tt.split(model, x, backend=lambda part, inputs: compiled.append(part) or part).apply(model)
    assert torch.equal(split(x), split(x)) and len(compiled) == 1


def test_factories_follow_their_part_to_its_device():
    graph = torch.export.export(Function(lambda x: x + torch.arange(3)), (torch.ones(3),)).graph_module
    retarget(graph, torch.device("cpu"), torch.device("meta"))
    assert graph(torch.ones(3, device="meta"))[0].is_meta
    retarget(graph := fx.symbolic_trace(lambda x: x.cpu()), torch.device("cpu"), torch.device("meta"))
    assert graph(torch.ones(3, device="meta")).is_meta


def test_random_ops_stay_with_torchs_generator():
    model, x = Function(lambda x: torch.rand_like(x.sin()).cos()), torch.ones(3)
    assert [op.op for op in tt.split(model, x, backend="inductor").left_behind] == ["aten.rand_like"]
    with pytest.raises(tt.PlanError, match="draws random numbers"):
        tt.split(model, x).apply(model, backend="inductor")


@slow
def test_inductor():
    model, x = (
        nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(inplace=True), nn.Linear(4, 4)),
        torch.randn(2, 4),
    )
    assert tt.split(model, x, exclude=[nn.Tanh], backend="inductor").verify(model, x).output_error < 1e-5


def odd_ops(x):
    x[0].mul_(2)
    return torch.digamma(x.abs() + 1).exp()


def test_onnx_runtime_with_a_written_input(onnx_runtime):
    model, x = Function(odd_ops), torch.randn(3, 4)
    plan = tt.split(model, x, supports=lambda node: "digamma" not in node.name, backend="onnxruntime")
    assert plan.parts[0].written == ("input_0",) and plan.verify(model, x).output_error < 1e-5


@slow
def test_onnx_runtime_finds_what_it_takes(onnx_runtime):
    model, x = Function(odd_ops), torch.randn(3, 4)
    plan = tt.split(model, x, backend="onnxruntime")
    assert [(op.op, op.reason) for op in plan.left_behind] == [
        ("aten.digamma", "ONNX Runtime does not take it")
    ]
    assert plan.verify(model, x).output_error < 1e-5


@slow
@pytest.mark.parametrize(
    ("name", "refused", "parts"), [("resnet50", aten.max_pool2d, 2), ("bert", aten.gelu, 4)]
)
def test_real_models_through_onnx_runtime(onnx_runtime, name, refused, parts):
    model, args, kwargs = ZOO[name]()
    plan = tt.split(model.eval(), args, kwargs, exclude=[refused], backend="onnxruntime")
    assert sum(part.accelerated for part in plan.parts) == parts
    plan.verify(model, args, kwargs, tolerance=1e-4)
