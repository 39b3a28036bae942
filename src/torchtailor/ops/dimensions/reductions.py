"""Reductions. A reduced dimension can be cut if partial results combine; the others pass through."""

from typing import Any

from torch import Tensor

from torchtailor._torch.schema import op_name
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.axis import Combiner
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, Label, Piece, aten, every, invoke

_COMBINERS: dict[str, Combiner] = {
    **dict.fromkeys(aten("sum nansum mean"), "sum"),
    **dict.fromkeys(aten("amax max any"), "max"),
    **dict.fromkeys(aten("amin min all"), "min"),
}
_REDUCTIONS = """
    sum nansum mean amax amin any all max.default min.default max.dim min.dim argmax argmin prod logsumexp
    var std var_mean std_mean linalg_vector_norm norm
"""


@DIMENSIONS.register(*aten(_REDUCTIONS))
def _reduction(call: Call) -> Dimensions:
    rank, dims = call[0].ndim, call.get("dim")
    if call.outputs[0].shape == call[0].shape:  # For some ops an empty list means no dimension, not all.
        return Dimensions()
    gone = [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]
    output = [label for label in every(call[0], but=gone) if label is not None or call.get("keepdim")]
    combiner = _COMBINERS.get(op_name(call.op)) if len(call.outputs) == 1 else None
    reduced: dict[Label, Combiner] = dict.fromkeys(gone, combiner) if combiner else {}
    runs: dict[Label, Any] = dict.fromkeys(gone, share_of_mean) if op_name(call.op) == "aten.mean" else {}
    return Dimensions({0: every(call[0])}, [output] * len(call.outputs), reduced, runs)


def share_of_mean(call: Call, piece: Piece) -> Tensor:
    mean: Tensor = invoke(call)
    return mean * (piece.length / piece.whole_length)
