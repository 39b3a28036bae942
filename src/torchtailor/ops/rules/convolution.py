"""Rules for convolutions, timed as cuDNN and oneDNN run them.

Every tap of the filter counts, those that fall on padding included.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtailor._torch.schema import op_name
from torchtailor.hardware.roofline import Kernel, kernel_time
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.halo import Halo, Stencil, Tile, per_dimension
from torchtailor.ops.dimensions.rule import Dimensions, added_once, invoke
from torchtailor.ops.formulas import bias_flops, elements, needs_grad, output_elements, per_output
from torchtailor.ops.kernels.cpu.conv_problem import SMALL_INPUT, describe
from torchtailor.ops.registry import rule
from torchtailor.ops.rules.matmul import on_tensor_cores, precision_of, tiled_flops, unaligned_steps
from torchtailor.ops.rules.spatial import BILINEAR
from torchtailor.ops.work import Job, footprint, is_channels_last, is_dense, padded

# Arithmetic.


def convolution_macs(source: Tensor, weight: Tensor, output: Tensor, *, transposed: bool) -> int:
    """Count MACs. The weight's first dimension is the output's channels, or if `transposed` the input's."""
    return (source if transposed else output).numel() * math.prod(weight.shape[1:])


def _forward_macs(call: Call) -> int:
    return convolution_macs(call[0], call["weight"], call.result, transposed=call.get("transposed", False))


def _transposed_macs(call: Call) -> int:
    return convolution_macs(call[0], call["weight"], call.result, transposed=True)


def _backward_macs(call: Call) -> int:
    """The input's gradient and the weight's each take the products of the forward pass."""
    transposed = call.get("transposed", False)
    each = convolution_macs(call[1], call["weight"], call["grad_output"], transposed=transposed)
    return each * int(sum(call.get("output_mask", (True, True))[:2]))


def _bias_backward_flops(call: Call) -> int:
    return elements(call["grad_output"]) if call.get("output_mask", (True,) * 3)[2] else 0


