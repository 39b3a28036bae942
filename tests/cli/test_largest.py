import re
from pathlib import Path

import pytest

from support.cli import run_cli

FACTORY = """
import torch

def build(batch=1, seq=8):
    print("building")
    return torch.nn.Linear(64, 64, bias=False), (torch.empty(batch, seq, 64),)
"""
WEIGHTS, TOKEN = 64 * 64 * 4, 2 * 64 * 4


@pytest.fixture
def model(tmp_path: Path):
    (tmp_path / "sized_linear.py").write_text(FACTORY)
    return f"{tmp_path / 'sized_linear.py'}:build"


@pytest.mark.parametrize(
    ("sizes", "shape"), [("--batch max --seq 10", "123x10x64"), ("--batch 3 --seq MAX", "3x411x64")]
)
def test_the_largest_size_is_estimated(model, sizes, shape):
    outcome = run_cli("estimate", model, *sizes.split(), "--budget", WEIGHTS + 1234 * TOKEN, "--json", "-")
    assert shape in outcome.json()["step"]["inputs"][0]
    assert re.search(r"The largest --\w+ that fits is (123|411)\.", outcome.err)
    assert outcome.err.count("building") == 1


def test_without_a_budget_the_gpu_is_filled(model):
    outcome = run_cli("estimate", model, "--batch", "max", "--seq", 4096, "--device", "t4", "--json", "-")
    assert 12 * 2**30 < outcome.json()["memory"]["peak"] < 14.56 * 2**30


@pytest.mark.parametrize(
    ("options", "code", "complaint"),
    [
        ("--batch max --budget 1kb", 1, "Even size 1"),
        ("--batch max --seq max", 2, "Only one"),
        ("--batch most", 2, "--batch takes a whole number"),
        ("--batch max --input 2x64", 2, "--input"),
    ],
)
def test_refusals(model, options, code, complaint):
    outcome = run_cli("estimate", model, *options.split())
    assert outcome.code == code and complaint in outcome.err and not outcome.out
