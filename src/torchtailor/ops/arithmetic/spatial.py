"""Pooling, resampling and torchvision's operators on regions."""

import functools
import math

from torch import Tensor

from torchtailor.ops.arithmetic.convolution import BILINEAR
from torchtailor.ops.arithmetic.formulas import elements, output_elements, per_input, per_output, rule
from torchtailor.ops.call import Call
from torchtailor.ops.registry import Formula


def _windows(dims: int, *, backward: bool = False) -> Formula:
    """One FLOP for each element of each window. A kernel size of one number stands for all dimensions."""

    def formula(call: Call) -> int:
        kernel = call["kernel_size"]
        window = kernel[0] ** dims if len(kernel) == 1 else math.prod(kernel)
        return int(window * (elements(call[0]) if backward else output_elements(call)))

    return formula


def _larger_side(call: Call) -> int:
    return max(elements(call[0]), output_elements(call))


rule("pooling", "avg_pool1d quantized_max_pool1d", _windows(1))
rule("pooling", "max_pool1d", _windows(1), library="quantized")
rule("pooling", "max_pool2d", _windows(2), library="quantized")
for _dims in (2, 3):
    _max = f"max_pool{_dims}d"
    rule("pooling", f"avg_pool{_dims}d {_max}_with_indices fractional_{_max}", _windows(_dims))
    rule("pooling", f"mkldnn_{_max} quantized_{_max}", _windows(_dims))
    rule("pooling", f"avg_pool{_dims}d_backward", _windows(_dims, backward=True))
    rule("pooling", f"{_max}_with_indices_backward fractional_{_max}_backward", per_input(1))
    rule("pooling", f"mkldnn_{_max}_backward adaptive_{_max}_backward", per_input(1))
rule("pooling", "max_pool2d_backward", per_input(1))
rule(
    "pooling",
    """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d
    adaptive_max_pool2d adaptive_max_pool3d mkldnn_adaptive_avg_pool2d mkldnn_adaptive_avg_pool2d_backward
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward""",
    _larger_side,
)

# The values that one output is a weighted sum of.
_TAPS = {"linear1d": 2, "bilinear2d": 4, "trilinear3d": 8, "bicubic2d": 16}
for _mode, _taps in _TAPS.items():
    rule("pooling", f"upsample_{_mode}", per_output(2 * _taps))
    rule("pooling", f"upsample_{_mode}_backward", per_input(2 * _taps))
for _dims in (1, 2, 3):
    for _name in (f"upsample_nearest{_dims}d", f"_upsample_nearest_exact{_dims}d"):
        rule("pooling", _name)
        rule("pooling", f"{_name}_backward", per_input(1))


def _antialiased(taps: int) -> Formula:
    """Shrinking widens the filter in proportion."""
    return lambda call: 2 * taps * _larger_side(call)


for _mode, _taps in {"bilinear2d": 4, "bicubic2d": 16, "lanczos2d": 36}.items():
    rule("pooling", f"_upsample_{_mode}_aa _upsample_{_mode}_aa_backward", _antialiased(_taps))


def _grid_sample(call: Call, sampled: Tensor) -> int:
    linear, nearest, cubic = 2, 0, 4
    taps = (linear, nearest, cubic)[call.get("interpolation_mode", 0)] ** (sampled.dim() - 2)
    return int(2 * taps * sampled.numel())


rule(
    "indexing",
    "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler _grid_sampler_2d_cpu_fallback",
    lambda call: _grid_sample(call, call.result),
)
rule(
    "indexing",
    """grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler_backward
    _grid_sampler_2d_cpu_fallback_backward""",
    lambda call: 2 * _grid_sample(call, call["grad_output"]),
)

# A product of homogeneous coordinates with a matrix; autograd spells its backward with `bmm`.
rule(
    "matmul",
    "affine_grid_generator cudnn_affine_grid_generator",
    macs=lambda call: output_elements(call) * call["theta"].shape[-1],
)
rule("matmul", "cudnn_affine_grid_generator_backward", macs=per_input(3))


def _samples_per_bin(call: Call) -> int:
    """Without a ratio the number follows each region's size, which is a value: take two a side."""
    return int(call["sampling_ratio"] if call["sampling_ratio"] > 0 else 2) ** 2


def _box_pairs(call: Call) -> int:
    return len(call[0]) * (len(call[0]) - 1) // 2


_OVERLAP = 12
"""FLOPs for two boxes' intersection over union."""

_vision_rule = functools.partial(rule, library="torchvision")
_vision_rule(
    "pooling",
    "roi_align ps_roi_align",
    lambda call: BILINEAR * _samples_per_bin(call) * output_elements(call),
)
_vision_rule(
    "pooling",
    "_roi_align_backward _ps_roi_align_backward",
    lambda call: BILINEAR * _samples_per_bin(call) * elements(call[0]),
)
_vision_rule("pooling", "roi_pool ps_roi_pool", per_output(4))
_vision_rule("pooling", "_roi_pool_backward _ps_roi_pool_backward", per_input(1))
_vision_rule("sorting", "nms", lambda call: _OVERLAP * _box_pairs(call))
