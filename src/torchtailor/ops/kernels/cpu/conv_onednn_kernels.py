"""Which of oneDNN's kernels takes a convolution, and the sizes of the layouts that it wants.

oneDNN tries its kernels in order. The direct ones work on channels padded to whole vectors ("blocked"), the
batched-matmul ones on channels-last images, and the last resort unfolds patches from the tensors as they lie.
The conditions are those of its AVX2 kernels; with AVX-512 they are taken to hold with vectors twice as wide.
"""

from dataclasses import dataclass
from math import prod

import torch

from torchtailor.ops.kernels.cpu.conv_onednn_tiling import tile_bytes
from torchtailor.ops.kernels.cpu.conv_problem import Convolution
from torchtailor.ops.kernels.cpu.sizes import FLOAT, round_up

_NARROW_VECTOR = 8
_PAGE = 4096
_ALIGNMENT = 128


@dataclass(frozen=True)
class Kernel:
    """Bytes of each operand (or its gradient) in the kernel's layout; 0 where it uses torch's as it is."""

    input: int = 0
    weight: int = 0
    output: int = 0
    scratch: int = 0
    channels_last: bool = False


def forward_kernel(conv: Convolution) -> Kernel:
    if (conv.is_channels_last or (conv.is_depthwise and conv.is_3d)) and not (
        conv.is_depthwise and conv.is_dilated
    ):
        return _batched_matmul(conv, conv.group_out, conv.group_in)
    if conv.is_depthwise and not conv.is_3d:
        return _depthwise(conv) if conv.padding[-1] <= _vector() // 2 else _unfolding_forward(conv)
    if _is_one_by_one(conv):
        return _blocked(conv, scratch=_subsampled(conv))
    plain_input = conv.group_in < _vector()
    wide_kernel_fits = conv.kernel[-1] <= 7 or not any(conv.padding[-2:]) or max(conv.stride[-2:]) == 1
    if (
        _groups_fill_vectors(conv, plain_input)
        and _pads_within_kernel(conv)
        and (
            _vector() > _NARROW_VECTOR or (conv.padding[-1] <= min(3, conv.out_size[-1]) and wide_kernel_fits)
        )
    ):
        return _blocked(conv, plain_input)
    return _unfolding_forward(conv)


def data_kernel(conv: Convolution) -> Kernel:
    """For the gradient of the input."""
    if conv.is_depthwise and not (conv.is_dilated or conv.is_3d):
        return _depthwise(conv)
    if conv.is_strided and not conv.is_dilated and (conv.groups == 1 or conv.group_out > _vector()):
        return _batched_matmul(conv, conv.group_in, conv.group_out, _strided_buffers(conv))
    if conv.is_channels_last and not (conv.is_strided or conv.is_depthwise):
        return _batched_matmul(conv, conv.group_in, conv.group_out)
    strides_fit = len(set(conv.stride[-2:])) == 1 and not (conv.is_3d and conv.stride[0] > 1)
    if (
        (conv.is_channels_last or _groups_fill_vectors(conv))
        and _pads_within_kernel(conv)
        and strides_fit
        and not (conv.is_strided and conv.is_dilated)
    ):
        return _blocked(conv)
    return _unfolding_data(conv)


def weight_kernel(conv: Convolution) -> Kernel:
    """For the gradient of the weight."""
    if conv.is_depthwise and _depthwise_weight_fits(conv):
        return _depthwise(conv)
    if _is_one_by_one(conv):
        return _blocked(conv, scratch=_subsampled(conv))
    plain_input = conv.group_in == 3
    if (
        (conv.is_channels_last or _groups_fill_vectors(conv, plain_input))
        and _pads_within_kernel(conv)
        and not conv.is_dilated
        and conv.kernel[-1] < 14
        and all(width <= size for width, size in zip(conv.kernel[:-1], conv.in_size, strict=False))
        and not (conv.is_3d and conv.padding[0])
    ):
        return _blocked(conv, plain_input)
    return _unfolding_weight(conv)


def _vector() -> int:
    """The channels in a block."""
    return 2 * _NARROW_VECTOR if torch.backends.cpu.get_cpu_capability() == "AVX512" else _NARROW_VECTOR


def _groups_fill_vectors(conv: Convolution, plain_input: bool = False) -> bool:
    """Channels can be padded at the end, but not between groups."""
    return conv.groups == 1 or (
        conv.group_out % _NARROW_VECTOR == 0 and (plain_input or conv.group_in % _NARROW_VECTOR == 0)
    )


def _pads_within_kernel(conv: Convolution) -> bool:
    axes = zip(conv.padding, conv.kernel, conv.dilation, strict=True)
    return all(pad <= gap * (width - 1) for pad, width, gap in axes)


def _is_one_by_one(conv: Convolution) -> bool:
    axes = zip(conv.in_size, conv.out_size, conv.stride, strict=True)
    return (
        prod(conv.kernel) == 1
        and not any(conv.padding)
        and _groups_fill_vectors(conv)
        and all(size == made * step for size, made, step in axes)
        and not (conv.is_strided and (conv.is_3d or conv.groups > 1))
    )


