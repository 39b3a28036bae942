"""How interpolation runs on tiles."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchtailor._torch.schema import op_name
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.halo import Halo, Stencil, Tile
from torchtailor.ops.dimensions.rule import invoke

_SCALES = ("scales_d", "scales_h", "scales_w")
_CUBIC = -0.75  # torch's parameter of the cubic kernel
# With a larger factor, torch's float32 index of the nearest row may differ from a tile's.
_LARGEST_FACTOR = 16


def interpolation_stencil(call: Call, dim: int, taps: int) -> Stencil | None:
    """`taps` is how many rows one output row is a weighted sum of."""
    size, wanted, scale = call[0].shape[dim], call.result.shape[dim], _given_scale(call, dim)
    corners, side = call.get("align_corners", False), taps // 2
    # A tile's size and layout may select another kernel, which then resamples the other dimensions too.
    if any(_kernels_disagree(call, each, taps) for each in range(2 - call[0].ndim, 0)):
        return None
    factor, rest = divmod(wanted, size)
    is_regular = not rest and scale in (None, factor) and factor <= _LARGEST_FACTOR
    if is_regular and (factor == 1 or not corners):
        halo = Halo(1, -side * factor, side * factor, factor)
        return Stencil(
            halo, lambda part, tile: tile.cropped(_scaled(part, dim, factor), tile.offset * factor)
        )
    if not call[0].is_floating_point():
        return None
    step = (size - 1) / max(wanted - 1, 1) if corners else 1 / scale if scale else size / wanted
    origin = 0.0 if corners else step / 2 - 0.5
    if taps == 1:
        origin = step / 2 * ("exact" in op_name(call.op))
        return Stencil(Halo(step, origin - 1, origin + 1), functools.partial(_nearest, size))
    run = functools.partial(_weighted, step, origin, size, taps, call.result.dtype)
    return Stencil(Halo(step, origin - side, origin + side + 1), run)


def _kernels_disagree(call: Call, dim: int, taps: int) -> bool:
    """Whether torch's kernels read different rows along `dim`."""
    size, wanted, scale = call[0].shape[dim], call.result.shape[dim], _given_scale(call, dim)
    if wanted in (size, 2 * size):  # only some then heed a given scale
        return scale not in (None, wanted // size)
    if taps > 1 or call[0].dtype != torch.float64:
        return False
    # One finds the nearest row in float32 even for a float64 tensor.
    step = 1 / scale if scale else size / wanted
    rows = np.arange(wanted) + 0.5 * ("exact" in op_name(call.op))
    wide, narrow = ((rows * each).astype(np.float32).astype(np.int64) for each in (step, np.float32(step)))
    return not np.array_equal(wide, narrow)


def _given_scale(call: Call, dim: int) -> float | None:
    factors = call.get("scale_factors")
    scale: float | None = factors[dim] if factors else call.get(_SCALES[dim], call.get("scales"))
    return scale


def _scaled(call: Call, dim: int, factor: int, source: Tensor | None = None) -> Tensor:
    """Run the call with a whole `factor` along `dim`, and the other dimensions as they were."""
    source, tile, rank = call[0] if source is None else source, Tile(dim, 0, 0, 0), call[0].ndim - 2
    part = Call(call.op, (source, *call.args[1:]), call.kwargs)
    if call.get("scale_factors"):
        changes = {"scale_factors": tile.replacing(call["scale_factors"], rank, float(factor))}
    else:
        changes = {"output_size": tile.replacing(call["output_size"], rank, factor * source.shape[dim])}
        changes |= {name: None for name in (_SCALES[dim], "scales") if call.get(name)}  # type: ignore[misc]
    result: Tensor = invoke(part, **changes)
    return result


def _nearest(size: int, call: Call, tile: Tile) -> Tensor:
    """Which row is nearest can hang on the last bit, so the op itself picks from the rows' numbers."""
    source = call[0]
    dtype = torch.promote_types(source.dtype, torch.float32)
    numbers = torch.arange(size, dtype=dtype, device=source.device)
    probe = Call(call.op, (numbers.view(tile.replacing(1, source.ndim, size)), *call.args[1:]), call.kwargs)
    name = "scale_factors" if call.get("scale_factors") else "output_size"
    picked = invoke(probe, **{name: tile.replacing(1, source.ndim - 2, call[name][tile.dim])})
    rows = picked.flatten()[tile.start : tile.stop].long() - tile.offset
    return _scaled(call, tile.dim, 1, source.index_select(tile.dim, rows))


def _weighted(
    step: float, origin: float, size: int, taps: int, result: torch.dtype, call: Call, tile: Tile
) -> Tensor:
    source = call[0]
    dtype = torch.promote_types(source.dtype, torch.float32)
    centres = torch.arange(tile.start, tile.stop, dtype=torch.float64, device=source.device) * step + origin
    kernel: Callable[[Tensor], Tensor] = _cubic if taps == 4 else lambda distance: 1 - distance
    total = None
    for tap in range(1 - taps // 2, 1 + taps // 2):
        rows = centres.floor() + tap
        weights = kernel((rows - centres).abs()).to(dtype).view(-1, *[1] * (-1 - tile.dim))
        term = source.index_select(tile.dim, rows.long().clamp(0, size - 1) - tile.offset) * weights
        total = term if total is None else total.add_(term)
    return _scaled(call, tile.dim, 1, total).to(result)


def _cubic(distance: Tensor) -> Tensor:
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance.square() + 1
    return torch.where(distance <= 1, near, _CUBIC * (distance - 1) * (distance - 2).square())
