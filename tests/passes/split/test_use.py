"""What people do with a split model after they have it."""

import copy
import gc
import io
import random
import weakref

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import torchtailor as tt
from support.split_graphs import Function, separate_memory
from torchtailor.errors import InputError

aten = torch.ops.aten
KINDS = {"module": lambda model: model, "graph": fx.symbolic_trace}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)
        self.register_buffer("shift", torch.randn(2))

    def forward(self, x, scale=2.0, *, mask=None):
        hidden = self.norm(self.first(x)).tanh().view(x.size(0), 1, 6)
        return (self.last(hidden) + self.shift) * scale


def split_of(model, **options):
    return tt.split(model, torch.randn(3, 4), exclude=["aten.tanh"], **options).apply(model)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


class Noisy(nn.Module):
    """Little of what it does depends on its input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(3))

    def forward(self, x):
        self.calls.add_(1)
        with torch.no_grad():
            noise = torch.rand(3)
        total = torch.zeros(3).add_(x).clone(memory_format=torch.contiguous_format)
        return total.sin() + self.calls + noise


@pytest.mark.parametrize("backend", [None, "cpu"])
@pytest.mark.parametrize("as_graph", [False, True])
def test_pickling_freezes_no_draw_or_counter(backend, as_graph):
    model, x = Noisy(), torch.ones(3)
    if as_graph:
        model = fx.GraphModule(
            unlifted := torch.export.export(model, (x,)).module(check_guards=False), unlifted.graph
        )
    reference, loaded = (
        Noisy(),
        saved_and_loaded(tt.split(model, x, exclude=[aten.sin], backend=backend).apply(model)),
    )
    for seed in range(3):
        torch.manual_seed(seed)
        expected = reference(x)
        torch.manual_seed(seed)
        assert_close(loaded(x), expected)
    assert not model.calls.any()


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_other_sizes_get_the_same_cut(backend):
    model, seen = Net().eval(), []

    def noting(graph_module, inputs):
        seen.append((len(inputs[0]), {node.target for node in graph_module.graph.nodes}))
        return separate_memory(graph_module, inputs)

    for split in (split_of(model, backend=backend), split_of(model, backend=noting)):
        for x in (torch.randn(5, 4), torch.randn(3, 4), torch.randn(5, 4)):
            assert_close(split(x), model(x))
    assert [size for size, _ in seen] == [3, 3, 5, 5]
    assert seen[0][1] == seen[2][1] and not any(aten.tanh.default in targets for _, targets in seen)


def test_other_sizes_may_take_another_branch():
    model = Function(lambda x: x.sin() if len(x) > 2 else x.cos().relu())
    plan, x = tt.split(model, torch.ones(3), backend="cpu"), torch.randn(2)
    assert_close(plan.apply(model)(x), model(x))
    assert plan.verify(model, x).output_error == 0


def test_other_sizes_are_refused_where_the_cut_would_not_hold():
    model, x = Net().eval(), torch.randn(5, 4)
    with pytest.raises(tt.PlanError, match="cut to fit"):
        split_of(model, device="h100")(x)
    split = split_of(model)
    split._run_on_cpu_1 = Function(lambda x: (x * 0,))
    with pytest.raises(tt.PlanError, match="was replaced"):
        split(x)


def test_defaults_may_be_spelt_out_or_left_out():
    model, x = Net().eval(), torch.randn(3, 4)
    assert_close(split_of(model)(x, 2.0, mask=None), model(x))
    assert_close(tt.split(model, (x, 2.0), {"mask": None}).apply(model)(x), model(x))
    with pytest.raises(tt.PlanError, match="other than tensors"):
        split_of(model)(x, 3.0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_back_end_follows_the_weights(kind):
    model, other, x = KINDS[kind](Net().eval()), KINDS[kind](Net().eval()), torch.randn(3, 4)
    split, original = split_of(model, backend="cpu"), copy.deepcopy(model)
    state = copy.deepcopy(split.state_dict())
    assert state.keys() == split_of(model).state_dict().keys()
    model.load_state_dict(other.state_dict())
    assert_close(split(x), other(x))
    split.load_state_dict(state)
    assert_close(split(x), original(x))


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_converting_a_split_graph_converts_the_whole_original(backend):
    model, x = fx.symbolic_trace(Net().eval()), torch.randn(3, 4, dtype=torch.float64)
    split = split_of(model, backend=backend).double()
    assert {t.dtype for t in model.state_dict().values()} == {torch.float64, torch.int64}
    assert_close(split(x), model(x))


@pytest.mark.parametrize("change", [nn.Module.double, lambda model: setattr(model, "shift", torch.ones(2))])
def test_an_exported_graph_refuses_other_tensors(change):
    split = split_of(model := Net().eval())
    change(model)
    with pytest.raises(tt.PlanError, match="replaced, converted or moved"):
        split(torch.randn(3, 4))


def test_a_split_graph_refuses_a_replaced_buffer():
    split = split_of(model := fx.symbolic_trace(Net().eval()))
    model.shift = torch.ones(2)
    with pytest.raises(tt.PlanError, match="shift was replaced"):
        split(torch.randn(3, 4))


def test_items_of_arguments_make_no_part():
    model = fx.symbolic_trace(lambda batch, extra: (batch["x"][0] + extra[1]).relu() * batch["x"][1])
    args = ({"x": (torch.randn(3), torch.randn(3))}, [None, torch.randn(3)])
    plan = tt.split(model, args, backend=separate_memory)
    assert [part.name for part in plan.parts] == ["_run_on_acc_0"] and plan.after.flops == plan.before.flops
    assert_close(plan.apply(model)(*args), model(*args))


def test_a_plan_describes_the_model_as_it_was_and_lets_it_go():
    model, x = fx.symbolic_trace(nn.Sequential(nn.Linear(256, 256), nn.Tanh())), torch.randn(2, 256)
    plan, expected = tt.split(model, x), tt.split(model, x).after
    list(model.graph.nodes)[2].target = "0"
    weight = weakref.ref(model.half().get_parameter("0.weight"))
    del model
    gc.collect()
    assert weight() is None
    assert copy.deepcopy(plan).after == expected


def test_a_part_shows_its_code_after_an_estimate():
    split = split_of(Net().eval())
    tt.estimate(split, torch.randn(3, 4))
    assert "tanh" in split._run_on_cpu_1.code


def test_errors_name_the_cause():
    model, x = fx.symbolic_trace(lambda x, bias: nn.functional.linear(x, x, bias)), torch.ones(2, 2)
    with pytest.raises(tt.PlanError, match="a tensor as bias, not NoneType"):
        tt.split(model, (x, x[0]), backend="cpu").apply(model)(x, None)
    with pytest.raises(tt.PlanError, match="cannot use the device 'cuda:99'"):
        tt.split(model, (x, x[0]), backend="cuda:99").apply(model)
    with pytest.raises(InputError, match=r"no op 'aten\.lineer'"):
        tt.split(model, (x, x[0]), supports=["aten.lineer"])


def test_a_draw_from_pythons_generator_is_not_frozen():
    class Sometimes(nn.Linear):
        def forward(self, x):
            return super().forward(x) if random.random() < 0.99 else x

    with pytest.raises(tt.TailorError, match="Python's or NumPy's generator"):
        tt.split(Sometimes(4, 4), torch.ones(2, 4), supports=lambda node: True)