def _depthwise_weight_fits(conv: Convolution) -> bool:
    return (
        not (conv.is_3d or conv.is_dilated)
        and conv.stride[1] <= conv.kernel[1] <= 3
        and all(pad <= width // 2 for pad, width in zip(conv.padding, conv.kernel, strict=True))
        and conv.in_size[0] >= conv.kernel[0] + -conv.padding[0] % conv.stride[0]
        and (conv.padding[0] <= 1 or conv.padding[0] % conv.stride[0] == 0)
    )


def _subsampled(conv: Convolution) -> int:
    """Each thread gathers the pixels that a strided 1x1 kernel reads."""
    image = round_up(conv.in_channels, _vector()) * prod(conv.out_size) * conv.dtype.itemsize
    return image * torch.get_num_threads() if conv.is_strided else 0


def _blocked(conv: Convolution, plain_input: bool = False, scratch: int = 0) -> Kernel:
    """`plain_input`: the first layer's few channels are read as they lie."""
    vector = _vector() if conv.groups == 1 else _NARROW_VECTOR
    taken = conv.group_in if plain_input else round_up(conv.group_in, vector)
    made = round_up(conv.group_out, vector) * conv.groups
    weight = conv.weight_bytes(taken * made)
    if conv.biased and made != conv.out_channels:
        scratch += made * conv.dtype.itemsize + _ALIGNMENT
    if conv.is_channels_last:
        return Kernel(weight=weight, scratch=scratch)
    image = 0 if plain_input else conv.input_bytes(taken * conv.groups)
    return Kernel(image, weight, conv.output_bytes(made), scratch)


def _depthwise(conv: Convolution) -> Kernel:
    channels = round_up(conv.groups, _vector())
    if conv.is_channels_last:
        return Kernel(weight=conv.weight_bytes(channels))
    return Kernel(conv.input_bytes(channels), conv.weight_bytes(channels), conv.output_bytes(channels))


def _batched_matmul(conv: Convolution, made: int, summed: int, buffers: int = 0) -> Kernel:
    """`made` and `summed` are the channels of a group that it writes and that it reduces over."""
    if conv.is_depthwise:
        weight, scratch = conv.weight_bytes(round_up(conv.groups, _vector())), 0
    else:
        weight = conv.weight_bytes(conv.groups * summed * round_up(made, _vector()))
        # Each thread also has a page of addresses.
        scratch = _PAGE + (_PAGE + buffers) * torch.get_num_threads()
    if conv.is_channels_last:
        return Kernel(weight=weight, scratch=scratch, channels_last=True)
    # An image of one channel or one pixel is channels-last already.
    image = conv.input_bytes() if conv.in_channels > 1 and prod(conv.in_size) > 1 else 0
    result = conv.output_bytes() if conv.out_channels > 1 and prod(conv.out_size) > 1 else 0
    return Kernel(image, weight, result, scratch, channels_last=True)


def _strided_buffers(conv: Convolution) -> int:
    """One thread's padded copy of an image's gradient, and its rows where the stride leaves a remainder."""
    axes = zip(conv.out_size, conv.kernel, conv.padding, conv.stride, strict=True)
    padded = prod(size + 2 * (max(0, width - 1 - pad) // step) for size, width, pad, step in axes)
    width, step = conv.in_size[-1], conv.stride[-1]
    rows = round_up(width, step) * step * conv.in_channels if width % step else 0
    elements = round_up(padded * conv.out_channels, _PAGE) + round_up(rows, _PAGE)
    return elements * conv.dtype.itemsize + 3 * _PAGE


def _columns(conv: Convolution) -> int:
    """The patches of one group of one image; in 3-D, of one slice of it."""
    if conv.is_pointwise:
        return 0
    return conv.group_in * prod(conv.kernel) * prod(conv.out_size[-2:]) * conv.dtype.itemsize


def _unfolding_forward(conv: Convolution) -> Kernel:
    tiled = not (conv.is_3d or conv.is_pointwise or conv.is_channels_last)
    columns = tile_bytes(conv, _vector()) if tiled else _columns(conv)
    return Kernel(scratch=columns * torch.get_num_threads())


def _unfolding_data(conv: Convolution) -> Kernel:
    scratch = _columns(conv)
    if conv.is_channels_last:
        # All slices are unfolded at once, and a group's gradient is summed apart.
        scratch = scratch * prod(conv.out_size[:-2]) + _group_image(conv) * (conv.groups > 1)
    return Kernel(scratch=scratch * (torch.get_num_threads() if conv.batch > 1 or conv.groups > 2 else 1))


def _group_image(conv: Convolution) -> int:
    return conv.input_bytes(conv.group_in) // conv.batch


def _unfolding_weight(conv: Convolution) -> Kernel:
    threads = torch.get_num_threads()
    if prod(conv.out_size[-2:]) // threads >= 256 or (conv.batch == 1 and conv.groups <= 2):
        threads = 1
    # oneDNN books one float of partial sums for each byte of the weight.
    partial_sums = FLOAT * conv.weight_bytes()
    transposed_image = _group_image(conv) if conv.is_channels_last else 0
    return Kernel(scratch=threads * (_columns(conv) + partial_sums + transposed_image))
