"""CSV, Chrome traces and `diff`."""

import csv
import json

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.cli import run_cli
from support.models import mlp

NAMES = ["=1+1", "+x", "-x", "@x", " =x", "\t=x", 'a,"b";=c\nd', "\N{SNOWMAN}"]


@pytest.fixture(scope="module")
def profile():
    model = nn.Sequential(mlp())
    for name in NAMES:
        model.add_module(name, nn.Linear(64, 64))
    return tt.estimate(model, torch.ones(8, 64), train=True, optimizer="sgd")


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_csv_has_the_profiles_figures(profile, tmp_path):
    profile.csv(tmp_path / "modules.csv")
    profile.csv(tmp_path / "ops.csv", ops=True)
    modules, ops = rows_of(tmp_path / "modules.csv"), rows_of(tmp_path / "ops.csv")
    assert [int(row["macs_backward"]) for row in modules] == [
        cost.macs.backward for cost in profile.modules.values()
    ]
    assert (modules[2]["module"], modules[2]["output_shapes"]) == ("0.0", "[8x256]")
    assert sum(int(row["flops"]) for row in ops) == profile.flops.total
    assert max(int(row["live_bytes"]) for row in ops) == profile.memory.peak


def test_no_cell_is_a_formula(profile, tmp_path):
    profile.csv(tmp_path / "modules.csv")
    names = [row["module"] for row in rows_of(tmp_path / "modules.csv")][-len(NAMES) :]
    assert names == ["'=1+1", "'+x", "'-x", "'@x", "' =x", "\\t=x", 'a,"b";=c\\nd', "\N{SNOWMAN}"]


def test_the_chrome_trace_nests_and_lasts_the_step(profile, tmp_path):
    profile.chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][1:]
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
    stack, ops = [], []
    for event in events:
        if event["ph"] == "B":
            stack.append(event["name"])
            ops += [tuple(stack)] if event["cat"] == "op" else []
        elif event["ph"] == "E":
            stack.pop()
    assert not stack and [path[-1] for path in ops] == [op.name for op in profile.ops]
    assert ("backward", "0", "0.2", "aten.mm") in ops
    assert events[-1]["ts"] == pytest.approx(profile.seconds.total * 1e6, rel=0.01)
    assert max(event["args"]["bytes"] for event in events if event["ph"] == "C") == profile.memory.peak


def test_the_command_line_writes_each_kind(tmp_path):
    paths = {option: tmp_path / option.strip("-") for option in ("--csv", "--ops-csv", "--chrome-trace")}
    options = [part for pair in paths.items() for part in pair]
    assert run_cli("estimate", "support.models:mlp", "--input", "2x64", *options).code == 0
    assert [path.read_text()[:5] for path in paths.values()] == ['"modu', '"op",', '{"tra']


@pytest.mark.parametrize(
    ("options", "message"), [(("--html", "-"), "only --json"), (("--csv", "x", "--json", "x"), "two outputs")]
)
def test_outputs_that_cannot_be_written(options, message):
    result = run_cli("estimate", "support.models:mlp", "--input", "2x64", *options)
    assert result.code == 2 and message in result.err


def test_diff(tmp_path):
    for name, layers in (("a", 2), ("b", 4)):
        tt.estimate(nn.Sequential(*(mlp() for _ in range(layers))), torch.ones(8, 64)).save(tmp_path / name)
    lines = [line.split() for line in run_cli("diff", tmp_path / "a", tmp_path / "b").out.splitlines()]
    assert ["MACs", "524", "K", "1.05", "M", "+524", "K", "2.00x"] in lines
    assert ["inputs", "2.00", "KiB", "2.00", "KiB", "same", "1.00x"] in lines
    assert any(line[:1] == ["*.*"] for line in lines)
    same = run_cli("diff", tmp_path / "a", tmp_path / "a").out
    assert "children apart" not in same and "+" not in same
    assert run_cli("diff", tmp_path / "a", tmp_path / "missing").code == 2
