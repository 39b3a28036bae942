import dataclasses

import torchtailor
from torchtailor.cli.options import Budget, Output, StepOptions


def checkpoint(options: StepOptions, output: Output, budget: Budget = None) -> None:
    """Plan what to recompute, so that a training step keeps a budget (or min)."""
    with dataclasses.replace(options, train=True).step() as step:
        plan = step.run(torchtailor.checkpoint, budget=budget)
    output.emit(dataclasses.replace(plan, before=step.label(plan.before), after=step.label(plan.after)))
