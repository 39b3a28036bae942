"""Matrix products, attention and recurrent layers."""

import torch
from torch import Tensor

from torchtailor.hardware.roofline import Kernel
from torchtailor.hardware.specification import Specification, precision_name
from torchtailor.ops.work.job import Job, by_family, by_name
from torchtailor.ops.work.traffic import footprint, innermost, padded, traffic

_TILE = 128
# Libraries split a deep product among multiprocessors, down to about this depth.
_SPLIT_DEPTH = 1024
# Tensor cores load 16 bytes at a time, from addresses that are multiples of that.
_ALIGNMENT = 16
# Starting and finishing a tile costs the older kernels as much as this much more depth.
_TILE_START = 128
# The softmax of a score costs as much as this much more head size.
_SOFTMAX = 72
# Attention's backward pass has five products to the forward's two, and accumulates through memory.
_BACKWARD_FLOPS, _BACKWARD_STEPS = 2.5, 3


def precision_of(dtype: torch.dtype, device: Specification, library: str = "matmul") -> str:
    """What a product is computed in, by torch's flags for cuBLAS's `matmul`, or cuDNN's `conv` and `rnn`."""
    flags = torch.backends.cuda if library == "matmul" else torch.backends.cudnn
    if (
        dtype == torch.float32
        and device.has_units("tf32")
        and getattr(flags, library).fp32_precision == "tf32"
    ):
        return "tf32"
    return precision_name(dtype)


def on_tensor_cores(precision: str, device: Specification) -> bool:
    return device.backend == "cuda" and precision != "float32" and device.has_units(precision)


def tiled_flops(batch: int, rows: int, columns: int, depth: int, device: Specification) -> float:
    """With whole tiles, and the half of a last wave of them that is idle on average."""
    if device.backend == "cpu":
        return 2.0 * batch * rows * columns * depth
    rows, columns = (padded(size, 32 if size > 16 else 16) for size in (rows, columns))
    tile = 2.0 * min(rows, _TILE) * min(columns, _TILE) * min(depth, _SPLIT_DEPTH)
    return 2.0 * batch * rows * columns * padded(depth, 16) + tile * device.multiprocessors / 2


@by_name("mm bmm addmm baddbmm addmm_activation int_mm scaled_mm")
def _matmul(job: Job) -> list[Kernel]:
    first = job.name.startswith(("add", "badd"))
    left, right, result = job.call[first], job.call[first + 1], job.call.outputs[0]
    batch, (rows, depth), columns = left.shape[:-2].numel(), left.shape[-2:], right.shape[-1]
    precision = precision_of(left.dtype, job.device)
    flops = tiled_flops(batch, rows, columns, depth, job.device)
    moved = traffic(job.call)
    if not job.on_gpu:
        # Operands are packed into panels first.
        return [Kernel("matmul", moved, left.numel() + right.numel() + result.numel(), flops, precision)]
    if min(rows, columns) == 1:
        return [Kernel("matmul", moved, batch * 64 * 64, job.counts.flops, precision)]
    if not on_tensor_cores(precision, job.device):
        return [Kernel("scalar matmul", moved, flops * (1 + _TILE_START / 2 / depth), flops, precision)]
    if (alignment := min(map(_alignment, (left, right, result)))) == _ALIGNMENT:
        return [Kernel("matmul", moved, batch * padded(rows, 64) * padded(columns, 64), flops, precision)]
    steps = batch * unaligned_steps(rows, columns, depth, one_by_one=alignment == left.element_size())
    return [Kernel("unaligned matmul", moved, steps, flops, precision)]


def unaligned_steps(rows: int, columns: int, depth: int, *, one_by_one: bool) -> float:
    """Rows that are not aligned need an older kernel, with narrow loads."""
    rows, columns = (padded(size, 64 if size > 16 else 32) for size in (rows, columns))
    return 2.0 * rows * columns * (depth + _TILE_START) * (1.6 if one_by_one else 1)


