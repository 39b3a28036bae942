"""Results go to stdout, and all else to stderr."""

import contextlib
import os
import sys
from collections.abc import Iterator

from rich.console import RenderableType

from torchtailor.errors import InputError
from torchtailor.report.terminal import WIDTH, console, printable, to_text

_STDOUT, _STDERR = 1, 2


def tell(message: str) -> None:
    """Write a warning, an error or news of progress."""
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def display(view: RenderableType) -> None:
    """Write a result: styled on a terminal, and plain anywhere else."""
    if sys.stdout.isatty():
        terminal = console(sys.stdout)
        terminal.print(view, width=min(terminal.width, WIDTH))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        write_out(to_text(view).encode(encoding, "backslashreplace").decode(encoding) + "\n")


def write_out(text: str) -> None:
    """A reader that leaves early, like `head`, must not change the exit code."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)  # else Python's last flush fails again
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"Cannot write the result: {error.strerror}.") from None


@contextlib.contextmanager
def foreign_output_to_stderr() -> Iterator[None]:
    """Keep stdout clean while a model runs, whether it prints from Python, C or a child process."""
    stdout = sys.stdout
    stdout.flush()
    original = os.dup(_STDOUT)
    try:
        os.dup2(_STDERR, _STDOUT)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(original, _STDOUT)
        os.close(original)
