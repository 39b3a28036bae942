"""Traces one rank's part of a step, under a layout or as the user has wrapped the model."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from torchtailor._torch import checks
from torchtailor._torch.distributed import (
    elementwise_on_shards,
    fsdp_layout,
    imagined_mesh,
    sharding_for_rank_0,
)
from torchtailor.errors import InputError, TailorError, TraceError
from torchtailor.hardware.links import Network
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.isolation import isolated
from torchtailor.profiling.parallel.engines import distribute, mesh_sizes, uses_ddp, uses_fsdp
from torchtailor.profiling.parallel.tensor_parallel import candidate_plans
from torchtailor.profiling.parallel.trainer_fsdp import FsdpSettings, prepared_as_trainer
from torchtailor.profiling.parallel.weightless import unpacked_for_fsdp, weightless
from torchtailor.profiling.step import Step
from torchtailor.profiling.summary import Trace, describe_modules
from torchtailor.records.parallel import Degrees
from torchtailor.report.tree import any_layer
from torchtailor.state.replicas import require_replicable
from torchtailor.trace.world import World

_NOTABLY_WHOLE = 0.1


def as_wrapped(step: Step, network: Network) -> Step:
    """Return the step of a process in a real group, on whatever engines its model has."""
    degrees = wrapped_degrees(step.model)
    return dataclasses.replace(step, world=World(network, str(degrees) if degrees.world > 1 else None))


def wrapped_degrees(model: nn.Module) -> Degrees:
    sizes = fsdp_layout(model)
    meshes = [weight.device_mesh.size() for weight in model.parameters() if isinstance(weight, DTensor)]
    sizes["tp"] = max(max(meshes, default=1) // Degrees(**sizes).world, 1)
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            sizes["ddp"] = dist.get_world_size(module.process_group)
    return Degrees(**sizes)


def trace_rank(step: Step, degrees: Degrees, network: Network) -> tuple[Trace, dict[str, str]]:
    """Return the trace of the first rank, which is the fullest, and the plan of its tensor parallelism."""
    if degrees.tp == 1:
        return trace_under(step, degrees, network, {}), {}
    parts = candidate_plans(step, degrees.tp, functools.partial(_trace_whole, degrees))
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for part in parts:
        alike[any_layer(next(iter(part)))] |= part
    styles = {name: style for part in parts for name, style in part.items()}
    try:
        return trace_under(step, degrees, network, styles), styles
    except TraceError as error:
        failure, trace, styles = error, None, {}
    for part in alike.values() if len(alike) > 1 else ():  # keep each kind of layer that does run
        with contextlib.suppress(TraceError):
            trace = trace_under(step, degrees, network, styles | part)
            styles |= part
    if trace is None:
        raise TraceError(f"With its linear layers cut for tp={degrees.tp}, {failure}") from failure
    return trace, styles


def trace_under(step: Step, degrees: Degrees, network: Network, styles: Mapping[str, str]) -> Trace:
    """`styles` is the plan of tensor parallelism."""
    checks.data_parallel()
    require_unwrapped(step.model)
    roots = _called_modules(_trace_whole(degrees, step)) if step.is_function else [""]
    with isolated(), imagined_mesh(mesh_sizes(degrees)) as mesh, weightless(step) as (own, adopt):
        assumptions = unpacked_for_fsdp(own.model) if uses_fsdp(degrees) else ()
        fsdp = prepared_as_trainer(own) if uses_fsdp(degrees) else FsdpSettings()
        replicated = {}
        for root in roots:
            module, prefix = own.model.get_submodule(root), f"{root}.".removeprefix(".")
            inner = {
                name.removeprefix(prefix): style for name, style in styles.items() if name.startswith(prefix)
            }
            try:
                with elementwise_on_shards(), sharding_for_rank_0():
                    distribute(module, degrees, mesh, inner, step.autocast, fsdp.reduced, fsdp.whole)
            except (RuntimeError, ValueError, AssertionError) as error:
                if isinstance(error, TailorError):
                    raise
                raise InputError(
                    f"torch cannot shard {type(module).__name__} as {degrees}: {error}"
                ) from error
            if (
                uses_ddp(degrees)
                and step.train
                and any(weight.requires_grad for weight in module.parameters())
            ):
                replicated[root] = mesh.get_group()
        adopt()
        world = World(network, str(degrees), replicated, fsdp.defers_gradients)
        try:
            trace = trace_step(dataclasses.replace(own, world=world))
        except TraceError as error:
            if "in the optimizer" not in str(error) or "DTensor" not in str(error):
                raise
            raise InputError(
                f"This optimizer cannot update the sharded weights (DTensors) of {degrees}, so the job "
                "would fail too. Use one of torch.optim or torchao.optim, or ddp alone."
            ) from error
    trace.step = dataclasses.replace(trace.step, model=type(step.model).__name__)
    trace.modules = describe_modules(step.model)
    trace.assumptions += [*assumptions, *fsdp.assumptions]
    cut = sum(trace.modules[name].params for name in styles if name in trace.modules)
    if degrees.tp > 1 and (share := 1 - cut / max(trace.modules[""].params, 1)) > _NOTABLY_WHOLE:
        trace.assumptions.append(
            f"Tensor parallelism cuts only linear layers, and leaves {share:.0%} of the weights."
        )
    return trace


def require_unwrapped(model: nn.Module) -> None:
    require_replicable(model)
    is_cut = any(isinstance(weight, DTensor) for weight in model.parameters())
    if is_cut or any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise InputError(
            "This model is under DDP, FSDP or tensor parallelism already. Estimate it without parallel=, as "
            "it is, or pass the model as it was before."
        )


def _trace_whole(degrees: Degrees, step: Step) -> Trace:
    """Trace the model as it is. The step may have collectives of its own, so the other ranks exist."""
    with isolated(), imagined_mesh(mesh_sizes(degrees)):
        return trace_step(step)


def _called_modules(trace: Trace) -> list[str]:
    """Return the outermost modules with weights that a function calls, each of which its user would wrap."""
    found = list[str]()
    for name, facts in trace.modules.items():
        if (
            name
            and facts.params
            and trace.calls[name]
            and not any(name.startswith(f"{root}.") for root in found)
        ):
            found.append(name)
    if not found:
        raise InputError("parallel= wraps the modules that a function calls. Name them in state=.")
    return found
