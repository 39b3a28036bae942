"""Whether `fit` is likely to find a plan, for much less work than finding it."""

from collections.abc import Mapping
from typing import Any

from torchtailor.passes.budget import check_loss_only, limit_of, padded
from torchtailor.passes.entries import Job
from torchtailor.passes.levers import planner_for
from torchtailor.passes.offload.search import requested
from torchtailor.passes.own_checkpointing import OwnCheckpointingOff
from torchtailor.passes.progress import searching
from torchtailor.profiling.gpu_memory import budgets_to_try
from torchtailor.profiling.jobs import step_of

_FEW_OPS = 3000


def may_fit(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    budget: int | str | None,
    loss_only: bool,
    offload: str | None,
    offload_budget: int | str | None,
    thorough: bool,
    state: object = None,
    **options: Any,
) -> bool:
    """Take `fit`'s arguments. A small step is searched, and a large one only forecast.

    Only if `thorough` does that search go on to the smallest plan, which is slow and seldom needed.
    """
    job = Job.of(step_of(model, args, kwargs, state=state, **options))
    step, allowed = job.step, requested(offload, offload_budget, job.step)
    outermost = [OwnCheckpointingOff(step.entry_names)] * job.checkpoints_itself
    with searching() as progress:
        only_loss = check_loss_only(loss_only, step)
        planner = planner_for(padded(step), progress, outermost, loss_only=only_loss, offload=allowed)
        plain = planner.before
        limit = budgets_to_try(plain.trace)[0] if budget is None else limit_of(budget, step) or 0
        if plain.needed <= limit or len(plain.trace.ops) < _FEW_OPS:
            return planner.search(limit).needed <= limit if thorough else planner.attempt(limit) is not None
        return not thorough and planner.forecast(limit).peak <= limit
