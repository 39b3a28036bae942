"""Norms, softmax, losses, matrix products, pooling and padding."""

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import aten, copied, layout_of, nbytes, new
from torchtailor.ops.kernels.cuda.rules import as_on_cpu, needs_contiguous, outputs, workspace
from torchtailor.ops.registry import OUTPUTS, WORKSPACE

needs_contiguous("native_layer_norm _fused_rms_norm", "input")
needs_contiguous("native_layer_norm_backward _fused_rms_norm_backward", "input", "grad_out")
needs_contiguous("_softmax _log_softmax im2col reflection_pad1d reflection_pad2d reflection_pad3d", "self")
needs_contiguous("nll_loss_forward nll_loss2d_forward", "self", "target")
needs_contiguous("_log_softmax_backward_data", "grad_output", "output")

as_on_cpu(WORKSPACE, "_safe_softmax isinf _ctc_loss_backward soft_margin_loss_backward")
as_on_cpu(
    OUTPUTS,
    """native_layer_norm_backward.default _grouped_mm.default _ctc_loss_backward
    mse_loss.default smooth_l1_loss.default soft_margin_loss.default binary_cross_entropy.default
    multi_margin_loss_backward.default multilabel_margin_loss_backward.default""",
)


@outputs("aten._fused_rms_norm.default")
def _rms_norm(call: Call) -> tuple[Tensor, Tensor]:
    data, normalised = call["input"], len(call["normalized_shape"])
    rows = (*data.shape[:-normalised], *[1] * normalised)
    return new(data.shape, data.dtype), new(rows, torch.promote_types(data.dtype, torch.float32))


@outputs("aten.cudnn_batch_norm.default")
def _batch_norm(call: Call) -> tuple[Tensor, ...]:
    data, weight = call["input"], call["weight"]
    mean, inverse_deviation = (new((len(weight) * call["training"],), weight.dtype) for _ in range(2))
    return new(data.shape, data.dtype, layout_of(data)), mean, inverse_deviation, new((0,), torch.uint8)


@outputs("aten.cudnn_batch_norm_backward.default")
def _batch_norm_backward(call: Call) -> tuple[Tensor, ...]:
    data, weight = call["input"], call["weight"]
    return new(data.shape, data.dtype, layout_of(data)), *(new(weight.shape, weight.dtype) for _ in range(2))


@outputs("aten.log_sigmoid_forward.default")
def _log_sigmoid(call: Call) -> tuple[Tensor, Tensor]:
    """Only the CPU's kernel keeps a buffer for backward."""
    return torch.empty_like(call["self"]), new((0,), call["self"].dtype)


@workspace("aten._softmax_backward_data")
def _softmax_backward(call: Call) -> int:
    """The product of the gradient and the output is made whole first."""
    gradient = call["grad_output"]
    return nbytes(gradient) + copied(gradient) * (0 not in gradient.stride()) + copied(call["output"])


@workspace(*aten("mse_loss smooth_l1_loss huber_loss"))
def _distance(call: Call) -> int:
    return _elementwise(call) * bool(call["reduction"])


@workspace("aten.binary_cross_entropy_with_logits")
def _with_logits(call: Call) -> int:
    return _elementwise(call) * (1 + bool(call["reduction"]))


def _elementwise(call: Call) -> int:
    elements = torch.broadcast_shapes(call["self"].shape, call["target"].shape).numel()
    return int(elements * call.result.element_size())


@workspace(*aten("mm addmm addmm_ _addmm_activation bmm baddbmm baddbmm_"))
def _product(call: Call) -> int:
    """cuBLAS reads matrices by rows or by columns. Any other operand is copied, a whole batch at once."""
    first = 0 if call.get("mat1") is None and call.get("batch1") is None else 1
    return sum(copied(call[index]) for index in (first, first + 1) if not _has_rows_or_columns(call[index]))


def _has_rows_or_columns(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return (across == 1 and (down >= columns or rows == 1)) or (
        down == 1 and (across >= rows or columns == 1)
    )
