"""Matrix products. Cutting a contracted dimension gives partial sums."""

from typing import Any

from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, Label, added_once, aten


def _matrices(left: Tensor, right: Tensor) -> tuple[list[Label], list[Label], list[Label]]:
    batch = range(max(left.ndim, right.ndim) - 2)
    rows, columns = ["rows"] * (left.ndim > 1), ["columns"] * (right.ndim > 1)
    return [*batch, *rows, "inner"], [*batch, "inner", *columns], [*batch, *rows, *columns]


@DIMENSIONS.register(*aten("matmul mm bmm mv dot"))
def _matmul(call: Call) -> Dimensions:
    left, right, output = _matrices(call[0], call[1])
    return Dimensions({0: left, 1: right}, [output], {"inner": "sum"})


@DIMENSIONS.register(*aten("addmm baddbmm addmv"))
def _matmul_with_bias(call: Call) -> Dimensions:
    left, right, output = _matrices(call[1], call[2])
    return Dimensions(
        {0: output, 1: left, 2: right}, [output], {"inner": "sum"}, {"inner": added_once("self")}
    )


@DIMENSIONS.register("aten.linear")
def _linear(call: Call) -> Dimensions:
    batch, features = range(call[0].ndim - 1), ["features"] * (call["weight"].ndim - 1)
    output = [*batch, *features]
    inputs: dict[str | int, Any] = {0: [*batch, "inner"], "weight": [*features, "inner"], "bias": output}
    return Dimensions(
        inputs, [output], {"inner": "sum"}, {} if call["bias"] is None else {"inner": added_once("bias")}
    )


@DIMENSIONS.register("aten.outer")
def _outer(call: Call) -> Dimensions:
    return Dimensions({0: ["rows"], 1: ["columns"]}, [["rows", "columns"]])


@DIMENSIONS.register("aten.einsum")
def _einsum(call: Call) -> Dimensions:
    left, arrow, right = call["equation"].replace(" ", "").replace("...", ".").partition("->")
    operands = [
        _subscripts(term, tensor) for term, tensor in zip(left.split(","), call["tensors"], strict=True)
    ]
    if not arrow:
        right = "." + "".join(
            sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        )
    output = _subscripts(right, call.result)
    summed = {label for labels in operands for label in labels if label not in output}
    return Dimensions({"tensors": operands}, [output], dict.fromkeys(summed, "sum"))


def _subscripts(term: str, tensor: Tensor) -> list[Label]:
    """The dimensions under an ellipsis are numbered from its right, as they broadcast."""
    head, _, tail = term.partition(".")
    return [*head, *range(len(head + tail) - tensor.ndim, 0), *tail]
