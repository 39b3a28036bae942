"""Every file in `tests/fixtures` opens, and each kind that is written today has one there.

The first release's plans are applied beside the other tests of their pass, and the later ones here.
"""

import copy
import functools
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

import torchtailor as tt
from support import saved_jobs
from support.allocator import real_peak, storage_bytes, transient_peak
from support.cli import run_cli
from support.fitting import slow
from support.offloading import train
from support.parallel import fake_world
from support.ranks import run_on_ranks
from torchtailor.loading import _CLASSES

FIXTURES = Path(__file__).parent / "fixtures"
HEADERS = {
    file.name: json.loads(file.read_text(encoding="utf-8")) for file in sorted(FIXTURES.glob("*-v*.json"))
}


@pytest.fixture(autouse=True)
def _never_plans_again(monkeypatch):
    monkeypatch.setattr("torchtailor.runtime.fitted._Runtime._plan", None)


@pytest.mark.parametrize("kind", _CLASSES)
def test_each_version_of_each_kind_has_a_file(kind):
    versions = {header["version"] for header in HEADERS.values() if header.get("kind") == kind}
    assert versions == set(range(1, pkgutil.resolve_name(_CLASSES[kind]).FORMAT.version + 1))


@pytest.mark.parametrize("name", [name for name, header in HEADERS.items() if header.get("kind") in _CLASSES])
def test_it_is_shown_and_saved_again(name, tmp_path):
    shown = run_cli("show", FIXTURES / name, "--json", tmp_path / name)
    assert shown.code == 0, shown.err
    assert run_cli("show", tmp_path / name).out == shown.out


def test_a_plan_that_offloads(tmp_path):
    plan, (model, x) = tt.load(FIXTURES / "fit-plan-v1-offloaded.json"), saved_jobs.heavy_blocks()
    fitted = plan.apply(copy.deepcopy(model), folder=tmp_path)
    optimizer = plan.wrap(torch.optim.AdamW(fitted.parameters()))
    assert train(fitted, optimizer, x) == train(model, torch.optim.AdamW(model.parameters()), x)
    assert plan.verify(model, x).peak <= plan.budget < 2 * storage_bytes(model.parameters())


def test_a_plan_for_a_function():
    (step, batch, state), (plain_step, _, plain_state) = saved_jobs.triplets(), saved_jobs.triplets()
    plan = tt.load(FIXTURES / "fit-plan-v1-function.json")
    plan.apply(state)
    peaks = [transient_peak(functools.partial(each, *batch)) for each in (step, plain_step)]
    assert peaks[0] + storage_bytes([*batch, *state["encoder"].parameters()]) <= plan.budget < peaks[1]
    torch.testing.assert_close(state["encoder"].state_dict(), plain_state["encoder"].state_dict())


def test_a_plan_with_tiles():
    plan, (model, image) = tt.load(FIXTURES / "chunk-plan-v1-tiles.json"), saved_jobs.convolutions()
    fitted = plan.apply(model)
    with torch.no_grad():
        torch.testing.assert_close(fitted(image), model(image), rtol=0, atol=1e-4)
    assert real_peak(fitted, image) <= plan.budget < real_peak(model, image)


def test_a_standard_plan_cuts_its_weights():
    plan, (model, _) = tt.load(FIXTURES / "standard-plan-v1.json"), saved_jobs.heavy_blocks()
    with fake_world(2):
        up, _, down = plan.apply(model)[0]
        assert plan.parallel == "tp=2" and isinstance(up.weight, DTensor)
        assert (up.weight.to_local().shape, down.weight.to_local().shape) == ((128, 64), (64, 128))


@slow
def test_a_standard_plan_gives_the_whole_models_results():
    run_on_ranks(2, {"standard": (saved_jobs.check_on_a_rank, FIXTURES / "standard-plan-v1.json")})


def test_measured_links_are_used(tmp_path, monkeypatch):
    def seconds(**links):
        step = {"train": True, "device": "h100", "parallel": "fsdp=8"}
        profile = tt.estimate(saved_jobs.blocks(2), torch.ones(8, 16), **step, **links)
        return [each.seconds for each in profile.communication.traffic]

    monkeypatch.setenv("TORCHTAILOR_CONFIG_DIR", str(tmp_path))
    usual, given = (
        seconds(),
        seconds(links={"within": (2e-6, 300e9), "between": (6e-6, 20e9), "node_size": 4}),
    )
    shutil.copy(FIXTURES / "links-v1.json", tmp_path / "links.json")
    assert seconds() == pytest.approx(given) and given != usual
