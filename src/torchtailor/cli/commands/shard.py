import dataclasses
from typing import Annotated

from typer import Option

import torchtailor
from torchtailor.cli.options import Budget, Output, StepOptions
from torchtailor.errors import InputError
from torchtailor.units import parse_mesh

Mesh = Annotated[
    str, Option("--mesh", metavar="SIZES", help="Like 2x4; or a number of devices, to pick the sizes.")
]
Pins = Annotated[
    list[str] | None,
    Option(
        "--pin",
        metavar="GLOB=PLACEMENTS",
        help="Like '*.q_proj.weight=R,S0': replicate, or shard a dimension. Repeatable.",
    ),
]
LossOnly = Annotated[
    bool, Option("--loss-only", help="Training returns only the loss, so no rank holds whole logits.")
]
PerRankBatch = Annotated[
    bool, Option("--per-rank-batch", help="The inputs are one rank's batch, not the whole.")
]
Standard = Annotated[
    bool,
    Option(
        "--standard", help="Rank the layouts of DDP, FSDP and tensor parallelism. --batch is the global one."
    ),
]
TimeLimit = Annotated[
    float, Option(metavar="SECONDS", help="When the solver settles for the best plan so far.")
]


def shard(
    options: StepOptions,
    output: Output,
    mesh: Mesh,
    budget: Budget = None,
    pin: Pins = None,
    loss_only: LossOnly = False,
    per_rank_batch: PerRankBatch = False,
    time_limit: TimeLimit = 30.0,
    standard: Standard = False,
) -> None:
    """Plan how to spread a model over several devices, with a budget for each."""
    keywords = {"mesh": parse_mesh(mesh), "pin": dict(map(_parse_pin, pin or ())), "budget": budget}
    with options.step() as step:
        plan = step.run(
            torchtailor.shard,
            loss_only=loss_only,
            per_rank_batch=per_rank_batch,
            time_limit=time_limit,
            standard=standard,
            **keywords,
        )
    output.emit(dataclasses.replace(plan, before=step.label(plan.before), after=step.label(plan.after)))


def _parse_pin(text: str) -> tuple[str, list[str]]:
    pattern, equals, placements = text.partition("=")
    if not equals:
        raise InputError(f"--pin takes a pattern and placements, like '*.weight=R,S0', not {text!r}.")
    return pattern, placements.split(",")
