"""Normalisation. Work done once a row or a channel is left out."""

from torchtailor.ops.arithmetic.formulas import elements, given, needs_grad, per_input, rule
from torchtailor.ops.call import Call
from torchtailor.ops.registry import Formula

STANDARDIZE = 5
"""FLOPs an element: sum, subtract, square, sum, scale."""
_WITH_KNOWN_STATISTICS = 2
_ROOT_MEAN_SQUARE = 3
_STANDARDIZE_BACKWARD = 8


def _forward(flops: int) -> Formula:
    return lambda call: elements(call[0]) * (flops + given(call, "weight", "bias"))


def _batch_norm(call: Call) -> int:
    return _forward(STANDARDIZE if call["training"] else _WITH_KNOWN_STATISTICS)(call)


def _backward(call: Call) -> int:
    """Kernels without an `output_mask` compute every gradient, wanted or not."""
    wanted = call.get("output_mask") or (
        needs_grad(call, call["input"]),
        *[needs_grad(call, call["weight"])] * 2,
    )
    through_statistics = call.get("train", call.get("update", True))
    costs = (_STANDARDIZE_BACKWARD if through_statistics else 2, 2, 1)
    return elements(call["input"]) * sum(cost for cost, want in zip(costs, wanted, strict=False) if want)


rule(
    "norm",
    "native_layer_norm native_group_norm _batch_norm_with_update _batch_norm_with_update_functional",
    _forward(STANDARDIZE),
)
rule("norm", "_fused_rms_norm", _forward(_ROOT_MEAN_SQUARE))
rule(
    "norm",
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional cudnn_batch_norm
    miopen_batch_norm""",
    _batch_norm,
)
rule(
    "norm",
    "_native_batch_norm_legit_no_training _batch_norm_no_update batch_norm_elemt quantized_batch_norm",
    _forward(_WITH_KNOWN_STATISTICS),
)
rule(
    "norm",
    """native_layer_norm_backward native_group_norm_backward _fused_rms_norm_backward batch_norm_backward
    native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward""",
    _backward,
)

# SyncBatchNorm runs the same arithmetic in stages.
rule("norm", "batch_norm_stats batch_norm_update_stats", per_input(STANDARDIZE - _WITH_KNOWN_STATISTICS))
rule("norm", "batch_norm_gather_stats batch_norm_gather_stats_with_counts", per_input(4, "mean"))
rule("norm", "batch_norm_backward_reduce", per_input(3))
rule("norm", "batch_norm_backward_elemt", per_input(_STANDARDIZE_BACKWARD))

rule("norm", "_weight_norm_interface", per_input(3))
rule("norm", "_weight_norm_interface_backward", per_input(5))
