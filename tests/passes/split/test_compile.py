"""`torch.compile(backend="torchtailor")`, and `split` inside a back end of one's own."""

import copy
import gc
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchtailor as tt
from support.split_graphs import separate_memory
from torchtailor.errors import SplitWarning

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error::torchtailor.errors.SplitWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()
        self.act, self.last, self.scale = nn.GELU(), nn.Linear(3, 2), 0.5

    def forward(self, x):
        hidden = self.act(self.drop(self.norm(self.first(x)))) * self.scale
        return self.last(hidden.view(x.size(0) * 2, 3)) / 3


def copying(parts):
    """A back end that has its own copies of the weights, as a session has."""

    def backend(part, inputs):
        parts.append({node.target for node in part.graph.nodes})
        return separate_memory(copy.deepcopy(part), inputs)

    return backend


def compiled(model, backend=None, dynamic=None, **options):
    options["backend"] = backend or copying([])
    return torch.compile(model, backend="torchtailor", dynamic=dynamic, options=options)


def test_it_needs_no_import():
    code = (
        "import sys, torch; assert 'torchtailor' in torch.compiler.list_backends()\n"
        "assert 'torchtailor' not in sys.modules\n"
        "run = torch.compile(lambda x: x + 1, backend='torchtailor', options={'backend': 'cpu'})\n"
        "print(run(torch.ones(1)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "tensor([2.])"


@torch.no_grad()
def test_one_session_serves_every_batch_size(sessions):
    model = Net().eval()
    run = torch.compile(model, backend="torchtailor", dynamic=True)
    run(torch.randn(3, 4))
    before = [session.runs for session in sessions]
    for x in (torch.randn(size, 4) for size in (5, 2, 9)):
        assert_close(run(x), model(x))
    assert [session.runs for session in sessions] == [*before[:-1], before[-1] + 3]
    model.scale = 2.0
    assert_close(run(x), model(x))


@pytest.mark.parametrize("name", ["aten.gelu", "gelu", aten.gelu, nn.GELU, "act"])
@torch.no_grad()
def test_exclude(name):
    model, x, parts = Net().eval(), torch.randn(3, 4), []
    assert_close(compiled(model, copying(parts), exclude=[name])(x), model(x))
    assert len(parts) == 2 and not any(aten.gelu.default in part for part in parts)


@pytest.mark.parametrize("backend", ["cpu", "onnxruntime"])
@torch.no_grad()
def test_split_in_a_back_end_keeps_its_parts_at_the_second_size(backend, request):
    if backend == "onnxruntime":
        request.getfixturevalue("onnx_runtime")
    model, plans = Net().eval(), []

    def own(graph_module, inputs):
        plans.append(tt.split(graph_module, tuple(inputs), exclude=["aten.gelu"], backend=backend))
        return plans[-1].apply(graph_module)

    run = torch.compile(model, backend=own)
    for x in (torch.randn(size, 4) for size in (3, 5, 7)):
        assert_close(run(x), model(x))
    assert [[part.accelerated for part in plan.parts] for plan in plans] == [[True, False, True]] * 2
    assert [[op.op for op in plan.left_behind] for plan in plans] == [["gelu"]] * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(Net().state_dict()),
        lambda model: model.first.weight.data.mul_(2),
        lambda model: setattr(model.first.weight, "data", torch.randn(6, 4)),
        lambda model: setattr(model, "last", nn.Linear(3, 2)),
        lambda model: setattr(model.norm, "running_mean", torch.randn(6)),
    ],
)
@torch.no_grad()
def test_weights_may_change_and_are_not_built_in_for_ever(change):
    model, x, parts = Net().eval(), torch.randn(3, 4), []
    run = compiled(model, copying(parts))
    for _ in range(6):
        assert_close(run(x), model(x))
        change(model)
    assert len(parts) <= 4


@torch.no_grad()
def test_two_models_of_one_class_keep_their_own_weights():
    models, x, backend = [Net().eval(), Net().eval()], torch.randn(3, 4), copying([])
    for model in models * 3:
        assert_close(compiled(model, backend)(x), model(x))


@torch.no_grad()
def test_a_deleted_model_is_let_go():
    model = Net().eval()
    compiled(model, "cpu")(torch.randn(3, 4))
    storage = weakref.ref(model.first.weight.untyped_storage())
    del model
    gc.collect()
    gc.collect()
    assert storage() is None


def test_gradients_are_right_though_forward_ran_on_the_back_end():
    model, x, parts = Net().eval(), torch.randn(3, 4, requires_grad=True), []

    def penalty(module):
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), model.first.weight)

    run = compiled(model, copying(parts))
    assert_close(penalty(run), penalty(model))
    assert len(parts) == 1
    with pytest.warns(SplitWarning, match="being trained"):
        assert_close(penalty(run), penalty(model))


@pytest.mark.parametrize("gradients", [False, True])
def test_training_mode_draws_and_counts_as_the_model_does(gradients):
    model, x, results = Net().eval(), torch.randn(3, 4), []
    original, run = copy.deepcopy(model), compiled(model, "cpu")
    with torch.set_grad_enabled(gradients), warnings.catch_warnings(action="ignore"):
        for module, owner in ((original, original), (run, model)):
            torch.manual_seed(0)
            first = module.eval()(x).detach()
            outputs = [first, *(module.train(mode)(x) for mode in (True, True, False))]
            slopes = gradients and torch.autograd.grad(sum(outputs).sum(), list(owner.parameters()))
            results.append((outputs, slopes, owner.state_dict()))
    assert_close(*results)


def test_code_after_a_graph_break_writes_through_views():
    def function(x):
        y = x.sin()
        row, column = y[0], x[:, 0]
        torch._dynamo.graph_break()
        row.add_(1)
        column.mul_(2)
        return y + x if y.sum() > 0 else y

    x = torch.rand(3, 3)
    assert_close(compiled(function, "cpu")(given := x.clone()), function(x))
    assert torch.equal(given, x)


@torch.no_grad()
def test_autocast_is_left_to_pytorch():
    model, x = Net().eval(), torch.randn(3, 4)
    with torch.autocast("cpu"), pytest.warns(SplitWarning, match="autocast"):
        assert_close(compiled(model)(x), model(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclud": []}, "Did you mean 'exclude'"),
        ({"backend": "onxruntime"}, "Unknown backend"),
        ({"exclude": ["aten.gleu"]}, "no op 'aten.gleu'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tt.TailorError, match=message):
        compiled(Net().eval(), **options)(torch.randn(3, 4))


@torch.no_grad()
def test_exclude_takes_a_module_that_is_named_like_an_op():
    model, x, parts = Net().eval(), torch.randn(3, 4), []
    assert_close(compiled(model, copying(parts), exclude=["norm"])(x), model(x))
    assert len(parts) == 2 and not any(aten.batch_norm.default in part for part in parts)