def _deformed_samples(call: Call) -> int:
    """Count a deformable convolution's interpolations: one for each input channel, tap and position."""
    return int(call["offset"].numel() // (2 * call["offset_groups"]) * call["input"].shape[1])


def _deformed_backward_macs(call: Call) -> int:
    each = convolution_macs(call["input"], call["weight"], call["grad"], transposed=False)
    return each * (
        needs_grad(call, call["input"], call["offset"], call["mask"]) + needs_grad(call, call["weight"])
    )


# Time.

# Tensor cores take channels in eights, and the kernels walk them in blocks.
_CHANNELS, _CHANNEL_BLOCK = 8, 64
# Addressing one output of a depthwise convolution costs as much as this many taps.
_TUNED_START, _PLAIN_START = 5, 12
# Starting a row of a channels-first image costs as much as this many more pixels.
_ROW_START = 12
# Describing a convolution to oneDNN takes as long as this many launches.
_ONEDNN_START = 25
_LANES = {"AVX512": 16, "AVX2": 8}


@dataclass(frozen=True)
class _Operands:
    """A convolution's tensors. `wide` is the input and `narrow` the output; a transposed one swaps them."""

    wide: Tensor
    weight: Tensor
    narrow: Tensor
    groups: int
    stride: int
    dilated: bool

    @property
    def taps(self) -> int:
        return self.weight.shape[2:].numel()

    @property
    def positions(self) -> int:
        return self.narrow.numel() // len(self.weight)

    @property
    def macs(self) -> int:
        return self.positions * self.weight.numel()

    @property
    def traffic(self) -> int:
        return footprint(self.wide) + footprint(self.weight) + footprint(self.narrow)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[1] == 1

    @property
    def is_channels_last(self) -> bool:
        return is_channels_last(self.wide) or is_channels_last(self.weight)

    @property
    def is_matmul(self) -> bool:
        return self.taps == self.stride == self.groups == 1


def _convolution_time(job: Job) -> list[Kernel]:
    call = job.call
    source, result = call["input"], call["grad_output"] if job.is_backward else call.result
    wide, narrow = (result, source) if call["transposed"] else (source, result)
    shape = _Operands(
        wide, call["weight"], narrow, call["groups"], math.prod(call["stride"]), max(call["dilation"]) > 1
    )
    one_pass = _on_gpu(shape, job) if job.on_gpu else _on_cpu(shape, job)
    recopies = [_recopy(source)] * (not is_dense(source))
    if not job.is_backward:
        adds_bias = job.on_gpu and call["bias"] is not None and one_pass[0].kind != "plain depthwise"
        return [*one_pass, *recopies, *[_recopy(result)] * adds_bias]
    for_input, for_weight, for_bias = call["output_mask"]
    sums_bias = [Kernel("reduction", footprint(result), 2 * result.numel())] * for_bias
    return [*one_pass * (for_input + for_weight), *recopies, *sums_bias]


def _recopy(tensor: Tensor) -> Kernel:
    return Kernel("strided", 2 * footprint(tensor), tensor.numel())


def _relayout(tensor: Tensor, channels: int) -> Kernel:
    """The kernel that converts a tensor to or from channels-last order, padded there to `channels`."""
    growth = channels / tensor.shape[1]
    steps = tensor.numel() * padded(channels, 32) / tensor.shape[1]
    return Kernel("layout", footprint(tensor) * (1 + growth), steps)


def _on_gpu(shape: _Operands, job: Job) -> list[Kernel]:
    """The kernels of one pass (forward, or one gradient) by the fastest of cuDNN's algorithms."""
    precision = precision_of(shape.weight.dtype, job.device, "conv")
    if shape.is_depthwise:
        return [_depthwise(shape, job)]
    flops = 2.0 * shape.macs
    direct = [Kernel("direct convolution", shape.traffic, flops, flops)]
    few_channels = shape.weight.shape[1] < _CHANNELS
    if not on_tensor_cores(precision, job.device):
        return direct if few_channels else [Kernel("scalar matmul", shape.traffic, flops, flops, precision)]
    choices = [_implicit_matmul(shape, precision, job), *[direct] * few_channels]
    if shape.is_matmul and not shape.is_channels_last:
        choices.append([_matmul_by_image(shape, precision, job)])
    return min(choices, key=lambda kernels: sum(kernel_time(each, job.device).seconds for each in kernels))


def _implicit_matmul(shape: _Operands, precision: str, job: Job) -> list[Kernel]:
    """The kernels of a pass on tensor cores, which need channels-last tensors or conversions to them."""
    outputs, inputs = len(shape.weight) // shape.groups, shape.weight.shape[1]
    depth = shape.taps * padded(inputs, 16 if shape.groups > 1 else 4)
    flops = tiled_flops(shape.groups, shape.positions, outputs, depth, job.device)
    walked = padded(inputs, _CHANNEL_BLOCK) if inputs > _CHANNELS or shape.groups > 1 else 16
    blocks = padded(len(shape.weight), _CHANNEL_BLOCK)
    steps = 2.0 * shape.positions * blocks * (shape.taps * walked + _CHANNEL_BLOCK)
    if inputs > _CHANNELS and (inputs % _CHANNELS or outputs % _CHANNELS):
        steps *= 2
    kernels = [Kernel("convolution", shape.traffic, steps, flops, precision)]
    for tensor in (shape.wide, shape.narrow):
        if not shape.is_channels_last or tensor.shape[1] % _CHANNELS:
            kernels.append(_relayout(tensor, padded(tensor.shape[1], _CHANNELS)))
    if not shape.is_channels_last and shape.taps > 1:
        kernels.append(Kernel("layout", 2 * footprint(shape.weight), shape.weight.numel()))
    return kernels


def _matmul_by_image(shape: _Operands, precision: str, job: Job) -> Kernel:
    """A 1x1 convolution needs no conversion if each image is multiplied by the weight on its own."""
    (outputs, inputs), images = shape.weight.shape[:2], len(shape.narrow)
    pixels = shape.positions // images
    if pixels == 1:
        images, pixels = 1, padded(images, _CHANNELS)
    flops = tiled_flops(images, pixels, outputs, inputs, job.device)
    if pixels % _CHANNELS == inputs % _CHANNELS == 0:
        return Kernel("matmul", shape.traffic, shape.narrow.numel(), flops, precision)
    steps = images * unaligned_steps(pixels, outputs, inputs, one_by_one=bool(pixels % 2 or inputs % 2))
    return Kernel("unaligned matmul", shape.traffic, steps, flops, precision)


def _depthwise(shape: _Operands, job: Job) -> Kernel:
    """Time a depthwise pass on a GPU. cuDNN's kernels serve channels-last, and 16 bits at stride 1."""
    outputs = shape.narrow.numel()
    if shape.is_channels_last:
        return Kernel("depthwise", shape.traffic, outputs * (shape.taps + _TUNED_START), 2.0 * shape.macs)
    if _has_tuned_kernel(shape):
        steps = outputs * (shape.taps + _TUNED_START) * (1 + _ROW_START / shape.narrow.shape[-1])
        return Kernel("depthwise", shape.traffic, steps, 2.0 * shape.macs)
    # Backward visits every position of the input, whatever the stride.
    visited = shape.wide.numel() if job.is_backward else outputs
    return Kernel("plain depthwise", shape.traffic, visited * (shape.taps + _PLAIN_START), 2.0 * shape.macs)


def _has_tuned_kernel(shape: _Operands) -> bool:
    """Whether torch hands a channels-first depthwise convolution to cuDNN."""
    if shape.weight.element_size() != 2 or shape.stride > 1 or shape.dilated or shape.groups < 32:
        return False
    filters = shape.weight.shape[2:]
    return len(filters) == 1 or (filters in ((1, 1), (3, 3), (5, 5)) and shape.wide.shape[-1] >= 7)


def _on_cpu(shape: _Operands, job: Job) -> list[Kernel]:
    """The kernels of one pass in oneDNN, which copies operands into a blocked layout unless channels-last."""
    precision, flops = precision_of(shape.weight.dtype, job.device), 2.0 * shape.macs
    activations, weights = shape.wide.numel() + shape.narrow.numel(), shape.weight.numel()
    if shape.is_matmul and job.device.multiprocessors == 1 and (images := len(shape.wide)) < 16:
        # torch multiplies each image by the weight itself.
        return [Kernel("matmul", shape.traffic, activations + images * weights, flops, precision)]
    copied = 2 * weights + (0 if shape.is_channels_last else activations)
    if not shape.is_depthwise:
        return _blocked(shape, job, precision) if describe(job.call).onednn else _unfolded(shape, precision)
    if job.is_backward and job.call["output_mask"][1] and shape.weight.shape[-1] > 3:
        return [Kernel("plain depthwise", shape.traffic, shape.macs, flops, precision, _ONEDNN_START)]
    return [Kernel("depthwise", shape.traffic, copied + shape.macs / 8, flops, precision, _ONEDNN_START)]


def _blocked(shape: _Operands, job: Job, precision: str) -> list[Kernel]:
    """oneDNN computes whole vectors of channels, however few there are, and reorders before and after."""
    lanes = _LANES.get(torch.backends.cpu.get_cpu_capability(), min(_LANES.values()))
    channels = len(shape.weight) // shape.groups
    growth = padded(channels, lanes) / channels if shape.groups == 1 else 1
    flops, weights = 2.0 * shape.macs * growth, shape.weight.numel()
    kernels = [Kernel("convolution", shape.traffic, 2 * weights, flops, precision, _ONEDNN_START)]
    reordered = shape.wide.numel() + shape.narrow.numel() * growth
    return kernels + [Kernel("convolution", 0, reordered, launches=0)] * (not shape.is_channels_last)


def _unfolded(shape: _Operands, precision: str) -> list[Kernel]:
    """torch's own kernel copies out every patch, and multiplies them by the weight."""
    patches = shape.positions * shape.groups * shape.weight.shape[1:].numel()
    moved = patches * shape.weight.element_size()
    product = Kernel("matmul", shape.traffic + moved, shape.narrow.numel(), 2.0 * shape.macs, precision)
    return [product, Kernel("shuffle", moved, patches)]


# Dimensions.


def _convolution_dimensions(call: Call) -> Dimensions:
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
        stencil=functools.partial(_transposed_stencil if transposed else _convolution_stencil, call),
    )


