"""Really running a step whole and sharded, on every rank, and comparing the two."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchtailor.errors import PlanError
from torchtailor.passes.calls import copy_call
from torchtailor.passes.comparison import default_tolerance
from torchtailor.passes.loss_only import loss_only
from torchtailor.passes.shard.agreement import gathered, together
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.copies import batch_of, with_tensors
from torchtailor.passes.shard.layout import all_ranks
from torchtailor.passes.shard.runtime import with_cache_as_planned
from torchtailor.passes.shard.weights import whole_copy
from torchtailor.passes.verify import Trial, errors_between, outcome, real_peak, require_within
from torchtailor.profiling.optimizers import is_optimizer_name
from torchtailor.profiling.step import Call, default_loss
from torchtailor.records.plan import Verification
from torchtailor.records.shard import ShardRecord
from torchtailor.runtime.overrides import override_forward
from torchtailor.state.rng import rng_kept
from torchtailor.state.snapshot import borrowed
from torchtailor.state.structure import build, flatten


def verify_on_ranks(
    plan: ShardRecord,
    model: nn.Module,
    sharded: nn.Module,
    args: Any,
    kwargs: Any,
    comm: GroupCollectives,
    loss: Callable[[Any], Tensor] | None,
    optimizer: Any,
    tolerance: float | None,
) -> Verification:
    """Compare one step of `sharded` with one of a whole copy, and check its peak on every rank."""
    step = plan.after.step
    # A plan that was sent to other ranks remembers its loss and optimizer only where it was made.
    has_loss, has_optimizer = zip(
        *gathered((loss not in (None, default_loss), optimizer is not None), comm.groups), strict=True
    )
    if any(has_loss) and not all(has_loss):
        raise PlanError("Only some ranks know this plan's loss. Pass it as loss= on every rank.")
    optimizer = optimizer if all(has_optimizer) else None
    if step.optimizer and not (optimizer or is_optimizer_name(step.optimizer)):
        raise PlanError(
            f"This plan was made with the optimizer {step.optimizer}. Pass it as optimizer= on every rank."
        )
    autocast = getattr(torch, step.autocast) if step.autocast else None
    trial = Trial(
        step.train,
        loss,
        optimizer or step.optimizer,
        step.accumulate,
        autocast,
        plan.terms.budget,
        loss_only=plan.setting.loss_only,
        dropout=False,
    )
    call, _ = together(lambda: copy_call(args, kwargs), comm.groups)
    if tolerance is None:
        tolerance = default_tolerance(
            autocast, *(t.dtype for t in (*model.parameters(), *flatten(call).tensors))
        )
    with rng_kept():
        errors = _errors(plan, model, sharded, call, comm, trial, tolerance)
        peak = real_peak(sharded, with_cache_as_planned(sharded, call), trial)
    together(lambda: require_within(peak, trial.budget), comm.groups)
    return Verification(*errors, peak)


def _errors(
    plan: ShardRecord,
    model: nn.Module,
    sharded: nn.Module,
    call: Call,
    comm: GroupCollectives,
    trial: Trial,
    tolerance: float,
) -> tuple[float, float, float]:
    # The first rank's weights are the ones that count, so the whole model gets them from the sharded one.
    tensors = dict(sharded.named_parameters()) | dict(sharded.named_buffers())
    whole = with_tensors(model, lambda kind, name, tensor: whole_copy(tensors.get(name, tensor)))
    if plan.setting.per_rank_batch:
        return _errors_in_own_rows(whole, sharded, call, comm, trial, tolerance)
    with borrowed(sharded):
        found = outcome(sharded, sharded, copy_call(*call), trial)
    return together(
        lambda: errors_between(outcome(whole, whole, copy_call(*call), trial), found, tolerance), comm.groups
    )[0]


def _errors_in_own_rows(
    whole: nn.Module, sharded: nn.Module, call: Call, comm: GroupCollectives, trial: Trial, tolerance: float
) -> tuple[float, float, float]:
    """The whole model takes all ranks' batches, and its loss is the mean of theirs."""
    flat, ranks = flatten(call), all_ranks(comm.rank.mesh)
    batches = gathered([tensor.detach().cpu() for tensor in flat.tensors], comm.groups)
    joined = [
        torch.cat(parts).to(own.device) if is_batch else own.detach()
        for own, is_batch, *parts in zip(flat.tensors, batch_of(call), *batches, strict=True)
    ]
    own_loss, shapes = trial.loss or default_loss, list[torch.Size]()

    def noting_shapes(output: Any) -> Tensor:
        shapes.extend(tensor.shape for tensor in flatten(output).tensors)
        return own_loss(output)

    def mean_loss(output: Any) -> Tensor:
        structure, tensors, _ = flatten(output)
        rows = (
            [_rows(t, shape, index) for t, shape in zip(tensors, shapes, strict=True)]
            for index in range(len(ranks))
        )
        return torch.stack([own_loss(build(structure, each)[0]) for each in rows]).mean()

    def compare() -> tuple[float, float, float]:
        expected = outcome(
            whole, whole, copy_call(*build(flat.structure, joined)[0]), replace(trial, loss=mean_loss)
        )
        outputs = {path: value for path, value in found.outputs.items() if path != "loss"}
        rows = {
            path: _rows(expected.outputs[path], value.shape, ranks.index(comm.rank))
            if isinstance(value, Tensor)
            else expected.outputs[path]
            for path, value in outputs.items()
        }
        return errors_between(expected._replace(outputs=rows), found._replace(outputs=outputs), tolerance)

    if trial.loss_only and trial.train:
        override_forward(whole, loss_only)
    with borrowed(sharded):
        own = build(flat.structure, [tensor.detach() for tensor in flat.tensors])[0]
        found = outcome(sharded, sharded, copy_call(*own), replace(trial, loss=noting_shapes))
    return together(compare, comm.groups)[0]


def _rows(tensor: Tensor, shape: torch.Size, index: int) -> Tensor:
    dim = next((dim for dim, size in enumerate(shape) if size != tensor.shape[dim]), None)
    return tensor if dim is None else tensor.narrow(dim, index * shape[dim], shape[dim])
