"""Rules for elementwise ops.

An op that torch tags `pointwise` needs none: it costs 1 FLOP an element, and can be cut along any dimension.
Others cost what their usual spelling in simpler ops does.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.dimensions.halo import Halo, Stencil
from torchtailor.ops.dimensions.rule import Dimensions, alike, along_dim, elementwise, every, keep_whole
from torchtailor.ops.formulas import elements, output_elements, per_input, per_output
from torchtailor.ops.registry import Effect, rule
from torchtailor.ops.work import (
    Job,
    footprint,
    in_step,
    innermost,
    is_dense,
    read,
    traffic,
    written,
    written_elements,
)

# One launch of a `foreach` kernel takes at most this many tensors, and this many elements.
_FOREACH_TENSORS, _FOREACH_ELEMENTS = 64, 320 * 65536
# On a CPU, going on to the next row of a slice costs as much as copying this many elements.
_ROW_START = 25


def _access_pattern(output: Tensor, inputs: list[Tensor], *, vectorises_gaps: bool) -> str | None:
    """Return "transposed" or "strided" if the operands' layouts need that slower loop, else `None`."""
    operands = [tensor for tensor in inputs if tensor.dim()]
    inner = innermost(output)
    if any(2 * footprint(each) >= output.numel() and _lies_across(each, inner) for each in operands):
        return "transposed"
    if vectorises_gaps:
        return None
    return None if is_dense(output) and all(in_step(each, output) for each in operands) else "strided"


def _lies_across(tensor: Tensor, inner: int | None) -> bool:
    """Whether walking dimension `inner` of the output misses the cache on each element of `tensor`."""
    own = innermost(tensor)
    if inner is None or own is None or own == inner or -inner > tensor.dim():
        return False
    # Across a few elements, neighbours still share a cache line.
    return min(tensor.stride(inner), tensor.shape[inner], tensor.shape[own]) > 8


def _casts_one_by_one(output: Tensor, inputs: list[Tensor]) -> bool:
    """Whether mixed dtypes stop CUDA from vectorising. Only the cast from float32 to 16 bits is exempt."""
    dtypes = {tensor.dtype for tensor in inputs if tensor.dim()} - {torch.bool}
    narrows = dtypes == {torch.float32} and output.element_size() == 2
    return len(dtypes | {output.dtype} - {torch.bool}) > 1 and not narrows


def elementwise_loop(job: Job, kind: str, steps: float) -> list[Kernel]:
    """The kernel of an elementwise op: of `kind`, unless layouts or dtypes force a slower one."""
    call = job.call
    if job.is_foreach:
        return foreach_loop(job, kind, steps)
    outputs, inputs = written(call), read(call)
    slower = _access_pattern(outputs[0], inputs, vectorises_gaps=not job.on_gpu) if outputs else None
    if job.on_gpu and outputs and _casts_one_by_one(outputs[0], inputs):
        return [Kernel(slower or "strided", traffic(call), written_elements(call) * (1.5 if slower else 1))]
    extra = _cpu_overheads(outputs[0], inputs, is_copy=kind == "copy") if outputs and not job.on_gpu else []
    if slower and (job.on_gpu or kind in ("copy", "pointwise")):
        return [Kernel(slower, traffic(call), written_elements(call)), *extra]
    return [Kernel(kind, traffic(call), steps), *extra]


