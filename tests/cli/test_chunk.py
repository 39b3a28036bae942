import json

import pytest

from support.cli import run_cli

FACTORY = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8))
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "wide.py").write_text(FACTORY)
    return f"{tmp_path / 'wide.py'}:build", "--input", "400x8"


def test_plan_with_its_code_and_file(model, tmp_path):
    result = run_cli("chunk", *model, "--budget", "256KiB", "--code", "--json", str(tmp_path / "plan.json"))
    assert result.code == 0 and "400x256" in result.out and "for i in slices(400" in result.out
    assert json.loads((tmp_path / "plan.json").read_text())["after"]["memory"]["peak"] <= 2**18
    assert "400x256" in run_cli("show", str(tmp_path / "plan.json")).out


def test_a_budget_out_of_reach(model):
    result = run_cli("chunk", *model, "--budget", "1KiB")
    assert result.code == 1 and "the least is" in result.err


def test_loss_only_needs_training(model):
    assert run_cli("chunk", *model, "--loss-only").code == 2
