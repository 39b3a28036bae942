"""Ops that treat each element by itself, and those that make a tensor from nothing."""

from collections.abc import Callable
from typing import Any

import torch

from torchtailor._torch.schema import Op, op_name
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, Piece, alike, aten, every, invoke

# torch does not tag these as pointwise.
_UNTAGGED = """
    alias detach contiguous lift_fresh_copy _to_copy to.dtype to.device to.dtype_layout copy copy_ fill fill_
    zero_ masked_fill masked_fill_ where.self where.ScalarSelf where.ScalarOther where.Scalar floor_divide
    __and__ __or__ __xor__ __iand__ __ior__ multiply divide subtract rsub negative isclose max.other min.other
    hardswish hardswish_ log_sigmoid gelu_ relu6_ hardtanh_ leaky_relu_ elu_ hardsigmoid_ mish_ complex polar
    real imag zeros_like ones_like full_like empty_like rand_like randn_like dropout dropout_ native_dropout
    alpha_dropout bernoulli bernoulli_ uniform_ normal_ data
"""


@DIMENSIONS.register(*aten(_UNTAGGED))
def pointwise(call: Call) -> Dimensions:
    return alike(call, every(call.outputs[0]))


@DIMENSIONS.default
def _tagged(op: Op) -> Callable[[Call], Dimensions] | None:
    return pointwise if op.namespace == "aten" and torch.Tag.pointwise in op.tags else None


@DIMENSIONS.register(*aten("type_as to.other"))
def _cast_like(call: Call) -> Dimensions:
    return Dimensions({0: every(call[0])}, [every(call[0])], unread=(1,))


@DIMENSIONS.register(*aten("view_as_real view_as_complex"))
def _complex_pairs(call: Call) -> Dimensions:
    real, packed = sorted((call[0], call.result), key=torch.is_complex)
    labels = {real.ndim: [*every(packed), None], packed.ndim: every(packed)}
    return Dimensions({0: labels[call[0].ndim]}, [labels[call.result.ndim]])


@DIMENSIONS.register(*aten("feature_dropout feature_dropout_"))
def _channel_dropout(call: Call) -> Dimensions:
    return alike(call, every(call[0], but=range(2, call[0].ndim)))


@DIMENSIONS.register("aten.prelu")
def _prelu(call: Call) -> Dimensions:
    labels = every(call[0])
    return Dimensions({0: labels, "weight": labels[1:2]}, [labels])


@DIMENSIONS.register(
    *aten("zeros ones full empty.memory_format rand randn new_zeros new_ones new_full new_empty")
)
def _factory(call: Call) -> Dimensions:
    def run(part: Call, piece: Piece) -> Any:
        return invoke(part, size=piece.shape)

    runs = dict.fromkeys(range(call.result.ndim), run)
    unread = ("self",) if op_name(call.op).startswith("aten.new_") else ()
    return Dimensions({}, [every(call.result)], run=runs, unread=unread)


@DIMENSIONS.register(*aten("arange linspace.default"))
def _progression(call: Call) -> Dimensions:
    # Starting the progression later would round differently.
    return Dimensions({}, [[0]], run={0: lambda part, piece: piece.of(invoke(part), 0)})


@DIMENSIONS.register(*aten("triu tril"))
def _triangle(call: Call) -> Dimensions:
    matrix = call[0].ndim - 2

    def along(cut: int) -> Callable[[Call, Piece], Any]:
        def run(part: Call, piece: Piece) -> Any:
            tensor = part[0]
            rows, columns = (
                piece.positions(tensor.device)
                if dim == cut
                else torch.arange(tensor.shape[dim], device=tensor.device)
                for dim in (matrix, matrix + 1)
            )
            edge = rows[:, None] + part["diagonal"]
            return tensor.masked_fill(
                columns < edge if op_name(part.op) == "aten.triu" else columns > edge, 0
            )

        return run

    return alike(call, every(call[0]), run={dim: along(dim) for dim in (matrix, matrix + 1)})
