"""Hands a model to `parallelize_module` and `fully_shard`. An estimate and a real job run this same code."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torchtailor.errors import InputError
from torchtailor.profiling.parallel.tensor_parallel import cut_layers, replicate_the_rest
from torchtailor.records.parallel import Degrees

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def uses_ddp(degrees: Degrees) -> bool:
    """DDP takes no DTensors. Beside tensor parallelism, FSDP2 with one shard does its job."""
    return degrees.ddp > 1 and degrees.world == degrees.ddp


def uses_fsdp(degrees: Degrees) -> bool:
    return degrees.replicas > 1 and not uses_ddp(degrees)


def mesh_sizes(degrees: Degrees) -> dict[str, int]:
    """Return the dimensions of the mesh that `distribute` takes."""
    sizes = degrees.sizes or {"ddp": 1}
    return {"ddp": degrees.ddp, "fsdp": 1, "tp": degrees.tp} if sizes.keys() == {"ddp", "tp"} else sizes


def distribute(
    model: nn.Module,
    degrees: Degrees,
    mesh: DeviceMesh,
    styles: Mapping[str, str],
    gathered: torch.dtype | None,
    reduced: torch.dtype | None = None,
    whole: Collection[nn.Parameter] = (),
) -> None:
    """Shard a model in place. Plain DDP is left to the caller, since it is a wrapper.

    FSDP gathers weights and reduces gradients in these dtypes, or else in the weights' own.
    """
    names = mesh.mesh_dim_names or ()
    if degrees.tp > 1:
        cut_layers(model, styles, mesh[names[-1]])
    if degrees.world == degrees.tp > 1:
        replicate_the_rest(model, mesh)
    if not uses_fsdp(degrees):
        return
    for name, weight in model.named_parameters():
        if not weight.is_contiguous():
            raise InputError(
                f"FSDP cannot shard {name!r}, which is not contiguous. If the model is in channels_last, "
                "convert only its inputs, or use ddp."
            )
    data_mesh = mesh[names[:-1] if degrees.tp > 1 else names]
    ignored = {*whole, *(weight for weight in model.parameters() if not weight.dim())}  # a scalar has no rows
    # Batch norm's kernels take weights only in the dtype of its statistics, which are not gathered.
    exact = list(filter(_has_statistics, model.modules())) if gathered else []
    for unit in dict.fromkeys((*exact, *_units(model), model)):
        trained = (weight.dtype for weight in unit.parameters() if weight.requires_grad)
        is_cast = gathered and unit not in exact
        policy = MixedPrecisionPolicy(*(gathered, reduced or next(trained, None)) if is_cast else ())
        # By default the root stays gathered, since backward needs it first.
        reshards = None if degrees.fsdp > 1 else False
        fully_shard(
            unit, mesh=data_mesh, reshard_after_forward=reshards, mp_policy=policy, ignored_params=ignored
        )


def _has_statistics(module: nn.Module) -> bool:
    has_weights = next(module.parameters(recurse=False), None) is not None
    return has_weights and isinstance(getattr(module, "running_mean", None), torch.Tensor)


def blocks_of(model: nn.Module) -> list[str]:
    """Return the repeated blocks: those that a model says not to split, or its stacks' layers."""
    return list(_blocks(model, "", set()))


def _blocks(module: nn.Module, prefix: str, declared: set[str]) -> Iterator[str]:
    declared = declared | set(
        vars(module).get("_no_split_modules") or getattr(type(module), "_no_split_modules", None) or ()
    )
    children = {
        name: child for name, child in module.named_children() if next(child.parameters(), None) is not None
    }
    kinds = Counter(map(type, children.values()))
    for name, child in children.items():
        is_layer = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1 and not _is_stack(child)
        if type(child).__name__ in declared or (is_layer and not _holds(child, declared)):
            yield prefix + name
        else:
            yield from _blocks(child, f"{prefix}{name}.", declared)


def _holds(module: nn.Module, kinds: set[str]) -> bool:
    return bool(kinds) and any(type(each).__name__ in kinds for each in module.modules())


def _is_stack(module: nn.Module) -> bool:
    """Whether it is never called, or only calls repeated blocks, as a stage of a ResNet does."""
    if type(module).forward is nn.Module.forward:
        return True
    composites = Counter(
        type(child) for child in module.children() if next(child.children(), None) is not None
    )
    return type(module) is nn.Sequential and max(composites.values(), default=0) > 1


def _units(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that FSDP gathers one at a time. One that shares a weight goes with the root."""
    blocks = list(dict.fromkeys(map(model.get_submodule, blocks_of(model))))
    owners = {id(module): module for module in model.modules()}.values()
    uses = Counter(id(weight) for module in owners for weight in module.parameters(recurse=False))
    homes = Counter(id(weight) for block in blocks for weight in block.parameters())

    def is_closed(block: nn.Module) -> bool:
        own = Counter(id(weight) for module in block.modules() for weight in module.parameters(recurse=False))
        return all(uses[key] == count and homes[key] == 1 for key, count in own.items())

    return list(filter(is_closed, blocks))
