"""`fit`: the fastest mix of chunking, recomputation and offloading that keeps a budget."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchtailor.errors import BudgetError, InputError
from torchtailor.hardware.devices import DeviceLike
from torchtailor.passes.budget import check_loss_only, limit_of, out_of_reach, padded, terms_of
from torchtailor.passes.checkpoint.transform import Checkpointing
from torchtailor.passes.chunk.runtime import Chunking
from torchtailor.passes.entries import Job
from torchtailor.passes.fingerprint import fingerprint
from torchtailor.passes.fit.plan import FitPlan
from torchtailor.passes.fit.remedies import Remedies
from torchtailor.passes.fit.whole_device import for_whole_device
from torchtailor.passes.levers import planner_for
from torchtailor.passes.loss_tiles import LossTiles
from torchtailor.passes.offload.activations import Offloading
from torchtailor.passes.offload.search import requested
from torchtailor.passes.offload.state import StateOffloading
from torchtailor.passes.plan import Plan
from torchtailor.passes.progress import Progress, searching
from torchtailor.passes.stages import floor_note
from torchtailor.passes.unread_cache import CacheOff
from torchtailor.profiling.jobs import step_of
from torchtailor.profiling.step import Loss, OptimizerFactory, Step
from torchtailor.profiling.summary import summarise
from torchtailor.records.checkpoint import around
from torchtailor.records.offload import OffloadedState


def fit(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | str | None = None,
    loss_only: bool = False,
    mesh: int | Sequence[int] | None = None,
    offload: str | None = None,
    offload_budget: int | str | None = None,
    train: bool = False,
    loss: Loss | None = None,
    optimizer: str | OptimizerFactory | None = None,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    device: DeviceLike = None,
    state: Mapping[str, Any] | nn.Module | None = None,
) -> Plan:
    """Plan the fastest way to run a step within a budget, without allocating its activations.

    Args:
        budget: for the whole peak: bytes, a size like `"24GiB"`, `"min"`, or `None` for all the device holds.
        loss_only: for a model that computes its loss in `forward`. Training calls then return `None` for
            the other outputs, so that logits never exist whole.
        mesh: also spread the model over these devices, as `shard` does. The budget is then each one's.
        offload: `"host"` or `"disk"`, where saved activations, weights and optimizer state may wait.
        offload_budget: the most bytes that may be there at once.

    The other arguments describe the step, as for `estimate`.

    Raises:
        BudgetError: if nothing fits. It says what would, and its `minimum` is a budget that succeeds.
    """
    options: Any = {"loss": loss, "optimizer": optimizer, "accumulate": accumulate, "autocast": autocast}
    step = step_of(model, args, kwargs, train=train, device=device, state=state, **options)
    loss_only = check_loss_only(loss_only, step)
    allowed = requested(offload, offload_budget, step)
    if mesh is not None:
        if allowed:
            raise InputError("offload= is for one device, so it does not go with mesh=.")
        if step.is_function:
            raise InputError("mesh= spreads one module over devices, and not a function or a trainer.")
        from torchtailor.passes.shard import plan_step  # it imports torch.distributed, which is slow

        return plan_step(step, mesh, budget, loss_only=loss_only, may_recompute=True)
    with searching() as progress:
        return _fit_one_device(budget, step, progress, loss_only=loss_only, offload=allowed)


def _fit_one_device(
    budget: int | str | None,
    step: Step,
    progress: Progress,
    *,
    loss_only: bool,
    offload: OffloadedState | None,
) -> FitPlan:
    limit, job = limit_of(budget, step), Job.of(step)
    step, costliest = job.step, padded(job.step)
    planners: Any = functools.cache(
        functools.partial(planner_for, costliest, progress, loss_only=loss_only, offload=offload)
    )
    if budget is None:
        limit, found = for_whole_device(
            job.as_written or planners(()).before.trace, lambda limit: job.search(limit, planners)
        )
    else:
        found = job.search(limit, planners)
    planner, mix, before, replaces_own = found
    if limit is not None and mix.needed > limit:
        remedies = Remedies(costliest, limit, found, progress, loss_only=loss_only).lines()
        lines = [str(out_of_reach(limit, mix.trace)), *floor_note(mix.trace, limit), *remedies]
        lines += planner.obstacles()
        raise BudgetError("\n".join(lines), mix.needed)
    plan = FitPlan(
        model=fingerprint(step.model),
        before=summarise(before),
        after=summarise(mix.trace),
        terms=terms_of(step, limit, mix.needed, before),
        needed=mix.needed,
        recomputation=dataclasses.replace(mix.stack[Checkpointing].recomputation, replaces_own=replaces_own),
        trade_offs=around(mix.point, planner.trade_offs(mix)),
        loss_only=loss_only,
        rewrites=mix.stack[Chunking].rewrites,
        loss_tile=mix.stack[LossTiles].words,
        skips_cache=mix.stack[CacheOff].is_on,
        offloaded=mix.stack[Offloading].record,
        offloaded_state=mix.stack[StateOffloading].record,
    )
    return plan._made_for(step, mix.stack)
