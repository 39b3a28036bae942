"""A KV cache between two calls: DTensors with the whole cache's shapes, of which a rank holds its piece."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from torchtailor._torch.sharding import map_tensors
from torchtailor.graph.captured import strides_in_order
from torchtailor.graph.export import flatten_call
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.kv_cache import held_in_caches
from torchtailor.passes.shard.layout import Shape
from torchtailor.passes.shard.problem import Dims
from torchtailor.passes.shard.weights import placements_of, slices_of
from torchtailor.profiling.step import Call
from torchtailor.state.structure import build


class CacheTensor(DTensor):
    """A DTensor that takes plain tensors for replicated, since beam search reorders it by plain indices."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        meshes = []
        map_tensors(DTensor, lambda tensor: meshes.append(tensor.device_mesh), (args, kwargs))

        def spread(tensor: Tensor) -> Tensor:
            if isinstance(tensor, DTensor) or not tensor.ndim:
                return tensor
            return DTensor.from_local(tensor, meshes[0], [Replicate()] * meshes[0].ndim)

        args, kwargs = map_tensors(Tensor, spread, (args, kwargs))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten.index_select.default and result.shape == args[0].shape:
            # To reorder beams that are cut by batch, DTensor gathers them. They must not stay whole.
            result = result.redistribute(placements=args[0].placements)
        return map_tensors(DTensor, _as_cache, result)


def _as_cache(tensor: Any) -> Tensor:
    tensor.__class__ = CacheTensor
    cached: Tensor = tensor
    return cached


def from_piece(piece: Tensor, dims: Dims, like: Shape, comm: GroupCollectives) -> Tensor:
    """Return the cache's tensor of which this is the rank's piece. `like` has the sizes that are cut."""
    shape = torch.Size(like[dim] if dim in dims else size for dim, size in enumerate(piece.shape))
    strides = tuple(strides_in_order(shape, range(len(shape))[::-1]))
    spread = DTensor.from_local(piece, comm.device_mesh, placements_of(dims), shape=shape, stride=strides)
    return _as_cache(spread)


def piece_of(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, CacheTensor) else tensor


def with_cache_cut(call: Call, cuts: Mapping[int, Dims], comm: GroupCollectives) -> Call:
    """Return the call with these of its tensors cut, and all others whole. Its caches change in place."""
    flat = flatten_call(*call)
    tensors = [_placed(tensor, cuts.get(index), comm) for index, tensor in enumerate(flat.tensors)]
    if all(new is old for new, old in zip(tensors, flat.tensors, strict=True)):
        return call
    (args, named), _ = build(flat.structure, tensors, flat.objects, range(len(flat.objects)))
    return args, dict(named)


def _placed(tensor: Tensor, dims: Dims | None, comm: GroupCollectives) -> Tensor:
    if isinstance(tensor, CacheTensor):
        if dims and (tensor.device_mesh, tensor.placements) == (comm.device_mesh, placements_of(dims)):
            return tensor
        tensor = tensor.full_tensor()
    if dims is None:
        return tensor
    shape = tuple(tensor.shape)
    piece = tensor[slices_of(dims, shape, comm.rank)].clone(memory_format=torch.contiguous_format)
    return from_piece(piece, dims, shape, comm)


def without_cache_values(call: Call) -> Call:
    """Return a copy of the call with its cache on `meta`, so that a program does not keep that alive."""
    flat = flatten_call(*call)
    held = set(held_in_caches(flat.structure))
    tensors = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta", requires_grad=t.requires_grad)
        if isinstance(t, CacheTensor) or (index in held and t.ndim > 1)
        else t
        for index, t in enumerate(flat.tensors)
    ]
    (args, named), _ = build(flat.structure, tensors)
    return args, dict(named)
