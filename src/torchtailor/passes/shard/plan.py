"""A sharding plan, and putting it to work under `torchrun`."""

import contextlib
import hashlib
import math
import os
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from rich.console import RenderableType
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtailor.errors import InputError, PlanError
from torchtailor.graph.state import model_tensors
from torchtailor.hardware.devices import Device, resolve_device
from torchtailor.passes.fingerprint import require_match
from torchtailor.passes.plan import Plan
from torchtailor.passes.shard.agreement import together
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.copies import require_plain, with_tensors
from torchtailor.passes.shard.loading import load_checkpoint
from torchtailor.passes.shard.quantized import checksums, quantized_layers
from torchtailor.passes.shard.runtime import install, schedule_on, uninstall
from torchtailor.passes.shard.verification import verify_on_ranks
from torchtailor.passes.shard.weights import Offer, distributed, take_tensors, whole_copy
from torchtailor.passes.weight_files import stored_names
from torchtailor.profiling.step import Loss, OptimizerFactory, Step, default_loss
from torchtailor.records.files import Format, StrPath
from torchtailor.records.plan import Verification
from torchtailor.records.shard import ShardRecord, from_version_1
from torchtailor.report.shard import shard_view
from torchtailor.state.replicas import Model
from torchtailor.units import format_shape


class ShardPlan(Plan, ShardRecord):
    """Where each weight lies on a mesh of ranks, and how each op is cut."""

    FORMAT = Format("shard-plan", 2, {1: from_version_1})

    @property
    def budget(self) -> int:
        """Each rank's memory budget, in bytes."""
        return self.terms.budget

    def apply(
        self,
        model: Model,
        device_mesh: DeviceMesh | None = None,
        *,
        checkpoint: StrPath | None = None,
        loss: Loss | None = None,
        inplace: bool = False,
    ) -> Model:
        """A model of the same class whose parameters are DTensors. Every rank calls this.

        Args:
            model: with real weights, of which the first rank's count, or on `meta`.
            device_mesh: of the plan's shape. By default one over all ranks.
            checkpoint: the weights: a `torch.distributed.checkpoint`, safetensors, or a file of `torch.save`.
            loss: that of a plan from a file, for when the model must plan again.
            inplace: change and return `model` itself, which otherwise stays as it was. Its parameters are
                then other objects, so make the optimizer afterwards.

        Raises:
            PlanError: on every rank, if any has another plan, model or mesh.
        """
        comm = GroupCollectives(self._device_mesh(device_mesh))
        _, offers = together(
            lambda: self._offer(model, comm.device_mesh, checkpoint), comm.groups, share=True
        )
        require_same([digest for digest, _ in offers])
        together(lambda: require_tensors(model, offers[0][1]), comm.groups)
        if quantized_layers(model):
            require_same_layers(model, comm, checkpoint)
        dims = {name: weight.dims for name, weight in self.weights.items()}
        sharded = distributed(model, dims, comm, offers[0][1], allocate=checkpoint is not None)
        if checkpoint is not None:
            together(lambda: load_checkpoint(sharded, checkpoint, dims, comm), comm.groups)
        if inplace:
            take_tensors(model, sharded)
            sharded = model
        install(sharded, self, comm, self._device(comm), loss or self._known("loss") or default_loss)
        return sharded

    def remove(self, model: nn.Module) -> None:
        """Undo `apply(model, inplace=True)`, with the weights as they are now. Every rank calls this."""
        if schedule_on(model) != self.schedule:
            raise PlanError(f"This plan has not been applied to this {type(model).__name__}.")
        whole = with_tensors(
            model, lambda kind, _, tensor: whole_copy(tensor) if kind == "parameter" else tensor
        )
        take_tensors(model, whole)
        uninstall(model)

    def verify(  # type: ignore[override]
        self,
        model: nn.Module,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        device_mesh: DeviceMesh | None = None,
        loss: Loss | None = None,
        optimizer: str | OptimizerFactory | None = None,
        tolerance: float | None = None,
    ) -> Verification:
        """On every rank, really run the step whole and sharded, with dropout off. The peak is this rank's.

        Raises:
            PlanError: on every rank, if outputs, gradients or buffers differ, or a peak is above the budget.
        """
        mesh, loss = self._device_mesh(device_mesh), loss or self._known("loss")
        sharded = self.apply(model, mesh, loss=loss)
        given = optimizer or self._known("optimizer")
        return verify_on_ranks(
            self, model, sharded, args, kwargs, GroupCollectives(mesh), loss, given, tolerance
        )

    def __rich__(self) -> RenderableType:
        return shard_view(self)

    def _whole_view(self) -> RenderableType:
        return shard_view(self, whole=True)

    def _made_for(self, step: Step) -> Self:
        """Remember what no file can hold, for as long as this object lives."""
        vars(self)["_context"] = {"loss": step.loss, "optimizer": step.optimizer, "device": step.device}
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_context"}

    def _known(self, name: str) -> Any:
        return vars(self).get("_context", {}).get(name)

    def _device(self, comm: GroupCollectives) -> Device:
        with contextlib.suppress(InputError):  # a device of the user's own is not in the file
            return resolve_device(self._known("device") or self.after.step.device, comm.device)
        return resolve_device(None, comm.device)

    def _device_mesh(self, given: DeviceMesh | None) -> DeviceMesh:
        require_group(math.prod(self.mesh), given)
        if given is None:
            _, meshes = together(
                lambda: self._suiting((dist.get_world_size(),), exactly=False), [None], share=True
            )
            require_same(meshes)
            return init_device_mesh(default_device_type(), self.mesh)
        return given

    def _suiting(self, shape: tuple[int, ...], *, exactly: bool) -> tuple[int, ...]:
        if shape != self.mesh if exactly else math.prod(shape) != math.prod(self.mesh):
            raise PlanError(
                f"This plan is for a mesh of {format_shape(self.mesh)} ranks, but the "
                f"{'device mesh has' if exactly else 'world size is'} {format_shape(shape)}. Start "
                f"{math.prod(self.mesh)} processes with the mesh {self.mesh}, or plan for this one."
            )
        return self.mesh

    def _offer(
        self, model: nn.Module, device_mesh: DeviceMesh, checkpoint: StrPath | None
    ) -> tuple[str, Offer]:
        """A digest of all that ranks must agree on, and the tensors whose values this one could send."""
        self._suiting(tuple(device_mesh.shape), exactly=True)
        _require_ascending(device_mesh)
        require_plain(model)
        require_match(self.model, model)
        text = repr((self.model, self.setting, self.weights, self.schedule, checkpoint is None))
        return hashlib.sha256(text.encode()).hexdigest(), offered_tensors(model, checkpoint)


