import copy
import io

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import torchtailor as tt
from support.gpu import empty_gpu, needs_gpu
from support.split_graphs import EFFECTS, PURE, TUPLES, Function, random_graph
from support.zoo import ZOO

pytestmark = needs_gpu
aten = torch.ops.aten
GPU = "cuda"


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    """By default cuDNN rounds float32 to ten bits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("resnet50", aten.max_pool2d),
        ("bert", aten.gelu),
        ("transformer_encoder", aten.layer_norm),
        ("lstm", aten.tanh),
    ],
)
def test_real_models_match(name, refused):
    model, args, kwargs = ZOO[name]()
    plan = tt.split(model.eval(), args, kwargs, exclude=[refused], backend=GPU)
    assert any(part.accelerated for part in plan.parts)
    plan.verify(model, args, kwargs)
    assert all(weight.device.type == "cpu" for weight in model.parameters())


def test_a_weight_moves_once_for_all_parts_calls_and_sizes():
    layer = nn.Linear(1024, 1024, bias=False)
    model, x = nn.Sequential(layer, nn.Tanh(), layer).eval(), torch.randn(2, 1024)
    empty_gpu()
    before = torch.cuda.memory_allocated()
    split = tt.split(model, x, exclude=[nn.Tanh], backend=GPU).apply(model)
    assert torch.cuda.memory_allocated() - before == layer.weight.nbytes
    for given in (x, x, torch.randn(5, 1024)):
        assert_close(split(given), model(given), rtol=1e-4, atol=1e-4)
    empty_gpu()
    assert torch.cuda.memory_allocated() - before == layer.weight.nbytes


def where_it_runs(x):
    return torch.full_like(x, x.is_cuda)


def test_each_part_runs_on_its_side():
    model = fx.symbolic_trace(lambda x: (first := where_it_runs(x), where_it_runs(first * 2)))
    split = tt.split(model, torch.ones(2), exclude=["full_like_1"], backend=GPU).apply(model)
    assert_close(split(torch.ones(2)), (torch.ones(2), torch.zeros(2)))


class NamesDevices(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.table = nn.GRU(4, 4), torch.randn(4)

    def forward(self, x):
        hidden = self.recurrent(x)[0].cpu() + torch.arange(x.size(-1)) + self.table
        return hidden.tanh().to("cpu") * torch.ones(x.size(-1), device=x.device) + torch.tensor(2.0)


@pytest.mark.parametrize("prepare", [lambda model: model, fx.symbolic_trace], ids=["module", "graph"])
def test_factories_constants_and_copies_follow_their_part(prepare):
    model, x = prepare(NamesDevices().eval()), torch.randn(3, 2, 4)
    split = tt.split(model, x, exclude=["aten.tanh"], backend=GPU).apply(model)
    torch.save(split, file := io.BytesIO())
    file.seek(0)
    for module in (split, copy.deepcopy(split), torch.load(file, weights_only=False)):
        assert_close(module(x), model(x), rtol=1e-4, atol=1e-4)


def test_changed_weights_reach_the_device():
    model, x = nn.Sequential(nn.Linear(4, 4), Function(torch.relu)), torch.randn(2, 4)
    split = tt.split(model, x, backend=GPU).apply(model)
    nn.init.constant_(model[0].bias, 3.0)
    assert_close(split(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_views_writes_and_draws_keep_their_effect(seed):
    torch.manual_seed(seed)
    model, refused = random_graph(seed, 12, (*PURE, *TUPLES, *EFFECTS))
    original, inputs = copy.deepcopy(model), (torch.randn(4, 4), torch.randn(4, 4))
    plan = tt.split(model, inputs, supports=lambda node: node.name not in refused, backend=GPU)
    outcomes = []
    for runner, owner in ((original, original), (plan.apply(model), model)):
        torch.manual_seed(0)
        given = [tensor.clone() for tensor in inputs]
        outcomes.append((runner(*given), given, owner.state_dict()))
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)
