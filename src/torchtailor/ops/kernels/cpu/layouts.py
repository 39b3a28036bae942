"""Ops whose meta kernel has the right shape but not the CPU kernel's strides.

Strides decide which later `reshape` or `contiguous` copies, so they change the peak.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import CONTIGUOUS, aten, layout_of, new, outputs


def _laid_out(choose: Callable[[Call], torch.memory_format], names: str) -> None:
    @outputs(*(f"{name}.default" for name in aten(names)))
    def _result(call: Call) -> Tensor:
        result = call.op(*call.args, **call.kwargs)
        return new(result.shape, result.dtype, choose(call))


def _of_batch(dimensions: int) -> Callable[[Call], torch.memory_format]:
    """A batch of images keeps its layout; an image without a batch has none to keep."""
    return lambda call: layout_of(call["self"]) if call["self"].dim() == dimensions else CONTIGUOUS


_laid_out(
    lambda call: CONTIGUOUS,
    """_softmax_backward_data _log_softmax_backward_data
    mse_loss_backward smooth_l1_loss_backward huber_loss_backward""",
)
_laid_out(
    _of_batch(4),
    """pixel_shuffle pixel_unshuffle max_unpool2d
    reflection_pad2d reflection_pad2d_backward replication_pad2d replication_pad2d_backward""",
)
_laid_out(
    _of_batch(5), "reflection_pad3d reflection_pad3d_backward replication_pad3d replication_pad3d_backward"
)
_laid_out(lambda call: layout_of(call["self"]) if call["dims"] else CONTIGUOUS, "roll")
