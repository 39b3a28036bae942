"""What all terminal views share. Strings are never read as markup, and names never carry escape codes."""

import io
import re
from collections.abc import Iterable
from typing import IO

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

WIDTH = 80


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive the terminal or break a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def plain(text: str, style: str = "") -> Text:
    """Text that may hold a user's names."""
    return Text(printable(text), style=style)


class Dotted:
    """A module's or a weight's name in a table. If it is too long, it breaks before a dot."""

    def __init__(self, name: str) -> None:
        self._name = printable(name)

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, Text(self._name))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = [""]
        for part in re.split(r"(?=\.\w)", self._name):
            if lines[-1] and cell_len(lines[-1] + part) > options.max_width:
                lines.append("  ")
            lines[-1] += part
        yield Text("\n".join(lines), overflow="fold")


def columns(*headers: str, left: int = 1) -> Table:
    """A table without lines. The first `left` columns hold words, and the others figures."""
    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headers))
    for index, header in enumerate(headers):
        words = index < left
        table.add_column(header, justify="left" if words else "right", no_wrap=not words, overflow="fold")
    return table


def bullets(title: str, items: Iterable[str], style: str = "bold") -> RenderableType | None:
    """A titled list, or nothing if there are no items."""
    table = Table.grid(padding=(0, 1))
    table.add_column()
    table.add_column(overflow="fold")
    for item in items:
        table.add_row("-", plain(item))
    return Group(plain(title, style), table) if table.row_count else None


def stack(sections: Iterable[RenderableType | None]) -> Group:
    """The sections that exist, with a blank line between them."""
    spaced = [part for section in sections if section is not None for part in ("", section)]
    return Group(*spaced[1:])


def console(file: IO[str], width: int | None = None, colour: bool | None = None) -> Console:
    """A console that takes strings literally."""
    return Console(
        file=file,
        width=width,
        force_terminal=colour,
        force_jupyter=False,
        markup=False,
        emoji=False,
        highlight=False,
    )


def to_text(view: RenderableType, width: int = WIDTH) -> str:
    """Render without colours or trailing spaces."""
    buffer = io.StringIO()
    console(buffer, width, colour=False).print(view)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
