"""A damaged file is shown or refused. It never crashes or hangs the command."""

import functools
import json
import operator
from pathlib import Path

import pytest

from support.cli import run_cli

FIXTURES = Path(__file__).parents[1] / "fixtures"
REGION = ("rewrites", 0, "recipe", "regions", 0)


def show_changed(folder, kind, place, change):
    document = json.loads((FIXTURES / f"{kind}-v1.json").read_text(encoding="utf-8"))
    holder = functools.reduce(operator.getitem, place[:-1], document)
    holder[place[-1]] = change(holder[place[-1]]) if callable(change) else change
    (folder / "in.json").write_text(json.dumps(document))
    outputs = (f"--{name}={folder / name}" for name in ("json", "html", "chrome-trace"))
    return run_cli("show", folder / "in.json", *outputs)


def nested(region):
    return functools.reduce(lambda inner, _: {**region, "inner": [inner]}, range(40), {**region, "ops": "x"})


@pytest.mark.parametrize(
    ("kind", "place", "change", "cause"),
    [
        ("profile", ("ops", 0, "seconds"), 1e308, ".ops[0].seconds is too large"),
        ("chunk-plan", (*REGION, "step"), 0, "damaged chunk-plan"),
        # Reading each level twice, to find the place of the fault, would take 2**40 steps.
        ("chunk-plan", REGION, nested, ".inner[0].ops should be a whole number"),
        ("split-plan", ("example",), [float("nan")], ".example should hold only finite numbers"),
        ("split-plan", ("example",), json.loads("[" * 100 + "]" * 100), "the limit is 100 levels"),
    ],
)
def test_refused(tmp_path, kind, place, change, cause):
    outcome = show_changed(tmp_path, kind, place, change)
    assert outcome.code == 2
    assert cause in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["in.json"]


@pytest.mark.parametrize(
    ("kind", "place", "change"),
    [
        ("profile", ("memory", "peak"), -1),
        ("profile", ("ops", 0, "module"), "a." * 5000),
        ("split-plan", ("example",), json.loads("[" * 99 + "]" * 99)),
    ],
    ids=["negative", "deep name", "nested to the limit"],
)
def test_shown(tmp_path, kind, place, change):
    assert show_changed(tmp_path, kind, place, change).code == 0
    assert (tmp_path / "chrome-trace").stat().st_size < 10**6
