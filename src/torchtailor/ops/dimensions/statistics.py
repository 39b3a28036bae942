"""A norm over space in three parts: each tile's moments, the map that their sum gives, and that map applied.

All three are differentiable, so autograd carries the statistics' share of the gradient from tile to tile.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchtailor.ops.call import Call

Statistics = Callable[[Call, Tensor, int], tuple[Tensor, Tensor]]
"""From the moments over so many positions to the mean and variance that each sample's channels are given.

It updates any running statistics. The call's first argument is absent.
"""


def moments(tile: Tensor) -> Tensor:
    """Return the sums of the values and of their squares, by sample and channel, in float64.

    Squares are summed about the tile's own mean, so a large mean costs no precision.
    """
    space, count = tuple(range(2, tile.ndim)), tile.shape[2:].numel()
    tile = tile.to(torch.promote_types(tile.dtype, torch.float32))
    mean = tile.mean(space, keepdim=True)
    deviations = tile - mean.detach()
    squares = deviations.square() if deviations.requires_grad else deviations.square_()
    spread, mean = squares.sum(space).double(), mean.flatten(1).double()
    return torch.stack([count * mean, spread + count * mean.square()])


def mean_and_variance(sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    mean, squares = (sums / count).unbind()
    return mean, (squares - mean.square()).clamp(min=0)


def affine_map(call: Call, mean: Tensor, variance: Tensor, like: Tensor) -> Tensor:
    """Return the scale and the shift that normalise a tensor `like` this one, stacked."""
    scale = (variance + call["eps"]).rsqrt()
    scale = scale if call["weight"] is None else scale * call["weight"]
    shift = -mean * scale if call["bias"] is None else call["bias"] - mean * scale
    both = torch.stack([scale, shift]).to(torch.promote_types(like.dtype, torch.float32))
    return both.reshape(*both.shape, *[1] * (like.ndim - 2))


def normalised(tile: Tensor, affine: Tensor, dtype: torch.dtype) -> Tensor:
    scale, shift = affine.unbind()
    return torch.addcmul(shift, tile, scale).to(dtype)
