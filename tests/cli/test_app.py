import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from support.cli import run_cli
from torchtailor.cli.commands import show
from torchtailor.errors import BudgetError

PROFILE = Path(__file__).parents[1] / "fixtures/profile-v1.json"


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


def test_remedies_are_spelt_as_flags(monkeypatch):
    def fail(path):
        raise BudgetError('AdamW(fused=True) and loss_only=True; offload="host"; mesh=16: so', minimum=1)

    monkeypatch.setattr(show, "load", fail)
    expected = "Error: --optimizer adamw_torch_fused and --loss-only; --offload host; --mesh 16: so\n"
    assert run_cli("show", "any.json").err == expected


def test_the_list_of_commands_cuts_no_summary_short():
    assert "...\n" not in run_cli("--help").out.partition("Commands:")[2]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_closed_pipe_is_no_error_and_a_full_disk_is_named():
    def show(stdout):
        command = [sys.executable, "-m", "torchtailor", "show", PROFILE]
        done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
        return done.returncode, done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, Path("/dev/full").open("w") as full:
        assert show(closed) == (0, "")
        assert show(full) == (2, "Error: Cannot write the result: No space left on device.\n")


INTERRUPTED = """
import os, signal, sys
from torchtailor.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
{when}
main()
"""
MOMENTS = {
    # Like torch's imports and finalizers, it swallows a KeyboardInterrupt.
    "importing": """
class Finder:
    def find_spec(self, name, *_):
        try:
            name == "typer" and signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            pass
sys.meta_path.insert(0, Finder())
""",
    "writing": "os.fsync = lambda _: signal.raise_signal(signal.SIGINT)",
}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_ends_the_program_quietly_and_leaves_a_whole_file(moment, tmp_path):
    source, target = PROFILE, tmp_path / "out.json"
    target.write_text("old")
    program = INTERRUPTED.format(when=MOMENTS[moment])
    done = subprocess.run(
        [sys.executable, "-c", program, "show", source, "--json", target], capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGINT, b"", b"")
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_text() == (
        "old" if moment == "importing" else run_cli("show", source, "--json", "-").out
    )
