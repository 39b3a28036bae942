from typing import Annotated

from typer import Option

import torchtailor
from torchtailor.cli.largest import SearchOptions
from torchtailor.cli.options import Budget, Depth, Output
from torchtailor.errors import BudgetError
from torchtailor.records.parallel import Degrees
from torchtailor.report.sections import profile_view
from torchtailor.report.verdict import fits
from torchtailor.units import format_bytes, parse_bytes

Parallel = Annotated[
    str | None,
    Option(
        "--parallel",
        metavar="DEGREES",
        help="One rank of ddp, fsdp, zero2 and tp, like fsdp=8,tp=2. --batch is then one replica's.",
    ),
]


def estimate(
    options: SearchOptions,
    output: Output,
    depth: Depth = None,
    budget: Budget = None,
    parallel: Parallel = None,
) -> None:
    """Predict what a step costs, without running or allocating it."""
    limit = None if budget is None else parse_bytes(budget, "budget")
    if parallel is not None:
        Degrees.parse(parallel)  # before the model is built
    with options.settled(limit, parallel=parallel).step() as step:
        profile = step.label(step.run(torchtailor.estimate, parallel=parallel))
    output.emit(profile, profile_view(profile, depth, limit), limit)
    if limit is not None and (peak := profile.memory.peak) > limit:
        raise BudgetError(
            f"The peak of {format_bytes(peak)} is {format_bytes(peak - limit)} over the budget of "
            f"{format_bytes(limit)}. `torchtailor fit` may bring it within.",
            minimum=peak,
        )
    if not fits(profile):
        raise BudgetError(f"The step does not fit on {profile.step.device}.", minimum=profile.memory.peak)
