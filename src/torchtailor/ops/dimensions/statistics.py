"""A norm over space in three parts: each tile's moments, the map that their sum gives, and that map applied.

All three are differentiable, so autograd carries the statistics' share of the gradient from tile to tile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchtailor.ops.call import Backend, Call
from torchtailor.ops.work import is_dense

Statistics = Callable[[Call, Tensor, int], tuple[Tensor, Tensor]]
"""From the moments over so many positions to the mean and variance that each sample's channels are given.

It updates any running statistics. The call's first argument is absent.
"""


def moments(tile: Tensor, backend: Backend = "cpu") -> Tensor:
    """Return the sums of the values and of their squares, by sample and channel, in float64."""
    sums: Tensor = _Moments.apply(tile, backend)
    return sums


class _Moments(torch.autograd.Function):
    """Squares are summed about the tile's own mean, so a large mean costs no precision."""

    @staticmethod
    def forward(ctx: Any, tile: Tensor, backend: Backend) -> Tensor:
        ctx.save_for_backward(tile)
        ctx.backend = backend
        space, count, wide = tuple(range(2, tile.ndim)), tile.shape[2:].numel(), _wide(tile)
        with torch.autocast(tile.device.type, enabled=False):
            if backend == "cpu":
                tile = tile.to(wide)
            mean = tile.mean(space, keepdim=True, dtype=wide)
            centre = mean.to(tile.dtype)
            if backend == "cpu":
                spread = (tile - centre).square_().sum(space).double()
            else:  # a GPU widens each number as it reads it
                spread = torch.linalg.vector_norm(tile - centre, dim=space, dtype=wide).double().square()
            mean, centre = mean.flatten(1).double(), centre.flatten(1).double()
            return torch.stack([count * mean, spread + count * centre * (2 * mean - centre)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (tile,), (of_values, of_squares) = ctx.saved_tensors, gradient.unbind()
        affine = torch.stack([2 * of_squares, of_values]).to(_wide(tile))
        return normalised(tile, affine, tile.dtype, ctx.backend), None


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def mean_and_variance(sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    mean, squares = (sums / count).unbind()
    return mean, (squares - mean.square()).clamp(min=0)


def affine_map(call: Call, mean: Tensor, variance: Tensor, like: Tensor) -> Tensor:
    """Return the scale and the shift that normalise a tensor `like` this one, stacked."""
    scale = (variance + call["eps"]).rsqrt()
    scale = scale if call["weight"] is None else scale * call["weight"]
    shift = -mean * scale if call["bias"] is None else call["bias"] - mean * scale
    return torch.stack([scale, shift]).to(_wide(like)).expand(2, *like.shape[:2]).contiguous()


def normalised(tile: Tensor, affine: Tensor, dtype: torch.dtype, backend: Backend = "cpu") -> Tensor:
    """Scale and shift each channel of each sample."""
    scale, shift = affine.unbind()
    samples, channels = tile.shape[:2]
    if dtype != tile.dtype or (samples > 1 and tile.stride(0) != channels * tile.stride(1)):
        space = (samples, channels, *[1] * (tile.ndim - 2))
        return torch.addcmul(shift.view(space), tile, scale.view(space)).to(dtype)
    # Batch norm with fixed statistics does this in one pass, as does its backward, and makes no wider copy.
    # A CPU has its fast kernel only for a tensor without gaps.
    source = tile.clone() if backend == "cpu" and not is_dense(tile) else tile
    source = source.view(1, -1, *source.shape[2:]) if samples > 1 else source
    scale, shift = scale.flatten(), shift.flatten()
    fixed = torch.zeros_like(scale), torch.ones_like(scale)
    result = torch.native_batch_norm(source, scale, shift, *fixed, False, 0.0, 0.0)[0]
    return result.view(tile.shape) if samples > 1 else result
