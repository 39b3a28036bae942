"""`shard`: spreading a model over a mesh of devices."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchtailor.errors import InputError
from torchtailor.hardware.devices import Device
from torchtailor.hardware.links import network_of
from torchtailor.passes.budget import check_loss_only, limit_of, padded, terms_of
from torchtailor.passes.fingerprint import fingerprint
from torchtailor.passes.shard.copies import require_plain, whole_batch
from torchtailor.passes.shard.layout import dims_of
from torchtailor.passes.shard.pins import meshes_of, pinned_dims, sizes_of
from torchtailor.passes.shard.plan import ShardPlan
from torchtailor.passes.shard.planner import best_proposal, optimizer_of
from torchtailor.passes.shard.problem import Capture
from torchtailor.passes.shard.search import Proposal
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.isolation import collector_paused
from torchtailor.profiling.step import Loss, OptimizerFactory, Step, home_device, make_step
from torchtailor.profiling.summary import summarise
from torchtailor.records.shard import Setting, Weight

if TYPE_CHECKING:
    from torchtailor.passes.shard.standard.plan import StandardPlan

_TIME_LIMIT = 30.0


def shard(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: int | Sequence[int],
    budget: int | str | None = None,
    pin: Mapping[str, Any] | None = None,
    train: bool = False,
    loss: Loss | None = None,
    optimizer: str | OptimizerFactory | None = None,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    device: str | Device | torch.device | None = None,
    loss_only: bool = False,
    per_rank_batch: bool = False,
    links: Mapping[str, Any] | None = None,
    time_limit: float = _TIME_LIMIT,
    standard: bool = False,
) -> "ShardPlan | StandardPlan":
    """The fastest way found to run a step on several devices. It needs no process group and no GPU.

    The step's arguments are as for `estimate`.

    Args:
        mesh: one or two sizes, the last over neighbouring ranks; or a number of devices, to pick the sizes.
        budget: for each rank's whole peak: bytes, a size like `"24GiB"`, or `"min"`. By default the device's.
        pin: from globs of parameter names to a `Shard(dim)` or `Replicate()` for each mesh dimension.
        loss_only: training calls that yield a loss return `None` for the other outputs.
        per_rank_batch: the inputs are one rank's own batch, and it gets its own rows of the outputs.
        links: `"within"` and `"between"` nodes, each `(latency, bytes per second)`, and `"node_size"`.
        time_limit: the seconds after which the solver settles for the best plan so far.
        standard: rank only the layouts of DDP, FSDP2 and tensor parallelism, which the plan then runs on and
            gives as other launchers' settings. The inputs are the global batch.

    Raises:
        BudgetError: if no plan keeps the budget.
        TailorError: if an argument is unusable, or the model cannot be exported.
    """
    options: dict[str, Any] = {
        "loss": loss,
        "optimizer": optimizer,
        "accumulate": accumulate,
        "autocast": autocast,
    }
    step = make_step(model, args, kwargs, train=train, device=device, **options)
    if standard:
        if pin or loss_only or per_rank_batch:
            raise InputError(
                "pin, loss_only and per_rank_batch are for free-form plans. With standard=True, give the "
                "global batch and none of those."
            )
        from torchtailor.passes.shard.standard.plan import plan_standard

        with collector_paused():
            return plan_standard(
                step, sizes_of(getattr(mesh, "shape", mesh)), budget, network_of(step.device, links)
            )
    return plan_step(
        step,
        mesh,
        budget,
        pin=pin,
        loss_only=loss_only,
        per_rank_batch=per_rank_batch,
        links=links,
        time_limit=time_limit,
    )


def plan_step(
    step: Step,
    mesh: Any,
    budget: Any,
    *,
    pin: Any = None,
    loss_only: bool = False,
    per_rank_batch: bool = False,
    may_recompute: bool = False,
    links: Mapping[str, Any] | None = None,
    time_limit: float = _TIME_LIMIT,
) -> ShardPlan:
    """Plan how to shard a step over a mesh.

    With `may_recompute`, repeated blocks run again in backward where that is the faster way to fit.
    """
    if not isinstance(time_limit, numbers.Real) or not 0 < time_limit < math.inf:
        raise InputError(f"time_limit must be a positive number of seconds, not {time_limit!r:.80}.")
    check_loss_only(loss_only, step)
    require_plain(step.model)
    network, pins, limit = (
        network_of(step.device, links),
        pinned_dims(pin, step.model),
        limit_of(budget, step),
    )
    switches = bool(loss_only), bool(per_rank_batch), may_recompute
    meshes = meshes_of(mesh, network.node_size, pins)
    settings = [
        Setting(shape, network.along(shape), limit, *switches, float(time_limit), cuts_cache=True)
        for shape in meshes
    ]
    with collector_paused():
        before = summarise(trace_step(_on_one_device(step, settings[0])))
        capture = Capture(step, settings[0], home_device([step.model], (step.args, step.kwargs)))
        best = best_proposal(capture, settings, pins, optimizer_of(step, before))
    terms = terms_of(step, limit, best.dry_run.needed)
    plan = ShardPlan(
        model=fingerprint(step.model),
        before=before,
        after=best.dry_run.profile,
        setting=best.problem.setting,
        weights=_weights(best),
        collectives=best.dry_run.collectives,
        peaks=best.dry_run.peaks,
        gap=best.solution.gap,
        terms=dataclasses.replace(terms, conditions=_conditions(best)),
        schedule=best.problem.schedule(best.assignment),
    )
    return plan._made_for(step)


def _on_one_device(step: Step, setting: Setting) -> Step:
    if setting.per_rank_batch:
        args, kwargs = whole_batch((step.args, step.kwargs), math.prod(setting.mesh))
        step = dataclasses.replace(step, args=args, kwargs=kwargs)
    return padded(step)


def _weights(best: Proposal) -> dict[str, Weight]:
    problem, source, assignment = best.problem, best.problem.source, best.assignment
    gathered = {
        value
        for node, strategy in assignment.strategies.items()
        for value, layout in zip(source.operands[node], strategy.inputs, strict=True)
        if layout
        and value in source.weights
        and problem.route(value, assignment.weights[value], layout).gathers
    }
    return {
        source.weights[node]: Weight(
            source.shapes[node], dims_of(layout), problem.nbytes(node, layout), node in gathered
        )
        for node, layout in assignment.weights.items()
    }


def _conditions(best: Proposal) -> tuple[str, ...]:
    step, setting = best.problem.step, best.problem.setting
    conditions = {
        f"Each rank runs on {step.device.name}.": True,
        "Each rank passes its own batch.": setting.per_rank_batch,
        "Each rank passes the same whole batch.": not setting.per_rank_batch,
        "The KV cache comes cut, as an earlier call leaves it.": bool(best.problem.cache_inputs),
        "Only the loss is held during backward.": step.train,
        "The optimizer updates each element by itself, as SGD and Adam do.": step.optimizer is not None,
        "Each rank holds the quantised layers whole.": bool(best.problem.source.handles),
        "NCCL's own buffers are not included.": step.device.backend == "cuda",
    }
    return tuple(condition for condition, applies in conditions.items() if applies)
