"""Convolutions through cuDNN.

cuDNN picks an engine by heuristics that are not published, so this is what it usually picks: tensor cores,
which read channels last and in multiples of 16 bytes. Other tensors are converted in the workspace.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import (
    CONTIGUOUS,
    FLOAT,
    channels_last,
    copied,
    is_16_bit,
    layout_of,
    nbytes,
    new,
    round_up,
)
from torchtailor.ops.kernels.cuda.reductions import staging
from torchtailor.ops.kernels.cuda.rules import cpu_rule, gpu_of, outputs, workspace
from torchtailor.ops.registry import OUTPUTS

_ALIGNMENT = 16
_FEW_CHANNELS = 4
_SMALL_KERNEL = 4
"""Images have engines of their own, which read them in place if the kernel is small."""
_MOST_SUMS_BY_SAMPLE = 32 * 2**20
_MOST_PARTIAL_SUMS = 7 * 2**20
"""A weight's gradient is summed in slices of the batch, about one tile for each multiprocessor."""


def _layout(call: Call) -> torch.memory_format:
    data, weight = call["input"], call["weight"]
    is_last = data.dtype != torch.float64 and {layout_of(data), layout_of(weight)} != {CONTIGUOUS}
    return channels_last(data.dim()) if is_last and torch.backends.cudnn.enabled else CONTIGUOUS


@outputs("aten.convolution.default")
def _result(call: Call) -> Tensor:
    result = cpu_rule(OUTPUTS, call)  # for its shape, and its checks
    return new(result.shape, result.dtype, _layout(call))


@outputs("aten.convolution_backward.default")
def _gradients(call: Call) -> tuple[Tensor | None, ...]:
    data, weight, wanted = call["input"], call["weight"], call["output_mask"]
    return (
        new(data.shape, data.dtype, _layout(call)) if wanted[0] else None,
        new(weight.shape, weight.dtype, _layout(call)) if wanted[1] else None,
        new(call["grad_output"].shape[1:2], weight.dtype) if wanted[2] else None,
    )


@dataclass(frozen=True)
class _Problem:
    call: Call
    data: Tensor
    weight: Tensor
    result: Tensor

    @property
    def is_channels_last(self) -> bool:
        return _layout(self.call) != CONTIGUOUS

    @property
    def uses_tensor_cores(self) -> bool:
        is_depthwise = 1 < self.call["groups"] == self.data.shape[1]
        has_tf32 = gpu_of(self.call).capability >= (8, 0) and _allows_tf32()
        is_fast_dtype = is_16_bit(self.data) or (self.data.dtype == torch.float32 and has_tf32)
        return is_fast_dtype and not is_depthwise and torch.backends.cudnn.enabled

    @property
    def is_matrix_product(self) -> bool:
        """It goes to cuBLAS in either layout, unless its planes have an odd length."""
        call = self.call
        is_plain = call["groups"] == 1 and set(call["stride"]) == {1} and not any(call["padding"])
        plane = math.prod(self.data.shape[2:])
        is_aligned = self.is_channels_last or plane == 1 or plane % 2 == 0
        return is_plain and is_aligned and math.prod(self.weight.shape[2:]) == 1

    @property
    def reads_an_image(self) -> bool:
        return self.data.shape[1] <= _FEW_CHANNELS

    @property
    def is_patching(self) -> bool:
        return bool(self.call["stride"][0] == self.weight.shape[2] > 1)

    def converted(self, channels: int | None = None) -> int:
        """The tensors that are not as tensor cores read them, with each group's channels padded."""
        multiple = self.call["groups"] * (channels or _ALIGNMENT // self.data.element_size())
        total = 0 if self.is_channels_last else nbytes(self.weight)
        for tensor in (self.data, self.result):
            if tensor.numel() and (not self.is_channels_last or tensor.shape[1] % multiple):
                total += nbytes(tensor) // tensor.shape[1] * round_up(tensor.shape[1], multiple)
        return total

    def forward(self) -> int:
        if not self.uses_tensor_cores or self.is_matrix_product:
            return 0
        if self.reads_an_image:
            return 0 if self.weight.shape[2] <= _SMALL_KERNEL else self.converted(_FEW_CHANNELS)
        return self.converted()

    def data_gradient(self) -> int:
        is_direct = self.is_matrix_product or (self.reads_an_image and self.is_patching)
        return self.converted() if self.uses_tensor_cores and not is_direct else 0

    def weight_gradient(self) -> int:
        plane = math.prod(self.data.shape[2:]) * self.data.element_size()
        is_direct = self.reads_an_image and self.weight.shape[2] <= 3 and not is_16_bit(self.data)
        if is_direct or plane == self.data.element_size() or not self.uses_tensor_cores:
            return 0
        sums = self.weight.numel() * FLOAT
        by_sample = len(self.data) * sums
        is_batched = self.is_matrix_product and not self.is_channels_last and plane % _ALIGNMENT == 0
        if is_batched and by_sample <= _MOST_SUMS_BY_SAMPLE:
            return by_sample
        return self.converted() + (min(_MOST_PARTIAL_SUMS, 48 * sums) if sums < _MOST_PARTIAL_SUMS else 0)


def _allows_tf32() -> bool:
    return str(torch.backends.cudnn.conv.fp32_precision) == "tf32"  # type: ignore[attr-defined]


@workspace("aten.convolution.default")
def _forward(call: Call) -> int:
    problem, layout = _Problem(call, call["input"], call["weight"], call.result), _layout(call)
    return copied(problem.data, layout) + copied(problem.weight, layout) + problem.forward()


@workspace("aten.convolution_backward.default")
def _backward(call: Call) -> int:
    problem, layout = _Problem(call, call["input"], call["weight"], call["grad_output"]), _layout(call)
    for_data, for_weight, for_bias = call["output_mask"]
    gradient = problem.result
    bias_sums = staging(gradient, [0, *range(2, gradient.dim())], FLOAT, gpu_of(call))
    copies = sum(copied(tensor, layout) for tensor in (problem.data, problem.weight, gradient))
    engines = max(problem.data_gradient() * for_data, problem.weight_gradient() * for_weight)
    return int(max(copies + engines, bias_sums * for_bias))
