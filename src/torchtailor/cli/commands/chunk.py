import dataclasses
from typing import Annotated

from rich.console import Group
from typer import Option

import torchtailor
from torchtailor.cli.options import Budget, Output, StepOptions
from torchtailor.report.terminal import plain

LossOnly = Annotated[
    bool, Option("--loss-only", help="With --train: return only the loss, so that logits never exist whole.")
]
Code = Annotated[bool, Option("--code", help="Also print the loops.")]


def chunk(
    options: StepOptions,
    output: Output,
    budget: Budget = None,
    loss_only: LossOnly = False,
    code: Code = False,
) -> None:
    """Plan which activations to compute in pieces, so that a step keeps a budget (or min)."""
    with options.step() as step:
        plan = step.run(torchtailor.chunk, budget=budget, loss_only=loss_only)
    plan = dataclasses.replace(plan, before=step.label(plan.before), after=step.label(plan.after))
    output.emit(plan, Group(plan, "", *map(plain, plan.code.splitlines())) if code and plan.code else None)
