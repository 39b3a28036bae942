"""Convolutions. Every tap of the kernel counts, those that fall on padding included."""

import math

from torch import Tensor

from torchtailor.ops.arithmetic.formulas import (
    bias_flops,
    elements,
    needs_grad,
    output_elements,
    per_output,
    rule,
)
from torchtailor.ops.call import Call


def convolution_macs(source: Tensor, weight: Tensor, output: Tensor, *, transposed: bool) -> int:
    """A weight's first dimension is the output's channels, or the input's when it is transposed."""
    return (source if transposed else output).numel() * math.prod(weight.shape[1:])


def _forward(call: Call) -> int:
    return convolution_macs(call[0], call["weight"], call.result, transposed=call.get("transposed", False))


def _transposed(call: Call) -> int:
    return convolution_macs(call[0], call["weight"], call.result, transposed=True)


def _backward(call: Call) -> int:
    """The input's gradient and the weight's each take the products of the forward pass."""
    transposed = call.get("transposed", False)
    each = convolution_macs(call[1], call["weight"], call["grad_output"], transposed=transposed)
    return each * int(sum(call.get("output_mask", (True, True))[:2]))


def _bias_backward(call: Call) -> int:
    return elements(call["grad_output"]) if call.get("output_mask", (True,) * 3)[2] else 0


rule(
    "convolution",
    """convolution _convolution convolution_overrideable cudnn_convolution mkldnn_convolution
    miopen_convolution miopen_depthwise_convolution _mps_convolution _nnpack_spatial_convolution
    _conv_depthwise2d conv_depthwise3d _slow_conv2d_forward slow_conv3d_forward
    slow_conv_dilated2d slow_conv_dilated3d""",
    bias_flops,
    macs=_forward,
)
rule(
    "convolution",
    """cudnn_convolution_transpose miopen_convolution_transpose _mps_convolution_transpose
    slow_conv_transpose2d slow_conv_transpose3d""",
    bias_flops,
    macs=_transposed,
)
rule("convolution", "cudnn_convolution_relu miopen_convolution_relu", per_output(2), macs=_forward)
rule("convolution", "cudnn_convolution_add_relu miopen_convolution_add_relu", per_output(3), macs=_forward)
rule(
    "convolution",
    "convolution_backward convolution_backward_overrideable _slow_conv2d_backward",
    _bias_backward,
    macs=_backward,
)
rule(
    "convolution",
    "conv_tbc",
    bias_flops,
    macs=lambda call: output_elements(call) * math.prod(call["weight"].shape[:2]),
)

BILINEAR = 8
"""FLOPs to interpolate one value from four."""


def _deformed_samples(call: Call) -> int:
    """Each input channel is interpolated once for each tap and position; a tap's offset has two numbers."""
    return int(call["offset"].numel() // (2 * call["offset_groups"]) * call["input"].shape[1])


def _deformed_backward(call: Call) -> int:
    each = convolution_macs(call["input"], call["weight"], call["grad"], transposed=False)
    return each * (
        needs_grad(call, call["input"], call["offset"], call["mask"]) + needs_grad(call, call["weight"])
    )


rule(
    "convolution",
    "deform_conv2d",
    lambda call: BILINEAR * _deformed_samples(call) + bias_flops(call),
    macs=_forward,
    library="torchvision",
)
rule(
    "convolution",
    "_deform_conv2d_backward",
    lambda call: 2 * BILINEAR * _deformed_samples(call),
    macs=_deformed_backward,
    library="torchvision",
)
