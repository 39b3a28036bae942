"""Saving, applying and calling a split."""

import copy
import inspect
import pickle
from collections import namedtuple
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import fx, nn

import torchtailor as tt
from support.split_graphs import Function, separate_memory
from torchtailor.errors import InputError

aten = torch.ops.aten
Pair = namedtuple("Pair", "left right")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)

    def forward(self, x, shift, *, scale=1.0):
        hidden = self.norm(self.first(x)).tanh()
        return {"pair": Pair(self.last(hidden) * scale + shift, hidden), "scale": scale}


@pytest.fixture(scope="module")
def planned():
    model, args = Net().eval(), (torch.randn(3, 4), torch.randn(2))
    return model, args, tt.split(model, args, {"scale": 2.0}, exclude=[aten.tanh])


def test_is_called_like_the_original(planned):
    model, (x, shift), plan = planned
    split, expected = plan.apply(model), model(x, shift, scale=2.0)
    assert inspect.signature(split.forward) == inspect.signature(model.forward)
    for found in (split(x, shift, scale=2.0), split(scale=2.0, shift=shift, x=x.T.contiguous().T)):
        torch.testing.assert_close(found, expected)
        assert type(found["pair"]) is Pair
    gradients = (torch.autograd.grad(out["pair"].left.sum(), model.first.weight) for out in (found, expected))
    torch.testing.assert_close(*gradients)
    assert plan.after.flops == plan.before.flops
    assert plan.after.modules["_run_on_acc_2"].macs.total == 3 * 6 * 2


def test_keeps_metadata_and_input_order(planned):
    model, _, plan = planned
    last = plan.apply(model)._run_on_acc_2.graph
    assert [node.name for node in last.find_nodes(op="placeholder")] == ["input_1", "tanh"]
    assert last.find_nodes(op="call_function", target=aten.linear.default)[0].meta["val"].shape == (3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda split, x, shift: split(x[0], shift, scale=2.0), "planned for input 0=3x4:float32, not"),
        (lambda split, x, shift: split(x, shift.double(), scale=2.0), "float64"),
        (lambda split, x, shift: split(x, shift, scale=3.0), "other than tensors"),
        (lambda split, x, shift: split.train()(x, shift, scale=2.0), "split in eval mode"),
    ],
)
def test_refuses_calls_that_the_graph_would_get_wrong(planned, call, message):
    model, args, plan = planned
    with pytest.raises(tt.PlanError, match=message):
        call(plan.apply(model), *args)
    assert not model.training


def test_a_mode_that_changes_nothing_may_change():
    model, x = nn.Linear(2, 2), torch.randn(2)
    torch.testing.assert_close(tt.split(model, x).apply(model).eval()(x), model(x))


def test_refuses_other_models(planned):
    plan = planned[2]
    with pytest.raises(tt.PlanError, match="another model"):
        plan.apply(nn.Linear(4, 6))
    with pytest.raises(tt.PlanError, match="another mode"):
        plan.apply(Net())
    with pytest.raises(tt.PlanError, match="not the one that was split"):
        tt.split(Function(torch.sin), torch.ones(2)).apply(Function(torch.cos))


def test_a_plan_from_meta_applies_after_loading(planned, tmp_path):
    model, args, _ = planned
    with torch.device("meta"):
        ghost, inputs = Net().eval(), (torch.empty(3, 4), torch.empty(2))
    plan = tt.split(ghost, inputs, exclude=[aten.tanh], backend=separate_memory)
    plan.save(tmp_path / "plan.json")
    loaded = tt.load(tmp_path / "plan.json")
    assert loaded == plan and str(loaded) == str(plan) and isinstance(loaded, tt.Plan)
    with pytest.raises(tt.PlanError, match="backend="):
        loaded.apply(model)
    torch.testing.assert_close(loaded.apply(model, backend=separate_memory)(*args), model(*args))


def test_inputs_that_a_file_cannot_hold_are_asked_for(tmp_path):
    model, args = Function(lambda pair: pair.left + pair.right), (Pair(torch.ones(2), torch.ones(2)),)
    tt.split(model, args).save(tmp_path / "plan.json")
    with pytest.raises(InputError, match=r"apply\(model, args, kwargs\)"):
        tt.load(tmp_path / "plan.json").apply(model)
    assert tt.load(tmp_path / "plan.json").apply(model, args)(*args).tolist() == [2, 2]


@pytest.mark.parametrize("backend", [None, separate_memory])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda split: pickle.loads(pickle.dumps(split))])
def test_copies_work(planned, duplicate, backend):
    model, args, plan = planned
    copied = duplicate(plan.apply(model, backend=backend))
    torch.testing.assert_close(copied(*args, scale=2.0), model(*args, scale=2.0))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total = self.total + x.relu_().sum(0)
        return nn.functional.dropout(self.norm(x).tanh()) + self.total