def _alignment(matrix: Tensor) -> int:
    """The largest power of two, up to 16 bytes, that divides the length of its rows in memory."""
    length = matrix.shape[-2 if innermost(matrix) == -2 else -1] * matrix.element_size()
    return min(length & -length, _ALIGNMENT)


@by_family("matmul", "convolution", "attention", "recurrent")
def _any_product(job: Job) -> list[Kernel]:
    """Products of unknown shapes, and around them the other arithmetic, through the op's scratch memory."""
    tensors = [*job.call.inputs, *job.call.outputs]
    dtype = next((each.dtype for each in tensors if each.is_floating_point()), torch.float32)
    share = _unpadded_share(job)
    flops = 2.0 * job.counts.macs * share
    product = Kernel("matmul", traffic(job.call), 0, flops, precision_of(dtype, job.device))
    if not job.other_flops:
        return [product]
    kind, steps = ("pointwise", job.other_flops) if job.on_gpu else ("strided", job.other_flops / 2)
    return [product, Kernel(kind, 4 * job.counts.workspace, steps * share)]


def _unpadded_share(job: Job) -> float:
    lengths = job.call.lengths
    return sum(lengths) / (len(lengths) * max(*lengths, 1)) if lengths else 1.0


@by_name(
    " ".join(
        f"scaled_dot_product_{kernel}{end}"
        for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
        for end in ("", "_backward")
    )
)
def _attention(job: Job) -> list[Kernel]:
    query, key, value = job.call["query"], job.call["key"], job.call["value"]
    queries, keys = query.shape[-2], key.shape[-2]
    size = query.shape[-1] + value.shape[-1]
    block = 256
    if job.on_gpu:
        block = _TILE if queries > 64 else 64 if queries > 16 else 16
        queries, keys, size = padded(queries, block), padded(keys, 64), padded(size, 64)
    share = _causal_share(queries, keys, block) if job.call["is_causal"] else 1.0
    scores = query.shape[:-2].numel() * queries * keys * share
    flops, steps = 2 * scores * size, scores * (size / 2 + _SOFTMAX)
    moved: float = traffic(job.call)
    if job.is_backward:
        flops, steps, moved = _BACKWARD_FLOPS * flops, _BACKWARD_STEPS * steps, 2 * moved
    if job.call["dropout_p"]:
        steps *= 1.3
    if "cudnn" in job.name and job.call["attn_bias"] is not None and key.shape[-2] % 8:
        steps *= 20  # It has no fast kernel for a mask with unaligned rows.
    precision = precision_name(query.dtype)
    if job.on_gpu and query.dtype == torch.float32:
        steps *= 3.5  # Full precision takes three TF32 products for each one.
    return [Kernel(f"{job.name.split('_')[3]} attention", moved, steps, flops, precision)]


def _causal_share(queries: int, keys: int, block: int) -> float:
    """Blocks above the diagonal are skipped, and those on it computed whole."""
    seen = min(queries, keys)
    return min(1.0, (seen * (seen + block) / 2 + (queries - seen) * keys) / (queries * keys))


@by_name("cudnn_rnn cudnn_rnn_backward mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def _recurrent(job: Job) -> list[Kernel]:
    """Time steps run one after another, and each reads the weights again."""
    call, source = job.call, job.call["input"]
    whole_stack = job.name.startswith("cudnn")
    steps = len(call["batch_sizes"] or ()) or source.shape[whole_stack and call["batch_first"]]
    sweeps = call["num_layers"] * (1 + call["bidirectional"]) if whole_stack else 1
    passes = 1 + job.is_backward
    weights = sum(map(footprint, call["weight"] if whole_stack else [call[2]]))
    moved = traffic(call) + passes * steps * weights
    precision = precision_of(source.dtype, job.device, "rnn")
    units = passes * sweeps * source.shape[:-1].numel() * call["hidden_size"]
    launches = 2 * passes * steps * sweeps
    return [Kernel("recurrent", moved, units, 2.0 * job.counts.macs, precision, launches)]
