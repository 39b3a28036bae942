"""`plan.export`, checked by running its files with `examples/run_exported.py`."""

import copy
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import torchtailor as tt
from support.split_graphs import Function
from torchtailor.errors import InputError, SplitWarning
from torchtailor.passes.split import deploy, onnx_runtime
from torchtailor.records.manifest import Manifest

ROOT = Path(__file__).parents[3]
pytest.importorskip("onnxscript")
Exported = pytest.importorskip("run_exported").Exported
aten = torch.ops.aten


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def exported(model, args, folder, kwargs=None, **options):
    tt.split(model, args, kwargs, **options).export(model, folder)
    return Exported(folder)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.out.weight = self.embed.weight

    def forward(self, batch, unused=None, scale=1.0, *, shift):
        hidden = (self.embed(batch["ids"]).T * scale).tanh().T.view(-1, 2, 2) + torch.tensor([1.0, 2.0])
        logits = self.out(hidden.flatten(1)) + shift[0] * batch["more"][1]
        return {"logits": logits, "rest": (hidden, None, 3, [self.out.bias, shift[0]])}


RUN = """
import sys
sys.modules["torchtailor"] = sys.modules["onnxscript"] = sys.modules["onnx"] = None
import torch
from run_exported import Exported

args, kwargs, expected = torch.load(sys.argv[1] + ".pt")
torch.testing.assert_close(Exported(sys.argv[1])(*args, **kwargs), expected)
"""


def test_the_files_run_without_torchtailor(tmp_path):
    def call():
        batch = {"ids": torch.randint(5, (3,)), "more": (torch.randn(1), torch.randn(5))}
        return (batch,), {"scale": 2.0, "shift": [torch.randn(5)]}

    model, folder = Tied(), tmp_path / "new" / "tied"
    run = exported(model, call()[0], folder, call()[1], exclude=[aten.tanh], backend="onnxruntime")
    assert sorted(contents(folder)) == [
        "acc_0.onnx",
        "acc_2.onnx",
        "cpu_1.pt2",
        "manifest.json",
        "state_0.pt",
    ]
    args, kwargs = call()
    torch.save((args, kwargs, model(*args, **kwargs)), f"{folder}.pt")
    subprocess.run([sys.executable, "-c", RUN, folder], cwd=ROOT / "examples", check=True)
    with pytest.raises(ValueError, match=r"exported for 2\.0"):
        run(*args, **kwargs | {"scale": 3.0})
    with pytest.raises(ValueError, match=r"batch\.ids must be int64 \[3\]"):
        run(args[0] | {"ids": torch.zeros(4, dtype=torch.int64)}, **kwargs)


def test_dynamic_sizes_stay_dynamic(tmp_path):
    model = Function(lambda x: x.cos().reshape(x.shape[0] * 2, -1).sin().reshape(x.shape[0], -1) + 1)
    batch = torch.export.Dim("batch", max=16)
    program = torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=({0: batch},))
    run = exported(program, (), tmp_path, exclude=[aten.sin], backend="onnxruntime")
    for x in (torch.randn(size, 4) for size in (1, 3, 16)):
        assert_close(run(x), model(x))
    with pytest.raises(ValueError, match="16"):
        run(torch.randn(17, 4))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(3))
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.calls.add_(1)
        self.total = self.total + x.mul_(2).sin()
        return self.total * self.calls


@pytest.mark.parametrize("backend", ["onnxruntime", "cpu"])
def test_buffers_and_inputs_change_as_in_the_model(backend, tmp_path):
    model, x = Counting(), torch.randn(3)
    run, given = exported(model, x, tmp_path, exclude=[aten.sin], backend=backend), x.clone()
    assert not model.calls.any() and not model.total.any()
    assert_close([run(given) for _ in range(3)], [model(x) for _ in range(3)])
    assert_close(given, x)


def test_bfloat16_stays_with_torch(tmp_path):
    model, x = nn.Linear(4, 4).bfloat16(), torch.randn(2, 4).bfloat16()
    with pytest.warns(SplitWarning, match=r"written as \.pt2"):
        assert_close(exported(model, x, tmp_path)(x), model(x))


def test_a_traced_graph_with_numbers_and_tuples(tmp_path):
    model, x = fx.symbolic_trace(lambda x, k: (torch.topk(x.sin(), k), x.size(0))), torch.randn(5)
    run = exported(model, (x, 2), tmp_path, backend="cpu")
    assert_close(run(x, 2), (tuple(model(x, 2)[0]), 5))
    with pytest.raises(tt.PlanError, match="Python value"):
        exported(fx.symbolic_trace(lambda x: x.sum().item()), x, tmp_path)


