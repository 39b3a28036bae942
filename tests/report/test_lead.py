"""Every report opens with its verdict, and then with what could change it."""

import dataclasses
from pathlib import Path

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.cli import run_cli
from support.profiles import sample_profile
from torchtailor.records.profile import Capacity

FIXTURES = Path(__file__).parents[1] / "fixtures"
GIB = 2**30


def on_gpu(total, **changes):
    """A peak of 8 GiB, all that is reserved, beside a context of 1 GiB."""
    memory = dataclasses.replace(sample_profile().memory, reserved=8 * GIB)
    return sample_profile(memory=memory, capacity=Capacity(int(total * GIB), GIB, False, False), **changes)


def paragraphs(report):
    return [" ".join(each.split()) for each in str(report).split("\n\n")]


def test_the_verdict_comes_first_and_its_assumptions_next():
    verdict, assumed, uncounted, heading, *_ = paragraphs(
        on_gpu(16, assumptions=("Routing is balanced.",), uncounted=("lib.op",))
    )
    assert verdict.startswith("Fits on cpu, with 7.00 GiB to spare.") and "the peak takes 8.00 GiB" in verdict
    assert assumed == "Assumptions - Routing is balanced."
    assert "lib.op" in uncounted and heading.startswith("Net: training step")


@pytest.mark.parametrize(("total", "is_close"), [(8, False), (8.8, True), (9.2, True), (10, False)])
def test_a_close_call_says_so(total, is_close):
    assert ("within an estimate's error" in paragraphs(on_gpu(total))[0]) == is_close


def test_without_a_limit_the_main_figures_lead():
    assert paragraphs(sample_profile())[0] == "A step takes 12.0 GMACs, 24.0 GFLOPs and 8.00 GiB at its peak."


def test_training_without_an_optimizer_is_an_assumption():
    def assumed(**step):
        return "no optimizer state" in paragraphs(tt.estimate(nn.Linear(4, 4), torch.ones(2, 4), **step))[1]

    assert assumed(train=True) and not assumed(train=True, optimizer="sgd") and not assumed()


def test_a_budget_that_is_exceeded_comes_before_a_gpu_that_has_room(tmp_path):
    (tmp_path / "one_layer.py").write_text("import torch\nmodel = torch.nn.Linear(64, 64)")
    step = f"{tmp_path / 'one_layer.py'}:model", "--input", "2x64", "--device", "t4"
    first, second = run_cli("estimate", *step, "--budget", "1KiB").out.splitlines()[:2]
    assert "over the budget of 1.00 KiB" in first and second.startswith("Fits on t4")


@pytest.mark.parametrize("name", ["checkpoint-plan-v1", "chunk-plan-v1", "fit-plan-v1", "shard-plan-v2"])
def test_a_plan_leads_with_its_budget_and_conditions(name):
    verdict, conditions, *_ = paragraphs(run_cli("show", FIXTURES / f"{name}.json").out)
    assert "keeps the budget of" in verdict.lower()
    assert conditions.startswith("The budget holds on these conditions") and "runs on cpu" in conditions


def test_a_plans_time_includes_the_python_of_its_checkpoints():
    plan = tt.load(FIXTURES / "fit-plan-v1-function.json")
    assert plan.after.seconds.total < 1.3 * plan.before.seconds.total < plan.trade_offs[0].seconds
    assert "in about 2.1x the time" in paragraphs(plan)[0] and "checkpoints adds about" in str(plan)


def test_a_diff_leads_with_its_ratios(tmp_path):
    small = sample_profile()
    large = sample_profile(memory=dataclasses.replace(small.memory, peak=12 * GIB))
    small.save(tmp_path / "a.json"), large.save(tmp_path / "b.json")
    outcome = run_cli("diff", tmp_path / "a.json", tmp_path / "b.json")
    assert paragraphs(outcome.out)[0] == "Beside A, B takes 1.50x the peak memory, 1.00x the FLOPs."
