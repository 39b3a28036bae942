import subprocess
import sys
from importlib.metadata import version

import pytest

from support.cli import run_cli
from torchtailor.cli.commands import show
from torchtailor.errors import BudgetError


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchtailor", "estimate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--optimizer" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy"}


def test_version():
    assert run_cli("--version") == (0, f"torchtailor {version('torchtailor')}\n", "")


@pytest.mark.parametrize(
    ("error", "code"), [(BudgetError("too \x1b[2J small", minimum=1), 1), (ZeroDivisionError(), 70)]
)
def test_only_a_budget_out_of_reach_exits_1(monkeypatch, error, code):
    def fail(path):
        raise error

    monkeypatch.setattr(show, "load", fail)
    outcome = run_cli("show", "any.json")
    assert outcome.code == code
    assert "\x1b" not in outcome.err
