"""Losses that have a kernel of their own. Each costs the same whatever its reduction."""

from torchtailor.ops.arithmetic.formulas import given, per_input, rule
from torchtailor.ops.arithmetic.reductions import SOFTMAX, SOFTMAX_BACKWARD
from torchtailor.ops.call import Call

_FORWARD_AND_BACKWARD_PER_ELEMENT = {
    "mse_loss": (3, 3),
    "smooth_l1_loss": (5, 4),
    "huber_loss": (5, 4),
    "soft_margin_loss": (5, 6),
    "binary_cross_entropy": (8, 5),
    "multi_margin_loss": (4, 4),
}
for _name, (_forward, _backward) in _FORWARD_AND_BACKWARD_PER_ELEMENT.items():
    rule("reduction", _name, per_input(_forward, "self"))
    rule("pointwise", f"{_name}_backward", per_input(_backward, "self"))

rule("reduction", "binary_cross_entropy_with_logits", per_input(6))
rule("reduction", "multilabel_margin_loss_forward multilabel_margin_loss_backward", per_input(4, "self"))
rule("indexing", "nll_loss_forward nll_loss2d_forward", per_input(2, "target"))
rule("indexing", "nll_loss_backward nll_loss2d_backward", per_input(2, "target"))


def _ctc(call: Call) -> int:
    """A log-sum of three paths, for each frame and each label or blank of the padded targets."""
    frames, sequences = call["log_probs"].shape[:2]
    return int(10 * frames * (2 * call["targets"].numel() + sequences))


rule("reduction", "_ctc_loss _cudnn_ctc_loss miopen_ctc_loss", _ctc)
rule("reduction", "_ctc_loss_backward", lambda call: 2 * _ctc(call))


def _logits(call: Call) -> int:
    return len(call["input"]) * len(call["linear_weight"])


def _gradients(call: Call) -> int:
    """The reduced form of `linear_cross_entropy` takes its gradients during the forward pass."""
    return sum(call.get(f"compute_{name}_grad", False) for name in ("input", "linear_weight"))


def _linear_cross_entropy(call: Call) -> int:
    return _logits(call) * (given(call, "linear_bias") + SOFTMAX + SOFTMAX_BACKWARD * bool(_gradients(call)))


rule(
    "matmul",
    "_linear_cross_entropy_batch_chunked _linear_cross_entropy_batch_chunked_no_reduction",
    _linear_cross_entropy,
    macs=lambda call: _logits(call) * call["input"].shape[-1] * (1 + _gradients(call)),
    library="torch_nn",
)
