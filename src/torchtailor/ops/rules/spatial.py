"""Rules for pooling, resampling and torchvision's operators on regions."""

import functools
import math
from collections.abc import Callable

from torch import Tensor

from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.halo import Halo, Stencil, per_dimension
from torchtailor.ops.dimensions.rule import Dimensions, alike, every, invoke
from torchtailor.ops.formulas import elements, output_elements, per_input, per_output
from torchtailor.ops.registry import DimensionRule, Effect, Formula, rule
from torchtailor.ops.rules.resampling import interpolation_stencil
from torchtailor.ops.work import Job, footprint, is_channels_last, traffic, written

BILINEAR = 8
"""FLOPs to interpolate one value from four."""
# Finding a pooling window's place costs as much as this many taps.
_WINDOW_START = 9
# On a CPU, fetching an interpolation's source costs as much as this many copies.
_GATHER = 1.5


def pooling_time(job: Job) -> list[Kernel]:
    outputs = written(job.call)
    results = outputs[0].numel() if outputs else 0
    fill = footprint(outputs[0]) if outputs and job.is_backward else 0
    return [Kernel("pooling", traffic(job.call) + fill, job.other_flops + results * _WINDOW_START)]


def planes(rank: int, stencil: Callable[[Call, int], Stencil | None] | None = None) -> DimensionRule:
    """The rule of an op that mixes neighbours in its last `rank` dimensions. Only a `stencil` cuts those."""

    def dimensions(call: Call) -> Dimensions:
        def along(dim: int) -> Stencil | None:
            return stencil(call, dim) if stencil and dim >= -rank else None

        return alike(call, every(call[0], but=range(-rank, 0)), stencil=along)

    return dimensions


