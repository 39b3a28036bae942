"""`estimate`: a profile from a step that runs on ghosts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchtailor.errors import InputError
from torchtailor.hardware.devices import Device
from torchtailor.hardware.links import network_of
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.isolation import collector_paused
from torchtailor.profiling.jobs import step_of
from torchtailor.profiling.step import Loss, OptimizerFactory, Step
from torchtailor.profiling.summary import Trace, summarise
from torchtailor.profiling.trainer import TrainerStep
from torchtailor.profiling.trainer_settings import remedies_for
from torchtailor.records.parallel import Degrees
from torchtailor.report.profile import Profile
from torchtailor.report.verdict import fits


def estimate(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    train: bool = False,
    loss: Loss | None = None,
    optimizer: str | OptimizerFactory | None = None,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    device: str | Device | torch.device | None = None,
    state: Mapping[str, Any] | nn.Module | None = None,
    parallel: str | None = None,
    links: Mapping[str, Any] | None = None,
) -> Profile:
    """What one step of `model` costs, without allocating its weights or activations.

    Args:
        model: a module, with real weights or built on `meta`; or a function, which runs as it is written,
            and with `train=True` does its own backward passes and updates; or a transformers `Trainer`,
            which stands for its own training step on its largest batch. All is left as it was.
        args: the positional inputs; a lone tensor stands for `(tensor,)`. Real or `meta`, nested in anything.
        kwargs: the inputs by name.
        train: a forward pass under `no_grad` if false. If true: forward, backward and the optimizer's step,
            with optimizer state that exists and gradients that start as `None`.
        loss: from the output to a scalar. By default the output's `loss`, or else the sum of its
            floating-point tensors.
        optimizer: the name of a class in `torch.optim`, one of the `Trainer`'s such as `"adamw_8bit"`, or a
            function from parameters to an optimizer.
        accumulate: how many micro-batches of these inputs make one optimizer step.
        autocast: the dtype to autocast to.
        device: the hardware to predict for. By default where the model is, and the CPU for `meta`.
        state: by name, the modules, optimizers and tensors that a function keeps between calls. That of a
            bound method is its module.
        parallel: degrees of `ddp`, `fsdp`, `zero2` and `tp`, like `"fsdp=8,tp=2"`. The inputs are those of
            one data-parallel replica, and the profile is the fullest rank's. A model that is already under
            DDP, `fully_shard` or `parallelize_module` needs none.
        links: `"within"` and `"between"` nodes, each `(latency, bytes per second)`, and `"node_size"`.

    Raises:
        TailorError: if an argument is unusable, the model fails on these inputs, or it needs a value that
            cannot be known without running it.
    """
    step = step_of(
        model,
        args,
        kwargs,
        train=train,
        loss=loss,
        optimizer=optimizer,
        accumulate=accumulate,
        autocast=autocast,
        device=device,
        state=state,
        may_step_optimizers=True,
    )

    def profile_of(step: Step) -> Profile:
        return summarise(_trace(step, parallel, links))

    def outlook(step: TrainerStep) -> tuple[int, bool]:
        profile = profile_of(step)
        return profile.memory.peak, fits(profile)

    with collector_paused():
        profile = profile_of(step)
    if isinstance(step, TrainerStep) and not fits(profile):
        remedies = remedies_for(step, profile.memory.peak, outlook, checkpointing=True)
        return dataclasses.replace(profile, remedies=tuple(remedies))
    return profile


def _trace(step: Step, parallel: object, links: Mapping[str, Any] | None) -> Trace:
    degrees = Degrees() if parallel is None else Degrees.parse(parallel)
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if degrees.world == 1 and not has_group:
        if links is not None and parallel is None:
            raise InputError('links are between devices. Say how many there are, as in parallel="fsdp=8".')
        return trace_step(step)
    if not torch.distributed.is_available():
        raise InputError("parallel= needs a build of torch that has torch.distributed.")
    from torchtailor.profiling.parallel import rank_step  # FSDP and DTensor are slow to import

    network = network_of(step.device, links)
    if degrees.world == 1:
        return trace_step(rank_step.as_wrapped(step, network))
    return rank_step.trace_rank(step, degrees, network)[0]
