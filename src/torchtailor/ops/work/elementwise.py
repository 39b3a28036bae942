"""Kernels that visit each element once: arithmetic, copies, fills and indexing."""

import math

import torch
from torch import Tensor

from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.call import Call
from torchtailor.ops.work.job import Job, by_family, by_name
from torchtailor.ops.work.traffic import (
    footprint,
    in_step,
    innermost,
    is_channels_last,
    is_dense,
    read,
    traffic,
    written,
)

_CACHE_LINE = 64
# One launch of a `foreach` kernel takes at most this many tensors, and this many elements.
_FOREACH_TENSORS, _FOREACH_ELEMENTS = 64, 320 * 65536
_RADIX_PASSES = 10

_ARITHMETIC_KINDS = {
    name: kind
    for kind, names in {
        "transcendental": """exp exp2 expm1 log log2 log10 log1p sin cos tan tanh erf erfc erfinv sigmoid silu
            silu_backward gelu gelu_backward mish mish_backward softplus softplus_backward elu celu
            elu_backward log_sigmoid_forward log_sigmoid_backward logit atan2 xlogy logaddexp lgamma glu""",
        "select": """where masked_fill eq ne lt le gt ge isnan isinf logical_and logical_or logical_not
            logical_xor floor_divide remainder""",
        "division": "div sqrt rsqrt reciprocal addcdiv",
        "random": "native_dropout fused_dropout rrelu_with_noise",
    }.items()
    for name in names.split()
}


def _elements(call: Call) -> int:
    return max((tensor.numel() for tensor in written(call) or call.inputs), default=0)


def _access(output: Tensor, inputs: list[Tensor], *, vectorises_gaps: bool) -> str | None:
    """The slower kind of loop that these operands need, if any."""
    operands = [tensor for tensor in inputs if tensor.dim()]
    inner = innermost(output)
    if any(2 * footprint(each) >= output.numel() and _lies_across(each, inner) for each in operands):
        return "transposed"
    if vectorises_gaps:
        return None
    return None if is_dense(output) and all(in_step(each, output) for each in operands) else "strided"


def _lies_across(tensor: Tensor, inner: int | None) -> bool:
    own = innermost(tensor)
    if inner is None or own is None or own == inner or -inner > tensor.dim():
        return False
    # Across a few elements, neighbours still share a cache line.
    return min(tensor.stride(inner), tensor.shape[inner], tensor.shape[own]) > 8


def _casts_one_by_one(output: Tensor, inputs: list[Tensor]) -> bool:
    """CUDA vectorises only operands of one dtype, and the cast from float32 to 16 bits."""
    dtypes = {tensor.dtype for tensor in inputs if tensor.dim()} - {torch.bool}
    narrows = dtypes == {torch.float32} and output.element_size() == 2
    return len(dtypes | {output.dtype} - {torch.bool}) > 1 and not narrows


def _loop(job: Job, kind: str, steps: float) -> list[Kernel]:
    call = job.call
    if job.is_foreach:
        return _foreach(job, kind, steps)
    outputs, inputs = written(call), read(call)
    slower = _access(outputs[0], inputs, vectorises_gaps=not job.on_gpu) if outputs else None
    if job.on_gpu and outputs and _casts_one_by_one(outputs[0], inputs):
        return [Kernel(slower or "strided", traffic(call), _elements(call) * (1.5 if slower else 1))]
    if slower and (job.on_gpu or kind in ("copy", "pointwise")):
        return [Kernel(slower, traffic(call), _elements(call))]
    return [Kernel(kind, traffic(call), steps)]


def _foreach(job: Job, kind: str, steps: float) -> list[Kernel]:
    tensors = next(argument for argument in job.call.args if isinstance(argument, list | tuple))
    if not job.on_gpu:
        return [Kernel(kind, traffic(job.call), max(steps, job.other_flops), launches=len(tensors))]
    elements = sum(tensor.numel() for tensor in tensors)
    launches = 1 + len(tensors) // _FOREACH_TENSORS + elements // _FOREACH_ELEMENTS
    return [Kernel("foreach", traffic(job.call), elements, launches=launches)]


@by_family("pointwise")
def pointwise(job: Job) -> list[Kernel]:
    kind = _ARITHMETIC_KINDS.get(job.name, "pointwise")
    by_element = kind == "random" or not job.on_gpu
    elements = _elements(job.call)
    return _loop(job, kind, elements if by_element else max(elements, job.other_flops))