def _pooled(rank: int) -> DimensionRule:
    """A tile is pooled with the op's own padding, and the rows that a false edge spoils are dropped."""

    def stencil(call: Call, dim: int) -> Stencil:
        kernel, stride, padding, dilation = (
            per_dimension(each, rank)[dim]
            for each in (
                call["kernel_size"],
                call["stride"] or call["kernel_size"],
                call["padding"] or 0,
                call.get("dilation") or 1,
            )
        )
        span = (kernel - 1) * dilation + 1
        overhangs = padding or (call.result.shape[dim] - 1) * stride + span > call[0].shape[dim]
        spoilt = math.ceil((span + padding) / stride) if overhangs else 0
        halo = Halo(stride, -spoilt * stride, span - 1)
        return Stencil(halo, lambda part, tile: tile.cropped(invoke(part), tile.offset // stride))

    return planes(rank, stencil)


def _interpolated(rank: int, taps: int) -> DimensionRule:
    return planes(rank, functools.partial(interpolation_stencil, taps=taps))


# Pooling.


def _window_flops(dims: int, *, backward: bool = False) -> Formula:
    """One FLOP for each element of each window. A kernel size of one number stands for all dimensions."""

    def formula(call: Call) -> int:
        kernel = call["kernel_size"]
        window = kernel[0] ** dims if len(kernel) == 1 else math.prod(kernel)
        return int(window * (elements(call[0]) if backward else output_elements(call)))

    return formula


def _larger_side(call: Call) -> int:
    return max(elements(call[0]), output_elements(call))


rule("avg_pool1d", "pooling", _window_flops(1), dimensions=_pooled(1))
rule("adaptive_avg_pool1d", "pooling", _larger_side, dimensions=planes(1))
rule("max_pool1d", dimensions=_pooled(1))
rule("adaptive_max_pool1d", dimensions=planes(1))
rule("quantized_max_pool1d", "pooling", _window_flops(1))
for _rank in (2, 3):
    _max, _average, _planes = f"max_pool{_rank}d", f"avg_pool{_rank}d", planes(_rank)
    rule(_max, dimensions=_pooled(_rank))
    rule(_average, "pooling", _window_flops(_rank), dimensions=_pooled(_rank))
    rule(f"fractional_{_max} mkldnn_{_max} quantized_{_max}", "pooling", _window_flops(_rank))
    rule(f"adaptive_{_average} adaptive_{_max}", "pooling", _larger_side, dimensions=_planes)
    rule(f"{_average}_backward", "pooling", _window_flops(_rank, backward=True))
    rule(f"{_max}_with_indices_backward fractional_{_max}_backward", "pooling", per_input(1))
    rule(f"mkldnn_{_max}_backward adaptive_{_max}_backward", "pooling", per_input(1))
rule("max_pool2d_with_indices", "pooling", _window_flops(2), dimensions=planes(2))
rule("max_pool3d_with_indices", "pooling", _window_flops(3))
rule("max_pool2d_backward", "pooling", per_input(1))
rule("_adaptive_avg_pool2d", "pooling", _larger_side, dimensions=planes(2))
rule(
    """_adaptive_avg_pool3d mkldnn_adaptive_avg_pool2d mkldnn_adaptive_avg_pool2d_backward
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward""",
    "pooling",
    _larger_side,
)
rule("max_pool1d", "pooling", _window_flops(1), library="quantized")
rule("max_pool2d", "pooling", _window_flops(2), library="quantized")

# Resampling.


def _interpolation_time(job: Job) -> list[Kernel]:
    """On a GPU each pixel has one thread, which goes through all the batch and channels alone."""
    source = job.call[0]
    if not job.on_gpu:  # the rows' weights are worked out once
        steps = job.call.result.numel() * _GATHER + job.other_flops / 2
        return [Kernel("copy", traffic(job.call), steps)]
    if is_channels_last(source):
        return pooling_time(job)
    in_turn = source.shape[:2].numel() * job.device.multiprocessors
    return [*pooling_time(job), Kernel("serial", 0, in_turn, launches=0)]


def _nearest_time(job: Job) -> list[Kernel]:
    return pooling_time(job) if job.on_gpu else _interpolation_time(job)


def _antialiased_flops(taps: int) -> Formula:
    """Count an antialiased resize. Shrinking widens the filter, so the larger image sets the work."""
    return lambda call: 2 * taps * _larger_side(call)


def _grid_sample_flops(call: Call, sampled: Tensor) -> int:
    linear, nearest, cubic = 2, 0, 4
    taps = (linear, nearest, cubic)[call.get("interpolation_mode", 0)] ** (sampled.dim() - 2)
    return int(2 * taps * sampled.numel())


# For each mode: its rank, and how many values one output is a weighted sum of.
_INTERPOLATIONS = {"linear1d": (1, 2), "bilinear2d": (2, 4), "trilinear3d": (3, 8), "bicubic2d": (2, 16)}
for _mode, (_rank, _taps) in _INTERPOLATIONS.items():
    rule(
        f"upsample_{_mode}",
        "pooling",
        per_output(2 * _taps),
        time=_interpolation_time,
        dimensions=_interpolated(_rank, 4 if "cubic" in _mode else 2),
    )
    rule(f"upsample_{_mode}_backward", "pooling", per_input(2 * _taps))
for _rank in (1, 2, 3):
    _nearest, _exact = f"upsample_nearest{_rank}d", f"_upsample_nearest_exact{_rank}d"
    rule(f"{_nearest} {_exact}", "pooling", time=_nearest_time, dimensions=_interpolated(_rank, 1))
    rule(f"{_nearest}_backward {_exact}_backward", "pooling", per_input(1))
for _mode, _taps in {"bilinear2d": 4, "bicubic2d": 16, "lanczos2d": 36}.items():
    rule(f"_upsample_{_mode}_aa _upsample_{_mode}_aa_backward", "pooling", _antialiased_flops(_taps))

rule(
    "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler _grid_sampler_2d_cpu_fallback",
    "indexing",
    lambda call: _grid_sample_flops(call, call.result),
)
rule(
    """grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler_backward
    _grid_sampler_2d_cpu_fallback_backward""",
    "indexing",
    lambda call: 2 * _grid_sample_flops(call, call["grad_output"]),
)
# A product of homogeneous coordinates with a matrix; autograd spells its backward with `bmm`.
rule(
    "affine_grid_generator cudnn_affine_grid_generator",
    "matmul",
    macs=lambda call: output_elements(call) * call["theta"].shape[-1],
)
rule("cudnn_affine_grid_generator_backward", "matmul", macs=per_input(3))

# torchvision's operators on regions.

_OVERLAP = 12
"""FLOPs for two boxes' intersection over union."""


def _samples_per_bin(call: Call) -> int:
    """Without a `sampling_ratio` the samples follow each region's size, which is data: assume 2 by 2."""
    return int(call["sampling_ratio"] if call["sampling_ratio"] > 0 else 2) ** 2


def _box_pairs(call: Call) -> int:
    return len(call[0]) * (len(call[0]) - 1) // 2


_vision_rule = functools.partial(rule, library="torchvision")
_vision_rule(
    "roi_align ps_roi_align",
    "pooling",
    lambda call: BILINEAR * _samples_per_bin(call) * output_elements(call),
)
_vision_rule(
    "_roi_align_backward _ps_roi_align_backward",
    "pooling",
    lambda call: BILINEAR * _samples_per_bin(call) * elements(call[0]),
)
_vision_rule("roi_pool ps_roi_pool", "pooling", per_output(4))
_vision_rule("_roi_pool_backward _ps_roi_pool_backward", "pooling", per_input(1))
_vision_rule("nms", "sorting", lambda call: _OVERLAP * _box_pairs(call), effects=Effect.READS_VALUES)
