"""Gathers the commands, and turns errors into messages and exit codes."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from torchtailor._torch.selfcheck import missing_names_explained
from torchtailor.cli import commands
from torchtailor.cli.noise import only_useful_warnings
from torchtailor.cli.streams import tell
from torchtailor.errors import BudgetError, TailorError

DOES_NOT_FIT = 1
BAD_INPUT = 2
INTERNAL_ERROR = 70
# The parameters that may name a file to read.
_SOURCES = ("model", "device", "file")
_ARGUMENT = re.compile(r'\b(loss_only|per_rank_batch|train|accumulate|mesh|offload)=(?:True|(\d+)|"(\w+)")')


def run(arguments: Sequence[str] | None) -> None:
    """Run one command, and exit."""
    try:
        with only_useful_warnings(), missing_names_explained():
            _build_app()(arguments, prog_name="torchtailor")
    except BudgetError as error:
        tell(f"Error: {_with_flags(str(error))}")
        sys.exit(DOES_NOT_FIT)
    except TailorError as error:
        tell(f"Error: {error}")
        sys.exit(BAD_INPUT)
    except Exception:
        # Python's own exit code, 1, would tell a script that the model does not fit.
        traceback.print_exc()
        sys.exit(INTERNAL_ERROR)


def _with_flags(remedies: str) -> str:
    """Spell Python's arguments as flags: `loss_only=True` as `--loss-only`, and so on."""

    def flag(found: re.Match[str]) -> str:
        return f"--{found[1].replace('_', '-')} {found[2] or found[3] or ''}".rstrip()

    return _ARGUMENT.sub(flag, remedies).replace("AdamW(fused=True)", "--optimizer adamw_torch_fused")


def _build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        command = getattr(module, found.name)
        # Left to itself, the list of commands would cut each summary off at one line.
        app.command(found.name, short_help=command.__doc__.splitlines()[0])(_expand_groups(command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"torchtailor {version('torchtailor')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Measure a PyTorch model, then cut it to fit.

    \b
    For example:
      torchtailor estimate openai-community/gpt2 --batch 8 --seq 1024 --train
    """


def _expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as parameters of the command."""
    declared = _parameters(command)
    groups: dict[str, Any] = {
        p.name: p.annotation for p in declared if dataclasses.is_dataclass(p.annotation)
    }
    flat = [each for p in declared for each in (_parameters(p.annotation) if p.name in groups else [p])]

    def expanded(**values: Any) -> None:
        sources = [values[name] for name in _SOURCES if values.get(name)]
        gathered = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        if "output" in gathered:
            gathered["output"].spare(sources)
        command(**gathered, **values)

    expanded.__dict__["__signature__"] = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    expanded.__annotations__ = {p.name: p.annotation for p in flat}
    expanded.__doc__ = command.__doc__
    return expanded


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function, eval_str=True).parameters.values())
