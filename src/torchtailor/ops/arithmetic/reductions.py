"""Reductions, scans, softmax and sorting. One that torch tags `reduction` costs 1 an input element."""

from torch import Tensor

from torchtailor.ops.arithmetic.formulas import elements, halvings, per_input, per_output, rule
from torchtailor.ops.call import Call
from torchtailor.ops.registry import Formula

SOFTMAX = 5
"""FLOPs an element: maximum, subtract, exp, sum, divide."""
SOFTMAX_BACKWARD = 4

_FLOPS_PER_INPUT = {
    1: """sum mean prod nansum max min amax amin argmax argmin all any _is_all_true _is_any_true count_nonzero
        cumsum cumprod cummax cummin _cummax_helper _cummin_helper segment_reduce _segment_reduce_backward
        _sparse_sum _sparse_sum_backward hash_tensor""",
    2: "aminmax _aminmax norm native_norm linalg_vector_norm linalg__powsum _foreach_powsum",
    3: "dist renorm",
    4: "var std var_mean std_mean logsumexp logcumsumexp _logcumsumexp",
    SOFTMAX: "softmax _softmax _safe_softmax log_softmax _log_softmax _nested_tensor_softmax_with_shape",
    SOFTMAX + 1: "_masked_softmax",
}
for _flops, _names in _FLOPS_PER_INPUT.items():
    rule("reduction", _names, per_input(_flops))

rule(
    "reduction",
    "_softmax_backward_data _log_softmax_backward_data _masked_softmax_backward",
    per_input(SOFTMAX_BACKWARD),
)
rule("reduction", "trace", lambda call: min(call[0].shape))


def _length(tensor: Tensor, dim: int | None) -> int:
    return tensor.numel() if dim is None or not tensor.dim() else tensor.shape[dim]


def _sort(call: Call) -> int:
    return elements(call[0]) * halvings(_length(call[0], call.get("dim")))


def _search(sorted_values: str) -> Formula:
    return lambda call: per_output(halvings(_length(call[sorted_values], -1) + 1))(call)


rule("sorting", "sort mode _unique _unique2 unique_dim", _sort)
rule("sorting", "topk", lambda call: elements(call[0]) * halvings(call["k"] + 1))
rule("sorting", "median nanmedian kthvalue multinomial", per_input(2))
rule("sorting", "unique_consecutive unique_dim_consecutive", per_input(1))
rule("sorting", "searchsorted", _search("sorted_sequence"))
rule("sorting", "bucketize", _search("boundaries"))
rule("sorting", "isin", lambda call: max(elements(call[0]), 1) * halvings(max(elements(call[1]), 1) + 1))
