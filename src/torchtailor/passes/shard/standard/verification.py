"""Really running a standard layout beside the whole model, on every rank."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchtailor.errors import PlanError
from torchtailor.passes.calls import copy_call
from torchtailor.passes.comparison import default_tolerance
from torchtailor.passes.shard.agreement import together
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.copies import with_tensors
from torchtailor.passes.shard.layout import all_ranks
from torchtailor.passes.shard.standard.search import rows_of, some_rows
from torchtailor.passes.shard.weights import whole_copy
from torchtailor.passes.verify import (
    Outcome,
    Trial,
    errors_between,
    named,
    outcome,
    real_peak,
    require_within,
)
from torchtailor.profiling.optimizers import is_optimizer_name
from torchtailor.profiling.step import Loss
from torchtailor.records.parallel import StandardRecord
from torchtailor.records.plan import Verification
from torchtailor.runtime.settings import dropout_rates
from torchtailor.state.rng import rng_kept


def verify_layout(
    plan: StandardRecord,
    model: nn.Module,
    sharded: nn.Module,
    args: Any,
    kwargs: Any,
    comm: GroupCollectives,
    loss: Loss | None,
    optimizer: Any,
    tolerance: float | None,
) -> Verification:
    """Gradients must be the mean of the replicas' own. Buffers are not compared, as each has its own."""
    step, degrees = plan.after.step, plan.degrees
    if step.optimizer and not (optimizer or is_optimizer_name(step.optimizer)):
        raise PlanError(
            f"This plan was made with the optimizer {step.optimizer}. Pass it as optimizer= on every rank."
        )
    autocast = getattr(torch, step.autocast or "", None)
    trial = Trial(step.train, loss, optimizer or step.optimizer, step.accumulate, autocast, dropout=False)
    call, _ = together(lambda: copy_call(args, kwargs), comm.groups)
    share = together(lambda: rows_of(call), comm.groups)[0] // degrees.replicas
    calls = [
        some_rows(call, index * share, min(share, plan.micro_batch)) for index in range(degrees.replicas)
    ]
    replica = all_ranks(comm.rank.mesh).index(comm.rank) // degrees.tp
    inner = sharded.module if isinstance(sharded, DistributedDataParallel) else sharded
    tensors = dict(inner.named_parameters()) | dict(inner.named_buffers())
    whole = with_tensors(model, lambda kind, name, tensor: whole_copy(tensors.get(name, tensor)))
    if tolerance is None:
        tolerance = default_tolerance(autocast, *(weight.dtype for weight in model.parameters()))
    with rng_kept():
        rates = {place: getattr(*place) for place in dropout_rates(sharded)}
        found = Outcome(
            outcome(sharded, inner, copy_call(*calls[replica]), trial).outputs, _gradients(inner, 1), {}
        )
        outputs = [outcome(whole, whole, copy_call(*each), trial).outputs for each in calls][replica]
        expected = Outcome(outputs, _gradients(whole, degrees.replicas), {})
        errors, _ = together(functools.partial(errors_between, expected, found, tolerance), comm.groups)
        del whole, found, outputs, expected
        sharded.zero_grad()
        for (module, name), rate in rates.items():
            setattr(module, name, rate)
        # At times one of gloo's threads is the last to hold a buffer, and nothing sees it freed.
        peak = min(real_peak(sharded, copy_call(*calls[replica]), trial) for _ in range(1 + 2 * comm.on_cpu))
    together(lambda: require_within(peak, plan.terms.budget), comm.groups)
    return Verification(*errors, peak)


def _gradients(model: nn.Module, divisor: int) -> dict[str, Any]:
    found: dict[str, Tensor] = {
        f"of {name}": whole_copy(weight.grad) / divisor
        for name, weight in model.named_parameters()
        if weight.grad is not None
    }
    return named("The gradient", found)
