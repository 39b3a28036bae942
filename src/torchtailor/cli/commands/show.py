from typing import Annotated

from typer import Argument

from torchtailor.cli.options import Depth, Output
from torchtailor.loading import load
from torchtailor.records.profile import ProfileRecord
from torchtailor.report.sections import profile_view


def show(
    file: Annotated[str, Argument(metavar="FILE", help="A file that --json or save() wrote.")],
    output: Output,
    depth: Depth = None,
) -> None:
    """Print a saved profile or plan."""
    result = load(file)
    output.emit(result, profile_view(result, depth) if isinstance(result, ProfileRecord) else None)
