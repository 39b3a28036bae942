"""Hands a real model to torch's engines, with each rank holding only its own pieces on the way."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from torchtailor._torch.distributed import forget_fsdp, hook_ddp, refresh_fsdp
from torchtailor.hardware.devices import resolve_device
from torchtailor.passes.shard.agreement import together
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.copies import with_tensors
from torchtailor.passes.shard.layout import Rank
from torchtailor.passes.shard.loading import load_checkpoint
from torchtailor.passes.shard.problem import Dims
from torchtailor.passes.shard.quantized import whole_tensors
from torchtailor.passes.shard.standard.lockstep import Lockstep
from torchtailor.passes.shard.standard.recomputing import recompute
from torchtailor.passes.shard.weights import broadcast, slices_of, take_tensors, whole_copy
from torchtailor.profiling.parallel.engines import distribute, uses_ddp, uses_fsdp
from torchtailor.records.files import StrPath
from torchtailor.records.parallel import StandardRecord
from torchtailor.state.snapshot import Snapshot
from torchtailor.state.structure import flatten

UNDO = "_torchtailor_undo"


class WeightMesh(GroupCollectives):
    """A mesh as weights are cut on it: by tensor parallelism first, and then by FSDP."""

    def __init__(self, device_mesh: DeviceMesh) -> None:
        super().__init__(device_mesh)
        places = dict(zip(device_mesh.mesh_dim_names or (), zip(*self.rank, strict=True), strict=True))
        sizes, coordinates = zip(
            places.get("tp", (1, 0)), places.get("fsdp", places.get("zero2", (1, 0))), strict=True
        )
        self.rank = Rank(sizes, coordinates)

    @staticmethod
    def dims_of(weight: Tensor) -> Dims:
        if not isinstance(weight, DTensor):
            return None, None
        placed = zip(weight.device_mesh.mesh_dim_names or (), weight.placements, strict=True)
        dims = {name: getattr(placement, "dim", None) for name, placement in placed}
        return dims.get("tp"), dims.get("fsdp", dims.get("zero2"))


def hand_over(
    plan: StandardRecord,
    model: nn.Module,
    mesh: DeviceMesh,
    from_first: Collection[str],
    checkpoint: StrPath | None,
    inplace: bool,
) -> nn.Module:
    """Shard a copy that is on `meta`, and then fill it, one weight at a time."""
    comm, pieces, step = GroupCollectives(mesh), WeightMesh(mesh), plan.after.step
    sources, quantised = dict(model.named_parameters()), whole_tensors(model)

    def emptied(kind: str, name: str, tensor: Tensor) -> Tensor:
        if kind == "parameter":
            return nn.Parameter(torch.empty_like(tensor, device="meta"), tensor.requires_grad)
        if name in from_first:
            return broadcast(tensor, comm)
        return tensor if tensor.is_meta else tensor.to(comm.device, copy=True)

    with torch.inference_mode(False), torch.no_grad():
        sharded = with_tensors(model, emptied)
        if inplace:
            take_tensors(model, sharded)
            sharded = model
            vars(model)[UNDO] = _undoing(model, plan)
        recompute(sharded, plan.job.checkpointing, plan.blocks, resolve_device(None, comm.device))
        distribute(sharded, plan.degrees, mesh, plan.styles, getattr(torch, step.autocast or "", None))
        for name, weight in sharded.named_parameters():
            if id(sources[name]) not in quantised and (name in from_first or checkpoint is not None):
                _fill(
                    weight,
                    sources[name],
                    broadcast(sources[name], comm) if name in from_first else None,
                    pieces,
                )
        refresh_fsdp(sharded)
    if checkpoint is not None:
        dims = {name: pieces.dims_of(w) for name, w in sharded.named_parameters() if isinstance(w, DTensor)}
        together(lambda: load_checkpoint(sharded, checkpoint, dims, pieces), comm.groups)
    return _finished(plan, sharded, mesh, inplace)


def _fill(weight: Any, source: Tensor, whole: Tensor | None, pieces: WeightMesh) -> None:
    """Swap in a real tensor, so that ties and FSDP's own references stay."""
    real = nn.Parameter(torch.empty_like(weight, device=pieces.device), weight.requires_grad)
    if whole is not None:
        local = real.to_local() if isinstance(real, DTensor) else real
        local.copy_(whole[slices_of(pieces.dims_of(weight), tuple(whole.shape), pieces.rank)])
    vars(real).update(vars(source) | vars(weight))  # marks such as "no weight decay"
    torch.utils.swap_tensors(weight, real)


def _finished(plan: StandardRecord, model: nn.Module, mesh: DeviceMesh, inplace: bool) -> nn.Module:
    degrees, step = plan.degrees, plan.after.step
    model.register_forward_pre_hook(_SizeWarning(plan), with_kwargs=True)
    if degrees.tp > 1:
        model.register_forward_pre_hook(Lockstep(mesh), with_kwargs=True, prepend=True)
    if uses_fsdp(degrees):
        groups = [mesh.get_group(name) for name in mesh.mesh_dim_names or () if name != "tp"]
        for weight in model.parameters():
            if weight.requires_grad and not isinstance(weight, DTensor):
                weight.register_post_accumulate_grad_hook(_Averaging(groups))
    if not (uses_ddp(degrees) and step.train):
        return model
    if not inplace:
        return DistributedDataParallel(
            model, process_group=mesh.get_group(), find_unused_parameters=plan.finds_unused, init_sync=False
        )
    vars(model)["no_sync"] = hook_ddp(model, mesh.get_group(), finds_unused=plan.finds_unused).no_sync
    return model


class _Averaging:
    """Averages the gradient of a weight without dimensions, which FSDP leaves alone."""

    def __init__(self, groups: list[Any]) -> None:
        self._groups = groups

    def __call__(self, weight: Any) -> None:
        for group in self._groups:
            dist.all_reduce(weight.grad.div_(group.size()), group=group)


class _SizeWarning:
    def __init__(self, plan: StandardRecord) -> None:
        self._largest = max((torch.Size(shape).numel() for shape in plan.terms.sizes), default=0)
        self._rows, self._calls, self._trains = plan.micro_batch, plan.job.splits, plan.after.step.train

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        largest = max((tensor.numel() for tensor in flatten((args, kwargs)).tensors), default=0)
        if largest > self._largest and torch.is_grad_enabled() >= self._trains:
            parts = f"{self._calls} micro-batches of " * (self._calls > 1)
            warnings.warn(
                "This call is larger than was planned, so it may exceed the budget. Each replica passes "
                f"its own share of the batch: {parts}{self._rows} of its rows.",
                stacklevel=2,
            )


def _undoing(model: nn.Module, plan: StandardRecord) -> tuple[object, Callable[[], None]]:
    """Call it when the model's weights are on `meta`, so that the snapshot keeps no real one alive."""
    classes, snapshot = {module: type(module) for module in model.modules()}, Snapshot(model)

    def undo() -> None:
        for module in classes:
            getattr(module, "reshard", lambda: None)()
        flags = {module: module.training for module in classes}
        now = {name: whole_copy(weight) for name, weight in model.named_parameters()} | dict(
            model.named_buffers()
        )
        snapshot.restore()
        for module, kind in classes.items():
            module.__class__, module.training = kind, flags[module]
            forget_fsdp(module)
        take_tensors(model, with_tensors(model, lambda _, name, old: now.get(name, old)))

    return plan.job, undo
