import dataclasses
from typing import Annotated, Any

from typer import Option

import torchtailor
from torchtailor.cli.commands.chunk import LossOnly
from torchtailor.cli.largest import SearchOptions, largest_plan
from torchtailor.cli.options import Budget, Output, StepOptions
from torchtailor.errors import InputError
from torchtailor.units import parse_budget, parse_mesh

Mesh = Annotated[
    str | None,
    Option(
        "--mesh", metavar="SIZES", help="Also shard over devices, like 2x4. The budget is then each one's."
    ),
]

Offload = Annotated[
    str | None,
    Option(
        "--offload",
        metavar="PLACE",
        help="Let activations, weights and optimizer state go to the host or to disk.",
    ),
]
OffloadBudget = Annotated[
    str | None, Option("--offload-budget", metavar="SIZE", help="The most that may be offloaded at once.")
]


def fit(
    options: SearchOptions,
    output: Output,
    budget: Budget = None,
    loss_only: LossOnly = False,
    mesh: Mesh = None,
    offload: Offload = None,
    offload_budget: OffloadBudget = None,
) -> None:
    """Plan the fastest mix of chunking, recomputation and offloading for a budget, or the device."""
    sizes = None if mesh is None else parse_mesh(mesh)
    keywords = {
        "budget": budget,
        "loss_only": loss_only,
        "offload": offload,
        "offload_budget": offload_budget,
    }

    def plan_for(options: StepOptions) -> Any:
        with options.step() as step:
            plan = step.run(torchtailor.fit, mesh=sizes, **keywords)
        return dataclasses.replace(plan, before=step.label(plan.before), after=step.label(plan.after))

    numbered, sought = options.with_numbers()
    if sought and (sizes or parse_budget(budget) == "min"):
        raise InputError(f"--{sought} max needs one device and a budget in bytes, so no --mesh and no min.")
    output.emit(largest_plan(numbered, sought, keywords, plan_for) if sought else plan_for(numbered))