def _cpu_overheads(output: Tensor, inputs: list[Tensor], *, is_copy: bool) -> list[Kernel]:
    """A CPU casts operands of another dtype first, and starts its loop anew for each row of a slice."""
    mixed = not is_copy and output.is_floating_point()
    cast = [each for each in inputs if mixed and each.dim() and each.dtype not in (output.dtype, torch.bool)]
    kernels = [Kernel("copy", 3 * footprint(each), each.numel()) for each in cast]
    rows = max((each.numel() // run for each in (output, *inputs) if (run := _run_length(each))), default=0)
    return kernels + [Kernel("copy", 0, rows * _ROW_START, launches=0)] * bool(rows)


def _run_length(tensor: Tensor) -> int:
    """Count the elements that lie side by side in a slice with gaps; 0 for any other tensor."""
    if tensor.layout is not torch.strided or 0 in tensor.stride():
        return 0
    run = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step != run:
            return run if run > 1 else 0
        run *= size
    return 0


def foreach_loop(job: Job, kind: str, steps: float) -> list[Kernel]:
    """The kernels of an op on lists of tensors. A GPU batches the tensors; a CPU takes them one by one."""
    tensors = next(argument for argument in job.call.args if isinstance(argument, list | tuple))
    if not job.on_gpu:
        return [Kernel(kind, traffic(job.call), max(steps, job.other_flops), launches=len(tensors))]
    elements = sum(tensor.numel() for tensor in tensors)
    launches = 1 + len(tensors) // _FOREACH_TENSORS + elements // _FOREACH_ELEMENTS
    return [Kernel("foreach", traffic(job.call), elements, launches=launches)]


def pointwise_time(job: Job, kind: str = "pointwise") -> list[Kernel]:
    """`kind` says how costly an element is. It is a key of `Constants.cycles`."""
    by_element = kind == "random" or not job.on_gpu
    count = written_elements(job.call)
    return elementwise_loop(job, kind, count if by_element else max(count, job.other_flops))


transcendental = functools.partial(pointwise_time, kind="transcendental")
_select = functools.partial(pointwise_time, kind="select")
_division = functools.partial(pointwise_time, kind="division")
_random = functools.partial(pointwise_time, kind="random")

# Arithmetic and comparisons.


def _scaled_sum(call: Call) -> int:
    is_sparse_update = any(tensor.is_sparse for tensor in tensors_in(call[1]))
    return (elements(call[1]) if is_sparse_update else output_elements(call)) * (
        1 if call.get("alpha", 1) == 1 else 2
    )


rule("add sub", "pointwise", _scaled_sum)
rule("rsub", "pointwise", _scaled_sum, dimensions=elementwise)
rule("__irshift__ __ilshift__ _masked_scale _amp_update_scale", "pointwise", per_output(1))
rule("_add_relu _amp_foreach_non_finite_check_and_unscale", "pointwise", per_output(2))
rule("addcmul lerp linalg_cross", "pointwise", per_output(3))
rule("hypot logaddexp2", "pointwise", per_output(4))
rule("polar", "pointwise", per_output(4), dimensions=elementwise)
rule("allclose", "pointwise", per_input(1))
rule("equal", "pointwise", per_input(1), dimensions=keep_whole)
rule("div sqrt rsqrt reciprocal", time=_division)
rule("addcdiv", "pointwise", per_output(3), time=_division)
rule("exp exp2 expm1 log log2 log10 log1p sin cos tan atan2 erf erfc erfinv lgamma", time=transcendental)
rule("xlogy", "pointwise", per_output(2), time=transcendental)
rule("logaddexp", "pointwise", per_output(4), time=transcendental)
rule(
    "where eq ne lt le gt ge isnan isinf logical_and logical_or logical_not logical_xor remainder",
    time=_select,
)
rule("where.default", dimensions=keep_whole)  # This overload is `nonzero`.
rule("masked_fill masked_fill_", time=_select, dimensions=elementwise)
rule("floor_divide", "pointwise", per_output(1), time=_select, dimensions=elementwise)
rule("conj_physical", effects=Effect.MAY_ALIAS)
# torch does not tag these as pointwise.
rule(
    """where.self where.ScalarSelf where.ScalarOther where.Scalar __and__ __or__ __xor__ __iand__ __ior__
    multiply divide subtract negative isclose max.other min.other
    log_sigmoid gelu_ relu6_ hardtanh_ leaky_relu_ elu_ hardsigmoid_ mish_""",
    dimensions=elementwise,
)

# Activations.


def _prelu_dimensions(call: Call) -> Dimensions:
    labels = every(call[0])
    return Dimensions({0: labels, "weight": labels[1:2]}, [labels])


rule("tanh sigmoid", time=transcendental)
rule("silu log_sigmoid_forward", "pointwise", per_output(2), time=transcendental)
rule("glu", "pointwise", per_output(2), time=transcendental, dimensions=along_dim)
rule(
    "elu celu softplus logit elu_backward softplus_backward log_sigmoid_backward",
    "pointwise",
    per_output(3),
    time=transcendental,
)
rule("gelu mish", "pointwise", per_output(5), time=transcendental)
rule("silu_backward", "pointwise", per_output(6), time=transcendental)
rule("gelu_backward mish_backward", "pointwise", per_output(10), time=transcendental)
rule(
    "hardtanh_backward hardshrink_backward softshrink_backward rrelu_with_noise_backward",
    "pointwise",
    per_output(1),
)
rule(
    """leaky_relu leaky_relu_backward _prelu_kernel rrelu_with_noise_functional hardtanh hardsigmoid_backward
    softshrink""",
    "pointwise",
    per_output(2),
)
rule(
    "hardsigmoid sigmoid_backward tanh_backward logit_backward _prelu_kernel_backward glu_backward",
    "pointwise",
    per_output(3),
)
rule("hardswish hardswish_", "pointwise", per_output(4), dimensions=elementwise)
rule("hardswish_backward", "pointwise", per_output(4))
rule("prelu", dimensions=_prelu_dimensions)

# Dropout and noise.


def _channel_dropout_dimensions(call: Call) -> Dimensions:
    mask = (*call[0].shape[:2], *[1] * (call[0].ndim - 2))
    # When it is off, tiles cut it as they do any elementwise op.
    identity = Stencil(Halo(1, 0, 0), lambda part, tile: part[0])
    tiles: Any = (
        {"mask": mask}
        if _drops(call)
        else {}
        if call["train"] and call["p"]
        else {"stencil": lambda dim: identity}
    )
    return alike(call, every(call[0], but=range(2, call[0].ndim)), **tiles)


def _dropout_dimensions(call: Call) -> Dimensions:
    return alike(call, every(call[0]), mask=tuple(call[0].shape) if _drops(call) else None)


def _drops(call: Call) -> bool:
    return bool(call["train"] and 0 < call["p"] < 1)


rule("native_dropout", "pointwise", per_output(2), time=_random, dimensions=elementwise)
rule("_fused_dropout rrelu_with_noise", "pointwise", per_output(2), time=_random)
rule("dropout", dimensions=_dropout_dimensions, effects=Effect.MAY_ALIAS)
rule("alpha_dropout", dimensions=elementwise, effects=Effect.MAY_ALIAS)
rule("dropout_", dimensions=_dropout_dimensions)
rule("feature_dropout", dimensions=_channel_dropout_dimensions, effects=Effect.MAY_ALIAS)
rule("feature_dropout_", dimensions=_channel_dropout_dimensions)
rule("feature_alpha_dropout", effects=Effect.MAY_ALIAS)