@by_family("optimizer")
def _fused_optimizer(job: Job) -> list[Kernel]:
    return _foreach(job, "pointwise", job.other_flops)


@by_name("clone copy to_copy")
def _copy(job: Job) -> list[Kernel]:
    return _loop(job, "copy", _elements(job.call))


@by_family("copy", None)
def _rearrange(job: Job) -> list[Kernel]:
    return [Kernel("strided" if job.on_gpu else "copy", traffic(job.call), _elements(job.call))]


@by_name("cat stack")
def _concatenate(job: Job) -> list[Kernel]:
    parts, whole = job.call[0], job.call.outputs[0]
    packed = all(part.is_contiguous() or (is_channels_last(part) and is_dense(part)) for part in parts)
    alike = packed and all(part.dtype == whole.dtype for part in parts)
    interleaved = job.name == "stack" and job.call["dim"] in (-1, whole.dim() - 1)
    is_plain = not interleaved and (alike or not job.on_gpu)
    return [Kernel("copy" if is_plain else "shuffle", traffic(job.call), whole.numel())]


@by_name("constant_pad_nd slice_backward select_backward diagonal_backward")
def _fill_then_copy(job: Job) -> list[Kernel]:
    part, whole = job.call[0], job.call.outputs[0]
    if part.shape == whole.shape and job.name == "constant_pad_nd":
        return _copy(job)
    copy = Kernel("strided" if job.on_gpu else "copy", 2 * footprint(part), part.numel())
    return [copy, _constant([whole])]


@by_name(
    """roll flip tril triu im2col col2im unfold_backward reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d"""
)
def _shuffle(job: Job) -> list[Kernel]:
    """Each element works out its own source, with integer divisions."""
    passes = max(len(job.call["dims"]), 1) if job.name == "roll" else 1
    elements = max(job.call[0].numel(), _elements(job.call))
    steps = passes * elements * (4 if job.name in ("im2col", "col2im") else 1)
    return [Kernel("shuffle", passes * traffic(job.call), steps, launches=passes)]


@by_family("fill")
def _fill(job: Job) -> list[Kernel]:
    outputs = written(job.call)
    if torch.Tag.nondeterministic_seeded in job.call.op.tags:
        return [Kernel("random", sum(map(footprint, outputs)), sum(map(Tensor.numel, outputs)))]
    return [_constant(outputs)]


def _constant(outputs: list[Tensor]) -> Kernel:
    return Kernel("fill", sum(map(footprint, outputs)), sum(map(Tensor.numel, outputs)))


@by_name("embedding index unsafe_index index_select gather take nll_loss_forward nll_loss2d_forward")
def _gather(job: Job) -> list[Kernel]:
    """Only the chosen part of the source is read."""
    source, *indices = read(job.call)
    chosen = max(tensor.numel() for tensor in (*indices, *job.call.outputs))
    scattered = job.name.startswith("nll_loss")
    fetched = min(footprint(source), chosen * (_CACHE_LINE if scattered else source.element_size()))
    whole_rows = job.name in ("embedding", "index_select")
    moved = traffic(job.call) - footprint(source) + fetched
    return [Kernel("copy" if whole_rows else "indexing", moved, chosen)]


@by_family("indexing")
def _scatter(job: Job) -> list[Kernel]:
    """Updates touch only their own places. A result that is new must first be filled or copied."""
    inputs, outputs = read(job.call), written(job.call)
    if not inputs or not outputs:
        return _rearrange(job)
    result = outputs[0]
    has_base = len(inputs) > 1 and inputs[0].shape == result.shape
    sources = inputs[1:] if job.name == "nll_loss_backward" else inputs
    updates = sources[1:] if has_base or job.name == "nll_loss_backward" else sources
    count = max(tensor.numel() for tensor in updates)
    update = Kernel("indexing", sum(map(footprint, updates)) + 2 * count * result.element_size(), count)
    if job.is_in_place:
        return [update]
    return [update, Kernel("copy", (1 + has_base) * footprint(result), result.numel())]


@by_family("sorting")
def _sort(job: Job) -> list[Kernel]:
    source = max(job.call.inputs, key=Tensor.numel)
    passes = _RADIX_PASSES if job.on_gpu else math.log2(2 + (source.shape[-1] if source.dim() else 0))
    return [Kernel("sorting", 2 * traffic(job.call), passes * source.numel(), launches=3)]


@by_family("transform")
def _transform(job: Job) -> list[Kernel]:
    return [Kernel("transform", 2 * traffic(job.call), job.counts.flops, launches=3)]
