"""A convolution's geometry, and the library and layout that torch picks for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import torch
from torch import Tensor

from torchtailor._torch.cpu import onednn_supports
from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import CONTIGUOUS, channels_last, layout_of, require

# A single image of at most this many elements is not worth oneDNN's set-up.
SMALL_INPUT = 20480


@dataclass(frozen=True)
class Convolution:
    """Torch runs a 1-D convolution as a 2-D one of height 1, and so is it described here."""

    dtype: torch.dtype
    batch: int
    groups: int
    in_channels: int
    out_channels: int
    in_size: tuple[int, ...]
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    onednn: bool = False
    layout: torch.memory_format = CONTIGUOUS

    @property
    def group_in(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out(self) -> int:
        return self.out_channels // self.groups

    @property
    def is_3d(self) -> bool:
        return len(self.kernel) == 3

    @property
    def is_strided(self) -> bool:
        return max(self.stride) > 1

    @property
    def is_dilated(self) -> bool:
        return max(self.dilation) > 1

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a plain matrix product, with no patches to gather."""
        return prod(self.kernel) == 1 and not self.is_strided and not any(self.padding)

    @property
    def is_channels_last(self) -> bool:
        return self.layout != CONTIGUOUS

    def input_bytes(self) -> int:
        return self.batch * self.in_channels * prod(self.in_size) * self.dtype.itemsize

    def output_bytes(self) -> int:
        return self.batch * self.out_channels * prod(self.out_size) * self.dtype.itemsize

    def weight_bytes(self) -> int:
        return self.group_in * self.out_channels * prod(self.kernel) * self.dtype.itemsize


def describe(call: Call) -> Convolution:
    """Raises for the arguments that the real kernel rejects."""
    image, weight, groups, transposed = call["input"], call["weight"], call["groups"], call["transposed"]
    _check_operands(image, weight, call.get("bias"), groups, transposed)
    rank = image.dim() - 2
    stride, dilation = (_per_axis(call, name, rank, least=1) for name in ("stride", "dilation"))
    padding, extra = (_per_axis(call, name, rank, least=0) for name in ("padding", "output_padding"))
    in_size, kernel = ((1,) * (rank == 1) + tuple(tensor.shape[2:]) for tensor in (image, weight))
    out_size = tuple(
        (size - 1) * step - 2 * pad + gap * (width - 1) + more + 1
        if transposed
        else (size + 2 * pad - gap * (width - 1) - 1) // step + 1
        for size, width, step, pad, gap, more in zip(
            in_size, kernel, stride, padding, dilation, extra, strict=True
        )
    )
    require(
        min(out_size) > 0,
        f"a kernel of {list(weight.shape[2:])} leaves no output from an input of {list(image.shape[2:])}",
    )
    require(
        not transposed
        or all(more < max(step, gap) for more, step, gap in zip(extra, stride, dilation, strict=True)),
        "output padding must be smaller than either stride or dilation",
    )
    conv = Convolution(
        dtype=image.dtype,
        batch=image.shape[0],
        groups=groups,
        in_channels=image.shape[1],
        out_channels=weight.shape[1] * groups if transposed else weight.shape[0],
        in_size=in_size,
        out_size=out_size,
        kernel=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        transposed=transposed,
    )
    onednn = _uses_onednn(conv, extra)
    return replace(conv, onednn=onednn, layout=_layout(image, weight, onednn))


def _check_operands(
    image: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
) -> None:
    shapes = f"an input of {list(image.shape)} and a weight of {list(weight.shape)} in {groups} group(s)"
    require(3 <= weight.dim() == image.dim() <= 5, f"cannot convolve {shapes}")
    require(groups > 0 and weight.shape[0] % groups == 0, f"cannot convolve {shapes}")
    taken, made = weight.shape[1] * groups, weight.shape[0]
    if transposed:
        taken, made = made, taken
    require(image.shape[1] == taken, f"expected {taken} channels, but got {image.shape[1]}, with {shapes}")
    require(bias is None or bias.shape == (made,), f"expected a bias of {made} elements, with {shapes}")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            require(
                tensor.dtype == image.dtype, f"the input is {image.dtype} but the {name} is {tensor.dtype}"
            )


def _per_axis(call: Call, name: str, rank: int, least: int) -> tuple[int, ...]:
    values = tuple(call[name])
    require(len(values) in (1, rank), f"expected 1 or {rank} values of {name}, but got {list(values)}")
    require(min(values) >= least, f"{name} must be at least {least}, but got {list(values)}")
    return (least,) * (rank == 1) + values * (rank // len(values))


def _uses_onednn(conv: Convolution, output_padding: Sequence[int]) -> bool:
    if not onednn_supports(conv.dtype):
        return False
    if conv.transposed and any(more >= step for more, step in zip(output_padding, conv.stride, strict=True)):
        return False
    return suits_onednn(conv)


def suits_onednn(conv: Convolution) -> bool:
    """Whether torch thinks a convolution of this size worth handing to oneDNN."""
    if conv.dtype != torch.float32:
        return True
    face = conv.kernel[-2:]
    beats_matmul = (
        conv.is_strided
        or conv.is_dilated
        or conv.batch >= 16
        or face != (1, 1)
        or torch.get_num_threads() > 1
    )
    elements = conv.batch * conv.in_channels * prod(conv.in_size[:2])
    return beats_matmul and (conv.groups > 1 or min(face) > 3 or conv.batch > 1 or elements > SMALL_INPUT)


def _layout(image: Tensor, weight: Tensor, onednn: bool) -> torch.memory_format:
    if image.dim() == 3:
        # The input is made contiguous first, so only the weight has a say.
        return layout_of(weight.unsqueeze(2))
    wanted = channels_last(image.dim())
    return (
        wanted
        if (onednn or image.dim() == 4) and wanted in (layout_of(image), layout_of(weight))
        else CONTIGUOUS
    )
