"""What has been released must stay: each argument with its place and default, and each flag."""

import inspect
import json
from pathlib import Path

import pytest
import typer

import torchtailor as tt
from torchtailor.cli.app import _build_app
from torchtailor.compat import deepspeed

RELEASED = json.loads((Path(__file__).parent / "fixtures/interface.json").read_text())


def arguments(function):
    """Like `model`, `args=()` and `*train=False`, where a star marks one that is passed by name."""
    found = inspect.signature(function).parameters.values()
    return [
        f"{'*' * (p.kind is p.KEYWORD_ONLY)}{p.name}{'' if p.default is p.empty else f'={p.default!r}'}"
        for p in found
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def functions():
    found = {}
    for package in (tt, deepspeed):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            if inspect.isfunction(value) or name in (
                "Device",
                "Profiler",
                "ProfilerCallback",
                "FlopsProfiler",
            ):
                found[path] = arguments(value)
            for own, method in (
                inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ()
            ):
                if not own.startswith("_") and method.__module__.startswith("torchtailor"):
                    found[f"{path}.{own}"] = arguments(method)
    return found


def flags():
    commands = typer.main.get_command(_build_app()).commands
    return {
        verb: [flag for option in command.params for flag in option.opts if flag.startswith("-")]
        for verb, command in commands.items()
    }


def test_released_arguments_stay_and_new_ones_are_optional():
    pytest.importorskip("transformers")
    now = functions()
    for name, released in RELEASED["functions"].items():
        by_place = [each for each in released if not each.startswith("*")]
        assert now[name][: len(by_place)] == by_place and set(released) <= set(now[name]), name
        assert all("=" in each for each in set(now[name]) - set(released)), name


def test_released_flags_stay():
    now = flags()
    for verb, released in RELEASED["flags"].items():
        assert set(released) <= set(now[verb]), verb
