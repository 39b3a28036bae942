"""Normalisation layers."""

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import new
from torchtailor.ops.registry import OUTPUTS


@OUTPUTS["cuda"].register("aten._fused_rms_norm.default")
def _rms_norm(call: Call) -> tuple[Tensor, Tensor]:
    data, normalised = call["input"], len(call["normalized_shape"])
    rows = (*data.shape[:-normalised], *[1] * normalised)
    return new(data.shape, data.dtype), new(rows, torch.promote_types(data.dtype, torch.float32))
