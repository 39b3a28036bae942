"""Saved activations on disk, against the allocator and the unchanged model."""

import copy
import errno
import gc
import os
import pickle
import shutil

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.allocator import real_peak
from torchtailor.passes import mapped_files
from torchtailor.passes.checkpoint.transform import Checkpointing
from torchtailor.passes.offload import places
from torchtailor.passes.offload.activations import Offloading
from torchtailor.passes.transform import Candidate, Stack
from torchtailor.profiling.step import make_step
from torchtailor.records.checkpoint import Recomputation, Recomputed
from torchtailor.records.offload import Offloaded
from torchtailor.runtime.forward_overrides import wrapped

ROWS = 2048
STREAM = ROWS * 16 * 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.drop = nn.BatchNorm1d(16), nn.Linear(16, 16), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.linear(self.norm(x)).tanh()) * x[:, :1]


def stack(depth):
    return nn.Sequential(nn.Linear(16, 16), *(Block() for _ in range(depth)))


def gradients(model, x, passes=1, **options):
    torch.manual_seed(1)
    loss = sum(model(x).square().mean() for _ in range(passes))
    found = torch.autograd.grad(loss, list(model.parameters()), **options)
    return (*found, *torch.autograd.grad(loss, list(model.parameters()))) if options else found


def transforms(only_inputs, recomputed, depth=5):
    names = tuple(map(str, range(1, depth + 1)))
    again = Recomputation(tuple(map(Recomputed, names)) if recomputed else ())
    return Checkpointing(again), Offloading(Offloaded("disk", None, names, only_inputs))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(("only_inputs", "recomputed"), [(True, True), (False, False), (False, True)])
def test_the_estimate_is_the_allocators_peak_and_gradients_are_exact(only_inputs, recomputed, autocast):
    model, x, chosen = stack(5), torch.randn(ROWS, 16), transforms(only_inputs, recomputed)
    step = make_step(model, x, train=True, autocast=autocast)
    fitted = wrapped(model, Stack(step.device, chosen).wrappers)
    offloaded, kept = (Candidate.estimate(step, *each).point.peak for each in (chosen, chosen[:1]))
    assert offloaded < kept
    assert real_peak(fitted, x, train=True, autocast=autocast) == pytest.approx(offloaded, rel=0.005)
    for options in ({}, {"passes": 3}, {"retain_graph": True}):
        torch.testing.assert_close(
            gradients(fitted, x, **options), gradients(model, x, **options), rtol=0, atol=0
        )


@pytest.mark.parametrize("only_inputs", [True, False])
def test_compiled_blocks_offload_too(only_inputs):
    model, x = stack(5).eval(), torch.randn(ROWS, 16)
    fitted = wrapped(model, transforms(only_inputs, False)[1].wrappers(None))
    torch.compiler.reset()
    torch.testing.assert_close(gradients(torch.compile(fitted, backend="aot_eager"), x), gradients(model, x))


def test_a_saved_tensor_that_is_overwritten_raises_as_it_would_without_the_plan():
    class Overwrites(nn.Module):
        def forward(self, x):
            return x.exp().add_(1)

    model = nn.Sequential(nn.Linear(16, 16), *(Overwrites() for _ in range(5)))
    for only_inputs in (True, False):
        fitted = wrapped(model, transforms(only_inputs, False)[1].wrappers(None))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            fitted(torch.zeros(ROWS, 16)).sum().backward()


def test_copies_hide_behind_computation_until_they_take_longer(monkeypatch):
    step = make_step(stack(5), torch.randn(ROWS, 16), train=True)

    def waited(bandwidth):
        monkeypatch.setattr(places, "_DISK_BANDWIDTH", bandwidth)
        trace = Candidate.estimate(step, *transforms(True, True)).trace
        assert trace.ledger.most_off_device == 4 * STREAM
        return sum(op.facts.time.seconds for op in trace.ops if op.facts.name.startswith("offload."))

    assert waited(1e15) == 0
    assert waited(STREAM) == pytest.approx(2 * 4, rel=0.01)  # a second for each of four, there and back


@pytest.fixture(scope="module")
def deep():
    torch.manual_seed(0)
    model, x = stack(24), torch.randn(ROWS, 16)
    return model, x, tt.fit(model, x, train=True, budget=11 * STREAM, offload="disk")


def test_it_reaches_what_recomputation_cannot(deep, tmp_path):
    model, x, plan = deep
    assert tt.checkpoint(model, x, train=True, budget="min").budget > plan.budget
    assert plan.after.memory.offloaded >= 10 * STREAM and plan.before.memory.offloaded == 0
    assert "Offloaded to disk" in str(plan)
    plan.save(tmp_path / "plan.json")
    folder = tmp_path / "scratch"
    fitted = tt.load(tmp_path / "plan.json").apply(model, folder=folder)
    for each in (fitted, copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        assert real_peak(each, x, train=True) <= plan.budget
    assert not list(folder.iterdir())
    assert plan.verify(model, x).gradient_error < 1e-3


def test_the_file_does_not_grow_with_steps_or_abandoned_graphs(deep, tmp_path):
    model, x, plan = deep
    fitted = plan.apply(model, folder=tmp_path)
    for rows in (ROWS, 1500, 700):
        fitted(x[:rows]).sum().backward()
        fitted(x[:rows])
        gc.collect()
    (file,) = mapped_files.scratch_in(str(tmp_path), os.getpid()).taken
    assert os.fstat(file.file.fileno()).st_blocks * 512 == pytest.approx(
        plan.after.memory.offloaded, abs=8192
    )


def test_nothing_is_offloaded_without_need_or_beyond_its_budget(deep):
    model, x, _ = deep
    assert tt.fit(model, x, train=True, budget="1GiB", offload="disk").after.memory.offloaded == 0
    most = 8 * STREAM
    bounded = tt.fit(stack(12), x, train=True, budget=17 * STREAM, offload="disk", offload_budget=most)
    assert bounded.after.memory.offloaded <= most


def test_a_full_disk_is_named_before_the_step_or_in_it(deep, tmp_path, monkeypatch):
    model, x, plan = deep
    with pytest.raises(tt.TailorError, match="Cannot offload to"):
        plan.apply(model, folder=tmp_path / "absent" / "too")
    fitted = plan.apply(model, folder=tmp_path)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(mapped_files.Extent, "transfer", full)
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(100, 99, 1))
        with pytest.raises(tt.PlanError, match="which has 1 B free"):
            plan.apply(model)
        with pytest.raises(tt.PlanError, match="No space left"):
            fitted(x)
    assert real_peak(fitted, x, train=True) <= plan.budget


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "host"}, "needs an accelerator"),
        ({"offload": True}, '"host", "disk" or None'),
        ({"offload_budget": "1GiB"}, "needs offload="),
        ({"offload": "disk", "mesh": 2}, "for one device"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tt.TailorError, match=message):
        tt.fit(stack(1), torch.ones(4, 16), train=True, budget="1GiB", **options)
