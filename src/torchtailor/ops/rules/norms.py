"""Rules for normalisation layers.

Arithmetic done once for a whole row or channel is not counted. Of the dimensions that a statistic is taken
over, only tiles can cut those of space.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import Dimensions, every, invoke
from torchtailor.ops.dimensions.statistics import Statistics, mean_and_variance
from torchtailor.ops.formulas import elements, given, needs_grad, per_input
from torchtailor.ops.registry import Formula, rule
from torchtailor.ops.rules.reductions import THREAD_BLOCK
from torchtailor.ops.work import Job, contiguous_copy, footprint, is_channels_last, largest_tensor, traffic

STANDARDIZE = 5
"""The FLOPs to standardise each element: sum, subtract, square, sum, scale."""
_WITH_KNOWN_STATISTICS = 2
_ROOT_MEAN_SQUARE = 3
_STANDARDIZE_BACKWARD = 8

# Starting a row of layer norm, and merging its statistics, costs as much as this many elements.
_ROW_START = {"cuda": 900, "cpu": 64}
# Up to this size, a GPU reads a channel of batch norm only once.
_CHANNEL_ON_CHIP = 32768


def _forward_flops(flops: int) -> Formula:
    return lambda call: elements(call[0]) * (flops + given(call, "weight", "bias"))


def _backward_flops(call: Call) -> int:
    """Count the wanted gradients only, though kernels without an `output_mask` compute them all."""
    wanted = call.get("output_mask") or (
        needs_grad(call, call["input"]),
        *[needs_grad(call, call["weight"])] * 2,
    )
    through_statistics = call.get("train", call.get("update", True))
    costs = (_STANDARDIZE_BACKWARD if through_statistics else 2, 2, 1)
    return elements(call["input"]) * sum(cost for cost, want in zip(costs, wanted, strict=False) if want)


def norm_time(job: Job) -> list[Kernel]:
    """The time of a norm without a rule of its own: one pass for the statistics, and one to apply them."""
    source = largest_tensor(job)
    statistics = Kernel("batch statistics", (1 + job.is_backward) * footprint(source), source.numel())
    if not job.on_gpu:
        return [Kernel("layer norm", traffic(job.call) + statistics.traffic, 2 * source.numel())]
    return [statistics, Kernel("strided", traffic(job.call), source.numel())]


# Layer norm and RMS norm.


def _layer_norm_time(job: Job) -> list[Kernel]:
    source = job.call["input"]
    rows = source.numel() // math.prod(job.call["normalized_shape"])
    start = rows * _ROW_START[job.device.backend]
    if not job.is_backward:
        return [Kernel("layer norm", traffic(job.call), source.numel() + start), *contiguous_copy(source)]
    by_rows = Kernel("layer norm", traffic(job.call), source.numel() + start / 2)
    by_columns = Kernel("reduction", 2 * footprint(source), source.numel() * (14 if job.on_gpu else 1))
    return [by_rows, *[by_columns] * any(job.call["output_mask"][1:]), *contiguous_copy(source)]


def _layer_norm_dimensions(call: Call) -> Dimensions:
    labels = every(call[0], but=range(-len(call["normalized_shape"]), 0))
    return Dimensions({0: labels}, [labels] * len(call.outputs))


rule("layer_norm rms_norm", dimensions=_layer_norm_dimensions)
rule(
    "native_layer_norm",
    "norm",
    _forward_flops(STANDARDIZE),
    time=_layer_norm_time,
    dimensions=_layer_norm_dimensions,
)
rule("_fused_rms_norm", "norm", _forward_flops(_ROOT_MEAN_SQUARE), time=_layer_norm_time)
rule("native_layer_norm_backward _fused_rms_norm_backward", "norm", _backward_flops, time=_layer_norm_time)

# Group norm and weight norm.


def _group_norm_dimensions(call: Call) -> Dimensions:
    channels, groups = ("groups", "members"), call["num_groups"]
    labels = ["batch", channels, *[None] * (call[0].ndim - 2)]
    return Dimensions(
        {0: labels, "weight": [channels], "bias": [channels]},
        [labels],
        run={"groups": lambda part, piece: invoke(part, num_groups=piece.length)},
        sizes={"groups": groups, "members": call[0].shape[1] // groups},
        whole=["members"],
        statistics=_group_statistics,
    )


def _group_statistics(call: Call, sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    grouped = sums.unflatten(2, (call["num_groups"], -1))
    return mean_and_variance(grouped.mean(3, keepdim=True).expand_as(grouped).flatten(2), count)


rule("group_norm", dimensions=_group_norm_dimensions)
rule("native_group_norm", "norm", _forward_flops(STANDARDIZE))
rule("native_group_norm_backward", "norm", _backward_flops)
rule("_weight_norm_interface", "norm", per_input(3))
rule("_weight_norm_interface_backward", "norm", per_input(5))

# Batch norm and instance norm.

_PER_CHANNEL = ("weight", "bias", "running_mean", "running_var")


def _batch_norm_flops(call: Call) -> int:
    return _forward_flops(STANDARDIZE if call["training"] else _WITH_KNOWN_STATISTICS)(call)


def _batch_norm_time(job: Job) -> list[Kernel]:
    source = job.call["input"]
    elements, channels = source.numel(), source.shape[1]
    by_planes = job.on_gpu and source.dim() > 2 and not is_channels_last(source)
    if not (job.is_backward or job.call.get("training", job.name == "batch_norm_with_update")):
        steps = (
            max(elements, len(source) * channels * THREAD_BLOCK)
            if by_planes and "cudnn" in job.name
            else elements
        )
        return [Kernel("batch norm", traffic(job.call), steps)]
    operands = 1 + job.is_backward
    if by_planes and elements <= channels * _CHANNEL_ON_CHIP:
        return [Kernel("batch statistics", traffic(job.call), elements + len(source) * channels * 64)]
    # A channel is one block's work, so few channels leave multiprocessors idle.
    idle = job.device.multiprocessors / channels if by_planes else 0
    moved = traffic(job.call) + operands * footprint(source)
    # The CPU gathers its statistics one element at a time, but vectorises the backward pass.
    kind = "batch norm" if job.is_backward and not job.on_gpu else "batch statistics"
    return [Kernel(kind, moved, operands * elements * (1 + idle if by_planes or not job.on_gpu else 0.4))]


def _by_channel(call: Call, whole: Any, statistics: Statistics) -> Dimensions:
    labels = every(call[0], but=whole)
    inputs: Any = {0: labels, **{name: [1] for name in _PER_CHANNEL}}
    return Dimensions(inputs, [labels], statistics=statistics if whole else None)


def _instance_statistics(call: Call, sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    mean, variance = mean_and_variance(sums, count)
    with torch.no_grad():
        for name, seen in (("running_mean", mean), ("running_var", variance * (count / (count - 1)))):
            if (running := call[name]) is not None:
                running.data.lerp_(seen.mean(0).to(running.dtype), call["momentum"])
    return mean, variance


def _batch_statistics(call: Call, sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return _instance_statistics(call, sums.sum(1, keepdim=True), count * sums.shape[1])


def _batch_norm_dimensions(call: Call) -> Dimensions:
    return _by_channel(call, [0, *range(2, call[0].ndim)] if call["training"] else (), _batch_statistics)


def _instance_norm_dimensions(call: Call) -> Dimensions:
    return _by_channel(call, range(2, call[0].ndim) if call["use_input_stats"] else (), _instance_statistics)


rule("batch_norm", dimensions=_batch_norm_dimensions)
rule("instance_norm", dimensions=_instance_norm_dimensions)
rule(
    "native_batch_norm _native_batch_norm_legit cudnn_batch_norm",
    "norm",
    _batch_norm_flops,
    time=_batch_norm_time,
)
rule("_native_batch_norm_legit_functional miopen_batch_norm", "norm", _batch_norm_flops)
rule("_batch_norm_with_update", "norm", _forward_flops(STANDARDIZE), time=_batch_norm_time)
rule("_batch_norm_with_update_functional", "norm", _forward_flops(STANDARDIZE))
rule(
    "_native_batch_norm_legit_no_training _batch_norm_no_update",
    "norm",
    _forward_flops(_WITH_KNOWN_STATISTICS),
    time=_batch_norm_time,
)
rule("batch_norm_elemt quantized_batch_norm", "norm", _forward_flops(_WITH_KNOWN_STATISTICS))
rule(
    "batch_norm_backward native_batch_norm_backward cudnn_batch_norm_backward",
    "norm",
    _backward_flops,
    time=_batch_norm_time,
)
rule("miopen_batch_norm_backward", "norm", _backward_flops)

# SyncBatchNorm runs the same arithmetic in stages.
rule("batch_norm_stats batch_norm_update_stats", "norm", per_input(STANDARDIZE - _WITH_KNOWN_STATISTICS))
rule("batch_norm_gather_stats batch_norm_gather_stats_with_counts", "norm", per_input(4, "mean"))
rule("batch_norm_backward_reduce", "norm", per_input(3))
rule("batch_norm_backward_elemt", "norm", per_input(_STANDARDIZE_BACKWARD))
