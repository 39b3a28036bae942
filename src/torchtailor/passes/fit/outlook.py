"""How far a step is from the largest for which `fit` finds a plan."""

from collections.abc import Mapping
from typing import Any

from torchtailor.passes.budget import check_loss_only, limit_of, padded
from torchtailor.passes.entries import Job
from torchtailor.passes.levers import planner_for
from torchtailor.passes.offload.search import requested
from torchtailor.passes.own_checkpointing import OwnCheckpointingOff
from torchtailor.passes.progress import searching
from torchtailor.passes.transform import Candidate
from torchtailor.profiling.gpu_memory import budgets_to_try
from torchtailor.profiling.jobs import step_of


def least_share(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    budget: int | str | None,
    loss_only: bool,
    offload: str | None,
    offload_budget: int | str | None,
    may_forecast: bool,
    state: object = None,
    **options: Any,
) -> float | None:
    """Return what the smallest plan needs, as a share of the budget; `None` if the step fits as it is.

    It takes `fit`'s arguments. With `may_forecast`, it is also `None` if a plan is forecast to fit. That is
    much quicker, but a forecast that fails proves nothing: it can be twice the true minimum.
    """
    job = Job.of(step_of(model, args, kwargs, state=state, **options))
    step, allowed = job.step, requested(offload, offload_budget, job.step)
    outermost = [OwnCheckpointingOff(step.entry_names)] * job.checkpoints_itself
    with searching() as progress:
        only_loss = check_loss_only(loss_only, step)
        planner = planner_for(padded(step), progress, outermost, loss_only=only_loss, offload=allowed)
        plain = planner.before
        limit = budgets_to_try(plain.trace)[0] if budget is None else limit_of(budget, step) or 1

        def share(found: Candidate) -> float:
            reserved, capacity = found.trace.allocator() if budget is None else (None, None)
            # Reserved memory is a need only if it is too much. Otherwise it includes a cache.
            short = reserved / (capacity.total - capacity.context) if reserved and capacity else 0
            return max(found.needed / limit, short if short > 1 else 0)

        if share(plain) <= 1 or (may_forecast and planner.forecast(limit).peak <= limit):
            return None
        return share(planner.search(None))
