"""`checkpoint`: the least recomputation that brings a training step within a budget."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchtailor.hardware.devices import Device
from torchtailor.passes.budget import search_within, terms_of
from torchtailor.passes.checkpoint.plan import CheckpointPlan, solve
from torchtailor.passes.checkpoint.transform import Checkpointing
from torchtailor.passes.entries import Job
from torchtailor.passes.fingerprint import fingerprint
from torchtailor.profiling.jobs import step_of
from torchtailor.profiling.step import Loss, OptimizerFactory
from torchtailor.profiling.summary import summarise
from torchtailor.records.checkpoint import around


def checkpoint(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | str | None = None,
    train: bool = False,
    loss: Loss | None = None,
    optimizer: str | OptimizerFactory | None = None,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    device: str | Device | torch.device | None = None,
    state: Mapping[str, Any] | nn.Module | None = None,
) -> CheckpointPlan:
    """Plan which activations to recompute in backward, so that a step keeps a budget in the least time.

    The step's arguments are those of `estimate`. Only with `train=True` is there anything to recompute.

    Args:
        budget: for the whole peak: bytes, a size like `"24GiB"`, `"min"`, or `None` for all the device holds.

    Raises:
        BudgetError: if no plan keeps the budget. Its `minimum` is one that succeeds.
    """
    options: Any = {"loss": loss, "optimizer": optimizer, "accumulate": accumulate, "autocast": autocast}
    step = step_of(model, args, kwargs, train=train, device=device, state=state, **options)
    job = Job.of(step)
    limit, (planner, found, before, replaces_own) = search_within(
        budget, step, lambda limit: solve(job, limit), lambda found: found.chosen.trace
    )
    plan = CheckpointPlan(
        model=fingerprint(step.model),
        before=summarise(before),
        after=summarise(found.trace),
        terms=terms_of(job.step, limit, found.needed, before),
        needed=found.needed,
        recomputation=dataclasses.replace(
            found.stack[Checkpointing].recomputation, replaces_own=replaces_own
        ),
        trade_offs=around(found.point, planner.trade_offs(found)),
    )
    return plan._made_for(step)
