"""Giving each rank its pieces of the weights, as DTensors under the model's own names."""

import functools
from collections.abc import Collection, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchtailor._torch.sharding import mark_piece_changed
from torchtailor.graph.state import model_tensors
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.copies import with_tensors
from torchtailor.passes.shard.layout import Rank, Shape, from_dims, windows
from torchtailor.passes.shard.problem import Dims
from torchtailor.state.replicas import Model

Offer = dict[str, tuple[Shape, torch.dtype]]
"""The tensors whose values a rank could send."""
_OURS = "_torchtailor_sharded"


def placements_of(dims: Dims) -> tuple[Placement, ...]:
    return tuple(Replicate() if dim is None else Shard(dim) for dim in dims)


def slices_of(dims: Dims, shape: Shape, rank: Rank) -> tuple[slice, ...]:
    """Return the slices of the whole weight that a rank holds."""
    ranges = [range(size) for size in shape]
    for axis, start, stop in windows(from_dims(dims, shape, rank.mesh), shape, rank):
        ranges[axis.dim] = ranges[axis.dim][start:stop]
    return tuple(slice(each.start, each.start + len(each)) for each in ranges)


def distributed(
    model: Model,
    dims: Mapping[str, Dims],
    comm: GroupCollectives,
    from_first: Collection[str],
    *,
    allocate: bool,
) -> Model:
    """A copy that shares no tensor with `model`. Those named `from_first` get the first rank's values.

    Other parameters are empty if `allocate`, and else stay on `meta`.
    """

    def replace(kind: str, name: str, tensor: Tensor) -> Tensor:
        if kind != "parameter":
            own = tensor if tensor.is_meta else tensor.detach().to(comm.device, copy=True)
            return broadcast(tensor, comm) if name in from_first else own
        whole = broadcast(tensor, comm) if name in from_first else torch.empty_like(tensor, device="meta")
        piece = whole[slices_of(dims[name], tuple(tensor.shape), comm.rank)].clone(
            memory_format=torch.contiguous_format
        )
        if piece.is_meta and allocate:
            piece = torch.empty_like(piece, device=comm.device)
        strides = torch.empty(tensor.shape, device="meta").stride()
        spread = DTensor.from_local(
            piece, comm.device_mesh, placements_of(dims[name]), shape=tensor.shape, stride=strides
        )
        parameter = nn.Parameter(spread, tensor.requires_grad)
        for attribute, value in vars(tensor).items():  # marks such as "no weight decay"
            vars(parameter).setdefault(attribute, value)
        setattr(parameter, _OURS, True)
        return parameter

    _watch_optimizers()
    with torch.inference_mode(False), torch.no_grad():
        return with_tensors(model, replace)


@functools.cache
def _watch_optimizers() -> None:
    """A step between forward and backward must raise, as on one device, and not falsify the gradients."""

    def note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if isinstance(weight, DTensor) and hasattr(weight, _OURS) and weight.grad is not None:
                    mark_piece_changed(weight)

    register_optimizer_step_post_hook(note_step)


def whole_copy(tensor: Tensor) -> Tensor:
    """Return a plain copy of a tensor, gathered from all ranks if it is a DTensor."""
    values = tensor.detach()
    values = (values.full_tensor() if isinstance(values, DTensor) else values).clone()
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def take_tensors(model: nn.Module, donor: nn.Module) -> None:
    """Give a model the tensors of its replica."""
    for slot, tensor in model_tensors(donor).items():
        slot.table(model)[slot.attribute] = tensor


def broadcast(tensor: Tensor, comm: GroupCollectives) -> Tensor:
    """Return a copy of the first rank's tensor."""
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=comm.device)
    if not any(comm.rank.coordinates):
        whole.copy_(tensor)
    for group in comm.groups if whole.numel() else ():
        dist.broadcast(whole.view(-1).view(torch.uint8), group=group, group_src=0)
    return whole
