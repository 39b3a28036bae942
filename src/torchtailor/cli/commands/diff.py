from typing import Annotated

from typer import Argument

from torchtailor.cli.streams import display
from torchtailor.errors import InputError
from torchtailor.loading import load
from torchtailor.records.plan import PlanRecord
from torchtailor.records.profile import ProfileRecord
from torchtailor.report.diff import diff_view


def diff(
    a: Annotated[str, Argument(metavar="A", help="A saved profile, or a plan, which stands for its result.")],
    b: Annotated[str, Argument(metavar="B", help="The one to compare with it.")],
) -> None:
    """Compare two saved profiles or plans."""
    display(diff_view(_profile_in(a), _profile_in(b)))


def _profile_in(path: str) -> ProfileRecord:
    found: object = load(path)
    if isinstance(found, PlanRecord):
        return found.after
    if isinstance(found, ProfileRecord):
        return found
    raise InputError(f"{path} is neither a profile nor a plan.")