@pytest.mark.parametrize("backend", [None, separate_memory, "cpu"])
def test_state_advances_as_in_the_original(backend):
    model, x = Counting(), torch.randn(3, 4)
    original, given = copy.deepcopy(model), x.clone()
    plan = tt.split(model, x, exclude=[aten.tanh], backend=backend)
    assert plan.verify(model, x).output_error == 0 and torch.equal(x, given)
    split, results = plan.apply(model), []
    for module, inputs in ((original, given), (split, x)):
        torch.manual_seed(1)
        results.append([module(inputs) for _ in range(2)])
    torch.testing.assert_close(
        (results[1], x, model.state_dict()), (results[0], given, original.state_dict())
    )


def test_overlapping_inputs_are_refused_where_a_copy_is_written():
    model, x = fx.symbolic_trace(lambda a, b: a.add_(1) * b), torch.ones(2)
    plan = tt.split(model, (x, x + 1))
    assert plan.apply(model)(x, x[:]).tolist() == [4, 4]
    with pytest.raises(tt.PlanError, match="share memory"):
        plan.apply(model, backend=separate_memory)(x, x[:])


def test_a_write_that_depends_on_strides():
    model, whole = fx.symbolic_trace(lambda x: x.reshape(-1).add_(1) * 2), torch.zeros(3, 4)
    split = tt.split(model, whole[:, :2], backend=separate_memory).apply(model)
    assert split(whole[:, :2]).sum() == 12 and not whole.any()
    with pytest.raises(tt.PlanError, match="other strides"):
        tt.split(model, whole, backend=separate_memory).apply(model)(torch.zeros(4, 3).T)


def test_dynamic_shapes_and_their_guards():
    model = Function(lambda x: x.reshape(x.shape[0] * 2, -1).sin().reshape(x.shape[0], -1))
    program = torch.export.export(
        model, (torch.randn(3, 4),), dynamic_shapes=({0: torch.export.Dim("batch")},)
    )
    plan = tt.split(program, exclude=[aten.sin], backend=separate_memory)
    split, x = plan.apply(program), torch.randn(7, 4)
    assert len(plan.parts) == 3 and torch.equal(split(x), model(x))
    with pytest.raises((AssertionError, RuntimeError), match="4"):
        split(torch.randn(7, 6))


def doubled_by_numpy(x):
    return torch.from_numpy(x.numpy(force=True) * 2)


fx.wrap(doubled_by_numpy)


def test_an_op_that_needs_values_is_run_for_real():
    model = fx.symbolic_trace(nn.Sequential(nn.Linear(64, 64), Function(lambda x: doubled_by_numpy(x).sin())))
    x = torch.randn(4096, 64)
    plan = tt.split(model, x, exclude=[doubled_by_numpy])
    assert [part.bytes_out for part in plan.parts] == [x.nbytes] * 3 and "one real run" in str(plan)
    torch.testing.assert_close(plan.apply(model)(x), model(x))


def test_a_part_can_be_replaced_or_split_again(planned):
    model, args, plan = planned
    split = plan.apply(model)
    split._run_on_acc_0 = tt.split(part := split._run_on_acc_0, args[0], exclude=["linear"]).apply(part)
    torch.testing.assert_close(split(*args, scale=2.0), model(*args, scale=2.0))
    split._run_on_cpu_1 = Function(lambda x: (x * 0,))
    assert not split(*args, scale=2.0)["pair"].right.any()


def test_report_and_drawing(tmp_path):
    model = nn.Sequential()
    model.add_module("<b>[red]\x1b", nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU()))
    plan = tt.split(model, torch.randn(2, 4), exclude=[aten.tanh])
    assert "aten.tanh (<b>[red]\\x1b.1): it is excluded" in str(plan) and "_run_on_acc_2" in str(plan)
    plan.html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text(encoding="utf-8").partition("<script")[0]
    drawing = ElementTree.fromstring(page[page.index("<svg xmlns") : page.rindex("</svg>") + 6])
    assert [box.get("class") for box in drawing.findall("{*}g")] == ["accelerated", "cpu", "accelerated"]
    assert len(drawing.findall("{*}path")) == 2 and "<b>" not in page


def test_version_1_stays_readable():
    plan = tt.load(Path(__file__).parents[2] / "fixtures" / "split-plan-v1.json")
    model, x = fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU())), torch.randn(2, 4)
    split = plan.apply(model)
    assert [name for name, _ in split.named_children()] == ["_run_on_acc_0", "_run_on_cpu_1", "_run_on_acc_2"]
    assert torch.equal(split(x), model(x))
    assert plan.before.macs.total == plan.after.macs.total == 32