def _geometry(call: Call, dim: int) -> tuple[int, int, tuple[int, int]]:
    """Return the stride along a dimension, the rows that the filter spans, and the padding at each end."""
    rank, padding = call["weight"].ndim - 2, call["padding"]
    span = (call["weight"].shape[dim] - 1) * per_dimension(call["dilation"], rank)[dim] + 1
    if isinstance(padding, str):
        ends = ((span - 1) // 2, span // 2) if padding == "same" else (0, 0)
    else:
        ends = (per_dimension(padding, rank)[dim],) * 2
    return per_dimension(call["stride"], rank)[dim], span, ends


def _convolution_stencil(call: Call, dim: int) -> Stencil | None:
    rank = call["weight"].ndim - 2
    if dim < -rank:
        return None
    stride, span, (before, _) = _geometry(call, dim)
    halo = Halo(stride, -before, span - 1 - before)
    ends = [(0, 0) if other == dim else _geometry(call, other)[2] for other in range(-rank, 0)]
    # "same" pads one more at the far end of an even filter.
    uneven = [width for near, far in reversed(ends) for width in (0, far - near)]
    # `conv2d` and its like have one overload for "same" and one for numbers.
    op = call.op.overloadpacket.default

    def convolve(part: Call, source: Tensor, rows: Tile) -> Any:
        source = torch.constant_pad_nd(source, uneven) if any(uneven) else source
        return invoke(Call(op, (source, *part.args[1:]), part.kwargs), padding=[near for near, _ in ends])

    return Stencil(halo, functools.partial(_convolve_tile, halo, convolve))


def _transposed_stencil(call: Call, dim: int) -> Stencil | None:
    rank = call["weight"].ndim - 2
    if dim < -rank:
        return None
    stride, span, (before, _) = _geometry(call, dim)
    halo = Halo(1, before - max(span - stride, 0), before, stride)

    def convolve(part: Call, source: Tensor, rows: Tile) -> Any:
        first = rows.offset * stride - before
        short = max(rows.stop - first - (source.shape[dim] - 1) * stride - span, 0)
        padding = rows.replacing(part["padding"], rank, 0)
        extra = rows.replacing(part["output_padding"], rank, short)
        return rows.cropped(invoke(part, input=source, padding=padding, output_padding=extra), first)

    return Stencil(halo, functools.partial(_convolve_tile, halo, convolve))


def _convolve_tile(
    halo: Halo, convolve: Callable[[Call, Tensor, Tile], Tensor], call: Call, tile: Tile
) -> Tensor:
    """Pad a tile with zeros where it meets an edge, and `convolve` it without padding along the cut."""

    def window(start: int, length: int) -> tuple[Tensor, Tile]:
        low, high = map(int, halo.reach(start, start + length))
        return tile.padded(call[0], low, high), Tile(tile.dim, start, start + length, low)

    if not is_too_thin(call):
        return convolve(call, *window(tile.start, tile.length))
    half = math.ceil(tile.length / 2 / halo.per) * halo.per
    first, rows = window(tile.start, half)
    pair = torch.cat([first, window(tile.start + half, half)[0]])
    del first
    return tile.cropped(torch.cat(convolve(call, pair, rows).split(1), tile.dim), tile.start)


def is_too_thin(call: Call) -> bool:
    """Whether a slab of a volume had better run as a batch of its two halves.

    Alone, torch would unfold it in place of calling oneDNN, at 27 times its memory and four times the time.
    """
    source, weight = call[0], call["weight"]
    is_one_volume = source.ndim == weight.ndim == 5 and len(source) == 1 and call["groups"] == 1
    is_on_cpu = call.backend == "cpu" and not source.is_cuda and source.dtype == torch.float32
    is_small = source.shape[:4].numel() <= SMALL_INPUT
    return bool(is_one_volume and is_on_cpu and is_small and weight.shape[3:] != (1, 1))


def _is_local(call: Call, dim: int) -> bool:
    """Whether each position along `dim` maps to itself alone, as in a 1x1 convolution."""
    padding = () if isinstance(call["padding"], str) else call["padding"]
    steps, borders = _each(call["stride"]), _each(padding) + _each(call.get("output_padding", ()))
    return call["weight"].shape[dim] == 1 and set(steps) <= {1} and not any(borders)


def _each(value: Any) -> list[int]:
    return [value] if isinstance(value, int) else list(value)


rule(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    dimensions=_convolution_dimensions,
)
rule(
    "convolution",
    "convolution",
    bias_flops,
    macs=_forward_macs,
    time=_convolution_time,
    dimensions=_convolution_dimensions,
)
rule("_convolution", "convolution", bias_flops, macs=_forward_macs, time=_convolution_time)
rule("convolution_backward", "convolution", _bias_backward_flops, macs=_backward_macs, time=_convolution_time)
rule(
    """convolution_overrideable cudnn_convolution mkldnn_convolution miopen_convolution
    miopen_depthwise_convolution _mps_convolution _nnpack_spatial_convolution _conv_depthwise2d
    conv_depthwise3d _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d""",
    "convolution",
    bias_flops,
    macs=_forward_macs,
)
rule(
    """cudnn_convolution_transpose miopen_convolution_transpose _mps_convolution_transpose
    slow_conv_transpose2d slow_conv_transpose3d""",
    "convolution",
    bias_flops,
    macs=_transposed_macs,
)
rule(
    "convolution_backward_overrideable _slow_conv2d_backward",
    "convolution",
    _bias_backward_flops,
    macs=_backward_macs,
)
rule("cudnn_convolution_relu miopen_convolution_relu", "convolution", per_output(2), macs=_forward_macs)
rule(
    "cudnn_convolution_add_relu miopen_convolution_add_relu", "convolution", per_output(3), macs=_forward_macs
)
rule(
    "conv_tbc",
    "convolution",
    bias_flops,
    macs=lambda call: output_elements(call) * math.prod(call["weight"].shape[:2]),
)
rule(
    "deform_conv2d",
    "convolution",
    lambda call: BILINEAR * _deformed_samples(call) + bias_flops(call),
    macs=_forward_macs,
    library="torchvision",
)
rule(
    "_deform_conv2d_backward",
    "convolution",
    lambda call: 2 * BILINEAR * _deformed_samples(call),
    macs=_deformed_backward_macs,
    library="torchvision",
)
