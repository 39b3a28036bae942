"""Models that do not export whole."""

import copy
import os
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchtailor as tt
from support.split_graphs import Function, separate_memory
from torchtailor.errors import InputError, SplitWarning

slow = pytest.mark.skipif(not os.environ.get("TORCHTAILOR_SLOW"), reason="set TORCHTAILOR_SLOW=1")
pytestmark = pytest.mark.filterwarnings("error::torchtailor.errors.SplitWarning")


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(8, 2), 1.0

    def forward(self, x, power=1):
        return (self.linear(x) * self.gain) ** power


class Chooser(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.rare = Head(), nn.Linear(8, 2)

    def forward(self, hidden, keep):
        rows = [row for row, is_kept in enumerate(keep.tolist()) if is_kept]
        return self.head(hidden[rows]) if rows else self.rare(hidden)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.chooser = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8)), Chooser()

    def forward(self, x):
        return {"found": self.chooser(self.body(x), x[:, 0] > 0)}


def rows(kept):
    x = torch.rand(6, 4) + 0.1
    x[kept:, 0] *= -1
    return x


def counting(calls):
    return lambda part, inputs: lambda *args: calls.append(1) or separate_memory(part, inputs)(*args)


def test_the_largest_submodules_that_export_are_split():
    model, calls = Detector().eval(), []
    plan = tt.split(model, rows(3), exclude=["body.1"], backend=counting(calls))
    assert [(piece.module, len(piece.parts)) for piece in plan.pieces] == [("body", 3), ("chooser.head", 1)]
    assert [(op.op, op.module) for op in plan.left_behind] == [
        ("Detector", ""),
        ("Chooser", "chooser"),
        ("aten.tanh", "body.1"),
    ]
    assert "depends on a tensor's values" in plan.left_behind[1].reason or "tolist" in str(plan)
    split = plan.apply(model)
    for kept, parts in ((3, 3), (5, 3), (1, 3), (0, 2), (4, 3)):
        calls.clear()
        assert_close(split(x := rows(kept)), model(x))
        assert len(calls) == parts
    assert not split(x)["found"].requires_grad and split.state_dict().keys() == model.state_dict().keys()
    assert all("forward" not in vars(module) for module in model.modules())


def test_gradients_flow_without_a_back_end():
    model, x = Detector(), rows(3)
    outputs = (module(x)["found"].sum() for module in (model, tt.split(model, x).apply(model)))
    assert_close(*(torch.autograd.grad(output, model.body[0].weight) for output in outputs))


def test_a_saved_plan_applies_in_place_and_comes_off(tmp_path):
    model, x = Detector().eval(), rows(3)
    expected = model(x)
    tt.split(model, x, backend="cpu").save(tmp_path / "plan.json")
    plan = tt.load(tmp_path / "plan.json")
    assert plan.verify(model, x).output_error == 0 and "does not export whole" in str(plan)
    assert plan.apply(model, inplace=True) is model
    for module in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(module(x), expected)
    with pytest.raises(tt.PlanError, match="split in eval mode"):
        model.train()(x)
    with pytest.raises(tt.PlanError, match="already"):
        plan.apply(model.eval())
    plan.remove(model)
    assert all("forward" not in vars(module) for module in model.modules())


def test_planning_on_meta():
    with torch.device("meta"):
        plan = tt.split(Detector().eval(), torch.empty(6, 4), backend="cpu")
    model, x = Detector().eval(), rows(3)
    assert plan.pieces[0].module == "body"
    assert_close(plan.apply(model)(x), model(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.chooser.head, "gain", 3.0),
        lambda model: model.body[0].register_forward_hook(lambda module, args, output: output * 2),
        lambda model: model.body.__setitem__(1, nn.ReLU()),
        lambda model: model.chooser.head.register_forward_pre_hook(lambda module, args: (*args, 2)),
    ],
)
def test_what_a_graph_does_not_cover_runs_in_pytorch(change):
    model, x = Detector().eval(), rows(3)
    split = tt.split(model, x, backend="cpu").apply(model)
    change(model)
    change(split)
    with pytest.warns(SplitWarning, match="runs in PyTorch"):
        assert_close(split(x), model(x))
    with warnings.catch_warnings(action="ignore"):
        assert_close(copy.deepcopy(split)(x), model(x))


