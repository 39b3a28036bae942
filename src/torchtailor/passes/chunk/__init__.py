"""`chunk`: large activations are computed in pieces, so that they never exist whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchtailor.hardware.devices import DeviceLike
from torchtailor.passes.budget import check_loss_only, search_within, terms_of
from torchtailor.passes.chunk.plan import ChunkPlan, search
from torchtailor.passes.chunk.runtime import Chunking
from torchtailor.passes.entries import Job
from torchtailor.passes.fingerprint import fingerprint
from torchtailor.profiling.jobs import step_of
from torchtailor.profiling.step import Loss, OptimizerFactory
from torchtailor.profiling.summary import summarise


def chunk(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | str | None = None,
    loss_only: bool = False,
    train: bool = False,
    loss: Loss | None = None,
    optimizer: str | OptimizerFactory | None = None,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    device: DeviceLike = None,
    state: Mapping[str, Any] | nn.Module | None = None,
) -> ChunkPlan:
    """Plan loops that keep a step's peak memory within `budget`, without allocating its activations.

    Args:
        budget: bytes, a text like `"24GiB"`, `"min"`, or `None` for all that the device holds.
        loss_only: for a model that computes its loss in `forward`. Training calls then return `None` for
            the other outputs, so that logits never exist whole.

    The other arguments describe the step, as for `estimate`.

    Raises:
        BudgetError: if the budget is out of reach. Its `minimum` is one that succeeds.
    """
    options: Any = {"loss": loss, "optimizer": optimizer, "accumulate": accumulate, "autocast": autocast}
    step = step_of(model, args, kwargs, train=train, device=device, state=state, **options)
    loss_only, step = check_loss_only(loss_only, step), Job.of(step).step
    limit, (before, after) = search_within(
        budget, step, lambda limit: search(step, limit, loss_only=loss_only), lambda found: found[1].trace
    )
    profile = summarise(before.trace)
    plan = ChunkPlan(
        model=fingerprint(step.model),
        before=profile,
        after=profile if after is before else summarise(after.trace),
        terms=terms_of(step, limit, after.needed, before.trace),
        needed=after.needed,
        loss_only=loss_only,
        rewrites=after.stack[Chunking].rewrites,
    )
    return plan._made_for(step, after.stack)