def require_group(world: int, given: object) -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise PlanError(
            f"A sharded model runs on {world} processes. Start them with torchrun, "
            "and call torch.distributed.init_process_group() first."
        )
    if given is not None and (not isinstance(given, DeviceMesh) or given.get_coordinate() is None):
        raise InputError(f"device_mesh must be a DeviceMesh that includes this rank, not {given!r:.80}.")
    if given is None and default_device_type() == "cuda" and not torch.cuda.is_initialized():
        # NCCL sends objects from the current device, which would be the first on every rank.
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", dist.get_rank() % torch.cuda.device_count())))


def default_device_type() -> str:
    """Not by `get_backend`, which is "undefined" after a bare `init_process_group()`."""
    return "cuda" if "cuda:nccl" in dist.get_backend_config() and torch.cuda.is_available() else "cpu"


def offered_tensors(model: nn.Module, checkpoint: StrPath | None) -> Offer:
    """Return the tensors whose values this rank could send."""
    from_file = () if checkpoint is None else set(map(id, stored_names(model).values()))
    return {
        slot.name: (tuple(tensor.shape), tensor.dtype)
        for slot, tensor in model_tensors(model).items()
        if not tensor.is_meta and tensor.layout is torch.strided and id(tensor) not in from_file
    }


def _require_ascending(device_mesh: DeviceMesh) -> None:
    """Collectives order the pieces by rank in the group, and weights are cut by place in the mesh."""
    if list(map(dist.get_rank, device_mesh.get_all_groups())) != list(device_mesh.get_coordinate() or ()):
        raise PlanError(
            f"The ranks of the device mesh {device_mesh.mesh.tolist()} must ascend along each dimension, "
            "as those of init_device_mesh do."
        )


def require_same(values: list[Any]) -> None:
    if (rank := next((rank for rank, value in enumerate(values) if value != values[0]), None)) is not None:
        raise PlanError(
            f"Ranks 0 and {rank} hold different plans. Plan once, and give all ranks that plan: save and "
            "load it, or send it with torch.distributed.broadcast_object_list."
        )


def require_same_layers(model: nn.Module, comm: GroupCollectives, checkpoint: StrPath | None) -> None:
    if checkpoint is not None:
        raise InputError(
            "checkpoint= cannot load quantised layers. Load the model on each rank, and pass that."
        )
    _, sums = together(lambda: checksums(model, comm.device), comm.groups, share=True)
    if any(own != sums[0] for own in sums):
        raise PlanError("The ranks have different quantised weights. Load the same checkpoint on all.")


def require_tensors(model: nn.Module, offer: Offer) -> None:
    """A fingerprint leaves out the tensors that no checkpoint holds, but the first rank sends those too."""
    own = {slot.name: (tuple(tensor.shape), tensor.dtype) for slot, tensor in model_tensors(model).items()}
    if name := next((name for name in offer if own.get(name) != offer[name]), None):
        raise PlanError(
            f"The tensor {name!r} of the first rank's model is absent here, or has another shape or dtype. "
            "Build the same model on all ranks."
        )
