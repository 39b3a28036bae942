"""Normalisations. What a statistic is taken over stays whole."""

from typing import Any

from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, aten, every, invoke

_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


@DIMENSIONS.register(*aten("layer_norm native_layer_norm rms_norm"))
def _layer_norm(call: Call) -> Dimensions:
    labels = every(call[0], but=range(-len(call["normalized_shape"]), 0))
    return Dimensions({0: labels}, [labels] * len(call.outputs))


@DIMENSIONS.register("aten.group_norm")
def _group_norm(call: Call) -> Dimensions:
    channels, groups = ("groups", "members"), call["num_groups"]
    labels = ["batch", channels, *[None] * (call[0].ndim - 2)]
    return Dimensions(
        {0: labels, "weight": [channels], "bias": [channels]},
        [labels],
        run={"groups": lambda part, piece: invoke(part, num_groups=piece.length)},
        sizes={"groups": groups, "members": call[0].shape[1] // groups},
        whole=["members"],
    )


def _by_channel(call: Call, whole: Any) -> Dimensions:
    labels = every(call[0], but=whole)
    return Dimensions({0: labels, **{name: [1] for name in _PER_CHANNEL}}, [labels])


@DIMENSIONS.register("aten.batch_norm")
def _batch_norm(call: Call) -> Dimensions:
    return _by_channel(call, [0, *range(2, call[0].ndim)] if call["training"] else ())


@DIMENSIONS.register("aten.instance_norm")
def _instance_norm(call: Call) -> Dimensions:
    return _by_channel(call, range(2, call[0].ndim) if call["use_input_stats"] else ())
