"""What has been released must stay: each argument with its place and default, each flag and attribute."""

import functools
import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import typer

import torchtailor as tt
from torchtailor.cli.app import _build_app
from torchtailor.compat import deepspeed
from torchtailor.loading import _CLASSES
from torchtailor.profiling.optimizers import is_optimizer_name
from torchtailor.records.parallel import Degrees
from torchtailor.sources.request import parse_quantize

FIXTURES = Path(__file__).parent / "fixtures"
each_release = pytest.mark.parametrize(
    "file", sorted(FIXTURES.glob("interface*.json")), ids=lambda file: file.name
)


def section(file, name):
    return json.loads(file.read_text()).get(name, {})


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
    for kind, path in _CLASSES.items():  # the classes of plans have no public names
        for own, method in inspect.getmembers(pkgutil.resolve_name(path), inspect.isfunction):
            found[f"{kind}.{own}"] = arguments(method)
    return found


def flags():
    commands = typer.main.get_command(_build_app()).commands
    return {
        verb: [flag for option in command.params for flag in option.opts if flag.startswith("-")]
        for verb, command in commands.items()
    }


@each_release
def test_released_arguments_stay_and_new_ones_are_optional(file):
    pytest.importorskip("transformers")
    now = functions()
    for name, released in section(file, "functions").items():
        by_place = [each for each in released if not each.startswith("*")]
        assert now[name][: len(by_place)] == by_place and set(released) <= set(now[name]), name
        assert all("=" in each for each in set(now[name]) - set(released)), name


@each_release
def test_released_flags_stay(file):
    now = flags()
    for verb, released in section(file, "flags").items():
        assert set(released) <= set(now[verb]), verb


@pytest.mark.parametrize(("name", "paths"), section(FIXTURES / "interface-2.json", "attributes").items())
def test_released_attributes_stay(name, paths):
    result = tt.load(FIXTURES / name)
    for path in paths:
        functools.reduce(getattr, path.split("."), result)


def test_released_values_stay():
    values = section(FIXTURES / "interface-2.json", "values")
    assert [str(parse_quantize(text)) for text in values["quantize"]] == values["quantize"]
    assert [name for name in values["optimizer"] if not is_optimizer_name(name)] == []
    assert [str(Degrees.parse(text)) for text in values["parallel"]] == values["parallel"]
