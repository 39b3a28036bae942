"""The profile that users hold."""

import dataclasses
from typing import Any, ClassVar, Self

from rich.console import RenderableType

from torchtailor.records.files import Format, StrPath, write_text
from torchtailor.records.profile import ProfileRecord
from torchtailor.report.exports import chrome_trace, modules_csv, ops_csv
from torchtailor.report.page import notebook_cell, profile_page
from torchtailor.report.sections import profile_view
from torchtailor.report.terminal import printable, to_text
from torchtailor.units import format_bytes, format_count


class Profile(ProfileRecord):
    """What one step of a model costs: parameters, arithmetic, memory and time, by module and by op."""

    FORMAT: ClassVar[Format] = Format("profile", version=1)

    @classmethod
    def _of(cls, record: ProfileRecord) -> Self:
        return cls(**{field.name: getattr(record, field.name) for field in dataclasses.fields(record)})

    def table(self, depth: int | None = None) -> str:
        """The report, 80 columns wide, with `depth` levels of modules. Default: as many as fit a page."""
        return to_text(profile_view(self, depth))

    def save(self, path: StrPath) -> None:
        """Write versioned JSON that `torchtailor.load` reads. The file is replaced whole or not at all."""
        self.FORMAT.save(self, path)

    def html(self, path: StrPath) -> None:
        """Write one page that works offline: memory over the step, and the modules as a chart and a table."""
        write_text(path, profile_page(self))

    def csv(self, path: StrPath, *, ops: bool = False) -> None:
        """Write a row for each module, or with `ops` for each op. No name can act as a formula."""
        write_text(path, ops_csv(self) if ops else modules_csv(self))

    def chrome_trace(self, path: StrPath) -> None:
        """Write the ops and live memory over time, for Perfetto or `chrome://tracing`."""
        write_text(path, chrome_trace(self))

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return (
            f"<Profile of {printable(self.step.model)}: {format_count(self.params)} parameters, "
            f"{format_count(self.flops.total, 'FLOPs')}, peak {format_bytes(self.memory.peak)}>"
        )

    def __rich__(self) -> RenderableType:
        return profile_view(self)

    def _repr_html_(self) -> str:
        return notebook_cell(self.table())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.table())
