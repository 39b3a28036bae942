"""The HTML page, in a real browser."""

import dataclasses
import re

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.browser import evaluate
from support.cli import run_cli
from support.models import mlp

HOSTILE = "</script><img src=x onerror=hacked=1><a href='x'>&amp;{{7*7}}%{y}"


@pytest.fixture(scope="module")
def profile():
    model = nn.Sequential(mlp(), mlp())
    model.add_module(HOSTILE, nn.Linear(64, 4096))
    return tt.estimate(model, torch.ones(512, 64), train=True, optimizer="adamw")


def test_the_timeline_agrees_with_the_ops_and_the_peak(profile):
    timeline = profile.timeline
    totals = [sum(levels) for levels in zip(*timeline.by_kind.values(), strict=True)]
    assert totals == [profile.ops[index].live for index in timeline.ops]
    highest = totals.index(profile.memory.peak)
    assert all(levels[highest] == getattr(profile.memory, kind) for kind, levels in timeline.by_kind.items())
    assert sum(held.nbytes for held in profile.at_peak) == profile.memory.peak


def test_a_long_step_keeps_its_peak():
    profile = tt.estimate(nn.Sequential(*(mlp() for _ in range(40))), torch.ones(512, 64), train=True)
    assert len(profile.timeline.ops) <= 600 < len(profile.ops)
    assert max(profile.ops[index].live for index in profile.timeline.ops) == profile.memory.peak
    held = profile.at_peak[0]
    assert (held.module, held.shape, held.nbytes) == ("*.*", (512, 256), held.count * 512 * 256 * 4)


def test_the_page_draws_sorts_and_keeps_names_as_text(profile, tmp_path):
    profile.save(tmp_path / "profile.json")
    assert run_cli("show", tmp_path / "profile.json", "--html", tmp_path / "a page.html").code == 0
    seen = evaluate(
        tmp_path / "a page.html",
        """
        const texts = (selector) => [...document.querySelectorAll(selector)].map((e) => e.textContent);
        const table = [...document.querySelectorAll("table")].at(-1);
        const names = () => [...table.tBodies[0].rows].map((row) => row.cells[0].textContent);
        const first = texts("#icicle .slicetext");
        table.tHead.rows[0].cells[1].click();
        document.querySelectorAll("#measures button")[1].click();
        return {
          legend: texts(".legendtext"), notes: texts(".annotation-text"), first, byParams: names(),
          shown: document.getElementById("icicle").data[0].text[0],
          injected: document.querySelectorAll("img, #icicle a").length + (window.hacked ?? 0),
          requests: performance.getEntriesByType("resource").length,
        };
        """,
    )
    assert set(seen["legend"]) == {
        "parameters",
        "inputs",
        "gradients",
        "optimizer",
        "activations",
        "temporary",
    }
    assert any(note.startswith("peak ") for note in seen["notes"])
    assert any(label.startswith(HOSTILE) for label in seen["first"])
    assert seen["byParams"][:2] == ["the model", HOSTILE]
    assert seen["shown"].endswith("MiB")
    assert (seen["injected"], seen["requests"]) == (0, 0)


@pytest.mark.parametrize(
    ("option", "mark", "verdict"),
    [
        (("--budget", "100KiB"), "budget 100 KiB", "over the budget"),
        (("--budget", "1GiB"), "budget 1.00 GiB", "within the budget"),
        (("--device", "t4"), "t4 holds", "Fits on t4"),
    ],
)
def test_a_limit_is_marked_and_judged_but_never_flattens_the_chart(option, mark, verdict, tmp_path):
    run_cli("estimate", "support.models:mlp", "--input", "2x64", *option, "--html", tmp_path / "page.html")
    seen = evaluate(
        tmp_path / "page.html",
        """
        const chart = document.querySelector(".memory");
        const filled = charts.memory.steps[0].peak.bytes / charts.memory.scale / chart.layout.yaxis.range[1];
        return { notes: chart.textContent, verdict: document.querySelector(".verdict").textContent, filled };
        """,
    )
    assert mark in seen["notes"]
    assert verdict in seen["verdict"]
    assert seen["filled"] > 0.5


def test_control_characters_are_spelt_out_beside_a_line_break(profile, tmp_path):
    dataclasses.replace(profile, assumptions=("a\nb\N{RIGHT-TO-LEFT OVERRIDE}",)).html(tmp_path / "page.html")
    assert r"<li>a\nb\u202e</li>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_step_without_ops_has_a_page(tmp_path):
    tt.estimate(nn.Identity(), torch.ones(1)).html(tmp_path / "page.html")
    assert "<h1>Identity</h1>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_notebooks_get_the_table_as_text(profile):
    assert re.findall("<[^>]*>", profile._repr_html_())[1:] == ["</pre>"]
    assert "Peak memory" in profile._repr_html_()