def test_a_piece_with_hooks_inside_is_split_below_them():
    model, x, seen = Detector().eval(), rows(3), []
    model.body[2].register_forward_hook(lambda module, args, output: seen.append(output))
    plan = tt.split(model, x, backend="cpu")
    assert [piece.module for piece in plan.pieces] == ["body.0", "body.2", "chooser.head"]
    split = plan.apply(model)
    seen.clear()
    split(x)
    assert len(seen) == 1


def test_python_may_write_through_a_view_that_a_piece_returns():
    class Both(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return hidden, hidden[0], x[1]

    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = Both(2, 2)

        def forward(self, x):
            x = x + float(x.sum() > 0)
            hidden, row, other = self.both(x)
            row.zero_()
            other.zero_()
            return hidden + x if x.sum() else x

    model, x = Writer(), torch.ones(2, 2)
    plan = tt.split(model, x, backend=separate_memory)
    assert plan.pieces and plan.parts[0].accelerated
    assert_close(plan.apply(model)(x), model(x))


def test_options_hold_for_all_pieces_together():
    model, x = Detector().eval(), rows(3)
    plan = tt.split(model, x, max_parts=1, backend="cpu")
    assert [part.accelerated for part in plan.parts] == [True, False]
    assert_close(plan.apply(model)(x), model(x))
    assert [part.accelerated for part in tt.split(model, x, exclude=["chooser"]).parts] == [True, False]
    with pytest.raises(InputError, match="bodi"):
        tt.split(model, x, exclude=["bodi"])


def test_verify_names_the_part_that_drifts():
    def biased(part, inputs):
        return lambda *tensors: [result + (result.shape[1] == 2) for result in part(*tensors)]

    model, x = Detector().eval(), rows(3)
    with pytest.raises(tt.PlanError, match="_run_on_acc_1 is the first part"):
        tt.split(model, x, backend=biased).verify(model, x)


@slow
def test_ssdlite_gives_the_same_detections(onnx_runtime):
    pytest.importorskip("torchvision")
    from support.detectors import detector, same_detections

    model, images = detector("ssdlite320_mobilenet_v3_large")
    plan = tt.split(model, (images,), backend="onnxruntime")
    assert [piece.module for piece in plan.pieces] == ["backbone", "head"]
    assert all(part.accelerated for part in plan.parts)
    with torch.no_grad():
        assert same_detections(plan.apply(model)(images), model(images))


def test_a_piece_that_needs_a_graph_for_each_size_is_not_split_for_ever():
    model, calls = Detector().eval(), []
    model.chooser.head = nn.Sequential(nn.Linear(8, 2), Function(lambda x: x / len(x)))
    split = tt.split(model, rows(3), backend=counting(calls), exclude=["body"]).apply(model)
    with pytest.warns(SplitWarning, match="keep changing"):
        for x in (torch.ones(size, 4) for size in range(4, 14)):
            assert_close(split(x), model(x))
    assert len(calls) == 8


def test_a_model_that_differentiates_a_piece_gets_its_share():
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = nn.Linear(4, 1)

        def forward(self, x):
            x = (x if x.sum() > 0 else -x).detach().requires_grad_()
            with torch.enable_grad():
                return torch.autograd.grad(self.energy(x).sum() + x.square().sum(), x)

    model, x = Forces().eval(), rows(3)
    split = tt.split(model, x, backend="cpu").apply(model)
    with pytest.warns(SplitWarning, match="Gradients are on"):
        assert_close(split(x), model(x))
