"""Convolutions, pooling and resampling. Space stays whole where pieces would need their neighbours."""

import functools
from typing import Any

from torchtailor._torch.schema import op_name
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, added_once, alike, aten, every, invoke


@DIMENSIONS.register(
    *aten("convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
)
def _convolution(call: Call) -> Dimensions:
    weight, groups = call["weight"], call["groups"]
    transposed = call.get("transposed", "transpose" in op_name(call.op))
    major, minor = ("in", "out") if transposed else ("out", "in")
    space = [dim if _is_local(call, dim) else None for dim in range(2 - weight.ndim, 0)]
    inputs: dict[str | int, Any] = {
        0: ["batch", ("groups", "in"), *space],
        "weight": [("groups", major), minor, *[None] * len(space)],
        "bias": [("groups", "out")],
    }
    return Dimensions(
        inputs,
        [["batch", ("groups", "out"), *space]],
        reduced={"in": "sum"},
        run={"in": added_once("bias"), "groups": lambda part, piece: invoke(part, groups=piece.length)},
        sizes={"groups": groups, major: weight.shape[0] // groups, minor: weight.shape[1]},
    )


def _is_local(call: Call, dim: int) -> bool:
    """Whether each position along `dim` maps to itself alone, as in a 1x1 convolution."""
    padding = () if isinstance(call["padding"], str) else call["padding"]
    steps, borders = _each(call["stride"]), _each(padding) + _each(call.get("output_padding", ()))
    return call["weight"].shape[dim] == 1 and set(steps) <= {1} and not any(borders)


def _each(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value)


def _resample(call: Call, rank: int) -> Dimensions:
    return alike(call, every(call[0], but=range(-rank, 0)))


_RESAMPLERS = {
    1: "upsample_linear1d",
    2: "upsample_bilinear2d upsample_bicubic2d max_pool2d_with_indices _adaptive_avg_pool2d",
    3: "upsample_trilinear3d pixel_shuffle pixel_unshuffle",
}
_AT_EVERY_RANK = "max_pool avg_pool adaptive_avg_pool adaptive_max_pool upsample_nearest"

for _rank, _names in _RESAMPLERS.items():
    _regular = (f"{name}{_rank}d" for name in aten(_AT_EVERY_RANK))
    DIMENSIONS.add(functools.partial(_resample, rank=_rank), *aten(_names), *_regular)