def test_objects_and_a_loaded_plan(tmp_path):
    model = Function(lambda box: SimpleNamespace(value=box.value + 1))
    box = SimpleNamespace(value=torch.ones(2))
    tt.split(model, (box,), backend="cpu").save(tmp_path / "plan.json")
    tt.load(tmp_path / "plan.json").export(model, tmp_path, (box,))
    assert Exported(tmp_path)(box).value.tolist() == [2, 2]


def test_weights_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_runtime, "_LARGEST_MESSAGE", 1000)
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    assert_close(exported(model, x, tmp_path, backend="onnxruntime")(x), model(x))
    assert json.loads((tmp_path / "manifest.json").read_text())["files"] == ["acc_0.onnx", "acc_0.onnx.data"]


def test_each_piece_of_a_model_is_a_program(tmp_path):
    class Branching(nn.Sequential):
        def forward(self, x):
            return self[1](x) if self[0](x).abs().sum() > 0 else x

    model, x = Branching(nn.Linear(2, 2), nn.Linear(2, 3)), torch.randn(4, 2)
    tt.split(model, x, backend="cpu").export(model, tmp_path)
    assert_close(Exported(tmp_path, "1")(x), model[1](x))
    with pytest.raises(ValueError, match=r"\['0', '1'\]"):
        Exported(tmp_path)


@pytest.fixture
def earlier(tmp_path):
    """A plan, its model, and a folder with an export of three parts and a file of the user's."""
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.ReLU()), torch.ones(2)
    tt.split(model, x, exclude=[aten.tanh], backend="cpu").export(model, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    return tt.split(model, x, exclude=[aten.relu], backend="cpu"), copy.deepcopy(model), tmp_path


def test_an_export_replaces_the_last_one_and_nothing_else(earlier):
    plan, model, folder = earlier
    plan.export(model, folder)
    assert sorted(contents(folder)) == ["acc_0.pt2", "cpu_1.pt2", "manifest.json", "notes.txt"]


@pytest.mark.parametrize(
    ("owner", "name", "count", "error", "raised"),
    [
        (deploy, "_save_pt2", 2, OSError(28, "No space left on device"), InputError),
        (deploy, "_save_pt2", 2, RuntimeError("no translation"), tt.PlanError),
        (Path, "rename", 6, KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_export_leaves_the_folder_as_it_was(earlier, monkeypatch, owner, name, count, error, raised):
    plan, model, folder = earlier
    before, original, calls = contents(folder), getattr(owner, name), []

    def failing(*args):
        calls.append(args)
        if len(calls) == count:
            raise error
        return original(*args)

    monkeypatch.setattr(owner, name, failing)
    with pytest.raises(raised):
        plan.export(model, folder)
    assert contents(folder) == before
    calls[:] = [None] * (count - 1)
    with pytest.raises(raised):
        plan.export(model, folder / "new" / "inner")
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["manifest.json", "acc_0.pt2"])
def test_a_file_of_the_users_is_not_overwritten(tmp_path, name):
    model = nn.Linear(2, 2)
    plan = tt.split(model, torch.ones(2), backend="cpu")
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=name):
        plan.export(model, tmp_path)
    with pytest.raises(InputError, match="not a folder"):
        plan.export(model, tmp_path / name)
    with pytest.raises(InputError, match="meta"):
        plan.export(model.to("meta"), tmp_path / "other")
    assert contents(tmp_path) == {name: b"{}"}


def test_version_1_stays_readable():
    manifest = Manifest.FORMAT.load(Manifest, ROOT / "tests/fixtures/split-manifest-v1.json")
    assert [part.file for part in manifest.parts] == ["acc_0.onnx", "cpu_1.pt2", "acc_2.onnx"]
    assert manifest.sizes[manifest.inputs[0].shape[0]] == (1, 16)


class TwoInputs(Function):
    def forward(self, x, y):
        return super().forward((x, y))


def test_small_terms_that_guard_a_singularity_are_kept(tmp_path):
    def guarded(pair):
        x, y = pair
        unit = x / (x.norm(dim=1, keepdim=True) + 1e-8)
        return unit, (1e-10 + x.relu()).log(), (x.clamp(-1, 1) * (1 - 1e-6)).sub(1).reciprocal(), y * 1

    model, args = TwoInputs(guarded), (torch.tensor([[0.0, 0.0], [1.0, -2.0]]), torch.ones(2))
    plan = tt.split(model, args, backend="onnxruntime")
    assert not plan.left_behind
    plan.export(model, tmp_path)
    for run in (plan.apply(model), Exported(tmp_path)):
        assert_close(run(*args), model(*args))


def test_an_argument_that_json_cannot_hold_is_checked_too(tmp_path):
    model, x = TwoInputs(lambda pair: pair[0].clamp(max=pair[1])), torch.ones(2)
    run = exported(model, (x, float("inf")), tmp_path, backend="cpu")
    assert_close(run(x, float("inf")), x)
    with pytest.raises(ValueError, match="exported for inf"):
        run(x, 0.0)
