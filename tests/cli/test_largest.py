import math
import re
from pathlib import Path

import pytest

from support.cli import run_cli
from torchtailor.profiling.size_search import largest_feasible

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


STACK = """
import torch
from torch import nn

class Stack(nn.Module):
    def __init__(self, longest):
        super().__init__()
        self.positions = nn.Embedding(longest, 8)
        block = lambda: nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
        self.blocks = nn.Sequential(block(), block())

    def forward(self, x):
        return self.blocks(x + self.positions.weight[: x.shape[1]]).square().mean()

def long(batch=1, seq=512):
    return Stack(20_000).requires_grad_(False), (torch.ones(batch, seq, 8, requires_grad=True),)

def short(batch=1, seq=512):
    return Stack(1024), (torch.ones(batch, seq, 8),)
"""


def found_size(outcome):
    assert outcome.code == 0, outcome.err
    return int(re.search(r"The largest --\w+ that fits is (\d+)\.", outcome.err)[1])


@pytest.fixture
def stack(tmp_path):
    (tmp_path / "two_blocks.py").write_text(STACK)
    return tmp_path / "two_blocks.py"


def test_the_longest_sequence_that_fit_reaches(stack):
    step = f"{stack}:long", "--train", "--budget", "2MiB"
    found = run_cli("fit", *step, "--seq", "max")
    size = found_size(found)
    assert f"1x{size}x8" in found.out and found.err.count("Trying") <= 7
    assert size > 2 * found_size(run_cli("estimate", *step, "--seq", "max"))
    assert run_cli("fit", *step, "--seq", int(1.02 * size)).code == 1


def test_fit_stops_at_the_models_own_limit(stack):
    found = run_cli("fit", f"{stack}:short", "--train", "--budget", "1GiB", "--seq", "max")
    assert found_size(found) == 1024 and "Memory is not the limit" in found.err


def test_fit_names_the_least_budget_if_no_size_fits(stack):
    found = run_cli("fit", f"{stack}:long", "--budget", "100KiB", "--batch", "max")
    assert found.code == 1 and "the least is" in found.err and not found.out


@pytest.mark.parametrize(
    ("demand", "largest", "most_searches"),
    [
        (lambda n: 0.02 + n / 78.4, 76, 4),
        (lambda n: 0.9 + n / 123_456.7, 12_345, 6),
        (lambda n: 0.3 + (n / 5000) ** 2, 4183, 12),
        (lambda n: max(0.95, n / 700.5), 700, 12),  # an optimizer's step sets the peak at first
        (lambda n: n / 9000 if n <= 1000 else math.inf, 1000, 12),
        (lambda n: 1.2 + n / 100, 1, 2),
        (lambda n: 1.2, 1, 2),
    ],
)
@pytest.mark.parametrize("start", [2, 512])
def test_the_search_ends_within_a_percent(demand, largest, most_searches, start):
    asked = []
    found = largest_feasible(lambda size: asked.append(size) or demand(size), start)
    assert found == pytest.approx(largest, rel=0.011)
    assert len(asked) == len(set(asked)) <= most_searches + 1


def test_at_a_jump_the_prediction_errs_upwards_from_where_the_command_backs_off():
    assert 300 <= largest_feasible(lambda size: 0.5 + 0.6 * (size > 300), 2) <= 310
