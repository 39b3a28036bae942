"""Kernels that combine elements: reductions, softmax, normalisation and pooling."""

import math

from torch import Tensor

from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.work.job import Job, by_family, by_name
from torchtailor.ops.work.traffic import footprint, innermost, is_channels_last, traffic, written

# A GPU gives each row or plane a block of threads, which costs the same up to this many elements.
_BLOCK = 256
# Starting a row of layer norm, and merging its statistics, costs as much as this many elements.
_ROW_START = {"cuda": 900, "cpu": 64}
# Finding a pooling window's place costs as much as this many taps.
_WINDOW_START = 9
# Up to these sizes, a row of softmax or a channel of batch norm is read only once.
_SOFTMAX_IN_REGISTERS, _CHANNEL_ON_CHIP = 2048, 32768


def _largest(job: Job) -> Tensor:
    return max((*job.call.inputs, *job.call.outputs), key=Tensor.numel)


def _recopied(tensor: Tensor) -> list[Kernel]:
    """For kernels that take only contiguous tensors."""
    if tensor.is_contiguous():
        return []
    kind = "strided" if innermost(tensor) == -1 else "transposed"
    return [Kernel(kind, 2 * footprint(tensor), tensor.numel())]


@by_family("reduction")
def _reduction(job: Job) -> list[Kernel]:
    if job.is_foreach:
        return [Kernel("reduction", traffic(job.call), job.other_flops)]
    source, results = _largest(job), written(job.call)
    rows = min((result.numel() for result in results), default=1)
    steps = max(source.numel(), job.other_flops)
    dims = job.call.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or ()
    inner = innermost(source)
    along_memory = inner is not None and any((dim - inner) % source.dim() == 0 for dim in dims)
    if job.on_gpu and along_memory and rows < source.numel():
        steps = max(steps, rows * min(2 * _BLOCK, 12 * source.numel() // rows))
    elif dims and (job.on_gpu or rows == source.numel()):
        # A scan, or a sum across rows, which needs a second stage.
        steps = max(steps, source.numel() * (8 if rows == source.numel() else 3))
    return [Kernel("reduction", traffic(job.call), steps)]


@by_name("softmax log_softmax safe_softmax softmax_backward_data log_softmax_backward_data")
def _softmax(job: Job) -> list[Kernel]:
    source = job.call[0]
    length = source.shape[job.call["dim"]] if source.dim() else 1
    rereads = 0
    steps = source.numel()
    if job.on_gpu and length <= _SOFTMAX_IN_REGISTERS:
        steps = steps // length * max(2 ** math.ceil(math.log2(length)), 128)
    elif job.on_gpu:
        rereads = footprint(source)
    if job.name == "softmax_backward_data":
        # It has no exponential. A GPU first multiplies its two operands, in a kernel of its own.
        steps, rereads = steps // 3, traffic(job.call) * job.on_gpu
    # The safe form also looks for rows that are masked entirely, and clears them.
    passes = 3 if job.name == "safe_softmax" else 1
    return [Kernel("softmax", passes * traffic(job.call) + rereads, passes * steps), *_recopied(source)]


@by_name("native_layer_norm native_layer_norm_backward fused_rms_norm fused_rms_norm_backward")
def _layer_norm(job: Job) -> list[Kernel]:
    source = job.call["input"]
    rows = source.numel() // math.prod(job.call["normalized_shape"])
    start = rows * _ROW_START[job.device.backend]
    if not job.is_backward:
        return [Kernel("layer norm", traffic(job.call), source.numel() + start), *_recopied(source)]
    by_rows = Kernel("layer norm", traffic(job.call), source.numel() + start / 2)
    by_columns = Kernel("reduction", 2 * footprint(source), source.numel() * (14 if job.on_gpu else 1))
    return [by_rows, *[by_columns] * any(job.call["output_mask"][1:]), *_recopied(source)]


@by_name(
    """cudnn_batch_norm native_batch_norm native_batch_norm_legit native_batch_norm_legit_no_training
    batch_norm_with_update batch_norm_no_update cudnn_batch_norm_backward native_batch_norm_backward
    batch_norm_backward"""
)
def _batch_norm(job: Job) -> list[Kernel]:
    source = job.call["input"]
    elements, channels = source.numel(), source.shape[1]
    by_planes = job.on_gpu and source.dim() > 2 and not is_channels_last(source)
    if not (job.is_backward or job.call.get("training", job.name == "batch_norm_with_update")):
        steps = (
            max(elements, len(source) * channels * _BLOCK) if by_planes and "cudnn" in job.name else elements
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


@by_family("norm")
def _two_pass_norm(job: Job) -> list[Kernel]:
    """One pass for the statistics, and one to apply them."""
    source = _largest(job)
    statistics = Kernel("batch statistics", (1 + job.is_backward) * footprint(source), source.numel())
    if not job.on_gpu:
        return [Kernel("layer norm", traffic(job.call) + statistics.traffic, 2 * source.numel())]
    return [statistics, Kernel("strided", traffic(job.call), source.numel())]


@by_family("pooling")
def _pooling(job: Job) -> list[Kernel]:
    outputs = written(job.call)
    results = outputs[0].numel() if outputs else 0
    fill = footprint(outputs[0]) if outputs and job.is_backward else 0
    return [Kernel("pooling", traffic(job.call) + fill, job.other_flops + results * _WINDOW_START)]


@by_name("upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d")
def _interpolation(job: Job) -> list[Kernel]:
    """On a GPU each pixel has one thread, which goes through all the batch and channels alone."""
    source = job.call[0]
    if not job.on_gpu or is_channels_last(source):
        return _pooling(job)
    in_turn = source.shape[:2].numel() * job.device.multiprocessors
    return [*_pooling(job), Kernel("serial", 0, in_turn, launches=0)]
