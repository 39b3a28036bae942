"""Reductions, scans and sorts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchtailor.hardware.specification import Specification
from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import INDEX, accumulator_size, aten, cast, copied, is_16_bit, nbytes
from torchtailor.ops.kernels.cuda.rules import as_on_cpu, gpu_of, workspace
from torchtailor.ops.registry import WORKSPACE, Formula

_WARP = 32
_BLOCK = 512
_VALUES_PER_THREAD = (16, 256)
"""The fewest that are worth a thread, and the most that one is given."""
_THREADS_PER_MULTIPROCESSOR = {(7, 5): 1024, (8, 6): 1536, (8, 7): 1536, (8, 9): 1536, (12, 0): 1536}
_SORTED_IN_PLACE = 4096

as_on_cpu(WORKSPACE, "logsumexp count_nonzero")


def staging(data: Tensor, dims: Sequence[int], accumulator: int, gpu: Specification) -> int:
    """Where blocks that share an output leave their partial results, after `cuda/Reduce.cuh`.

    Along the fastest dimension that is a few kilobytes. Across it, as for the gradient of a bias, it can be
    twice the input.
    """
    reduced = {dim % data.dim() for dim in dims}
    moving = sorted((data.stride(dim) or math.inf, dim) for dim in range(data.dim()) if data.shape[dim] > 1)
    if not moving or moving[0][1] in reduced or not data.numel():
        return 0
    values = math.prod(data.shape[dim] for dim in reduced)
    results = data.numel() // values
    vector = math.gcd(4, data.shape[moving[0][1]]) if moving[0][0] == 1 else 1
    width, height = _block(results // vector, values, _BLOCK // vector)
    fewest, most = _VALUES_PER_THREAD
    per_thread, blocks = -(-values // height), -(-(results // vector) // width)
    resident = gpu.multiprocessors * (
        _THREADS_PER_MULTIPROCESSOR.get(gpu.capability, 2048) // (width * height)
    )
    if per_thread < most or blocks > resident:
        return 0
    sharers = max(min(-(-resident // blocks), -(-per_thread // fewest)), -(-per_thread // most))
    return accumulator * results * sharers * width * vector * (sharers > 1)


def _block(across: int, down: int, threads: int) -> tuple[int, int]:
    across, down = (min(threads, 1 << (size.bit_length() - 1)) for size in (across, down))
    height = min(down, threads // min(across, _WARP))
    return min(across, threads // height), height


def _dimensions(call: Call) -> list[int]:
    dims = call.get("dim")
    if dims is None or dims == [] or not call["self"].dim():
        return list(range(call["self"].dim()))
    return [dims] if isinstance(dims, int) else list(dims)


def _reduction(accumulators: int, *, casts: bool = False) -> Formula:
    def formula(call: Call) -> int:
        data, result = call["self"], call.outputs[0]
        widens_as_it_reads = is_16_bit(data) and result.dtype == torch.float32
        copy = cast(data, result.dtype) if casts and not widens_as_it_reads else 0
        size = accumulators * accumulator_size(result if casts else data)
        return copy + staging(data, _dimensions(call), size, gpu_of(call))

    return formula


workspace(*aten("sum nansum mean prod linalg_vector_norm norm"))(_reduction(1, casts=True))
workspace(*aten("amax amin"))(_reduction(1))
workspace(*aten("max.dim min.dim argmax argmin var std var_mean std_mean"))(_reduction(4))


@workspace(*aten("cumsum cumprod"))
def _scan(call: Call) -> int:
    return cast(call["self"], call.result.dtype) + copied(call["self"])


@workspace("aten.sort")
def _sort(call: Call) -> int:
    data = call["self"]
    if not data.dim() or data.shape[call["dim"]] <= _SORTED_IN_PLACE:
        return 0
    pairs = data.numel() * (data.element_size() + INDEX)
    if data.numel() == data.shape[call["dim"]]:
        return int(pairs + data.numel() * INDEX)
    # All rows are sorted as one, with each value's row beside its place, and then again by row.
    transposed = (nbytes(data) + pairs) * (data.stride(call["dim"]) != 1)
    return int(2 * pairs + data.numel() * INDEX + transposed)


@workspace(*aten("median.default nanmedian.default"))
def _median(call: Call) -> int:
    data = call["self"]
    return int(data.numel() * (2 * data.element_size() + 3 * INDEX))


@workspace("aten.topk")
def _top(call: Call) -> int:
    """Long rows are searched by several blocks, each with its histograms of 256 digits."""
    data = call["self"]
    length = data.shape[call["dim"]] if data.dim() else 1
    return copied(data) + (data.numel() // length * -(-length // 16384) * 256 * 6 if length >= 400 else 0)
