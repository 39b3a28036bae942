"""Rules for ops that copy, cast, join, pad or reorder elements. Only those that accumulate do arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchtailor._torch.schema import op_name
from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.halo import Halo, Stencil, Tile
from torchtailor.ops.dimensions.rule import Dimensions, Piece, alike, along_dim, elementwise, every, invoke
from torchtailor.ops.formulas import per_input
from torchtailor.ops.registry import Effect, rule
from torchtailor.ops.rules.factories import constant_fill
from torchtailor.ops.rules.pointwise import elementwise_loop
from torchtailor.ops.rules.spatial import planes
from torchtailor.ops.rules.views import labels_of_parts, labels_with_and_without
from torchtailor.ops.work import Job, footprint, is_channels_last, is_dense, traffic, written_elements


def rearrange_time(job: Job) -> list[Kernel]:
    """The time of any op that only moves elements, and of ops about which nothing is known."""
    return [Kernel("strided" if job.on_gpu else "copy", traffic(job.call), written_elements(job.call))]


# Copies, casts and changes of format.


def _copy_time(job: Job) -> list[Kernel]:
    return elementwise_loop(job, "copy", written_elements(job.call))


def _cast_like_dimensions(call: Call) -> Dimensions:
    return Dimensions({0: every(call[0])}, [every(call[0])], unread=(1,))


rule("copy copy_ _to_copy", "copy", time=_copy_time, dimensions=elementwise)
rule("clone", "copy", time=_copy_time)
rule("complex", "copy", dimensions=elementwise)
rule("contiguous lift_fresh_copy to.dtype to.device to.dtype_layout", dimensions=elementwise)
rule("to.other", dimensions=_cast_like_dimensions)
rule("type_as", dimensions=_cast_like_dimensions, effects=Effect.MAY_ALIAS)
rule("to_dense _to_cpu", effects=Effect.MAY_ALIAS)
rule("_pack_padded_sequence", "copy", effects=Effect.MAY_ALIAS | Effect.READS_VALUES)
rule("_nested_tensor_from_mask_left_aligned", "copy", effects=Effect.READS_VALUES)
rule(
    """_copy_from _copy_from_and_resize _pin_memory _reshape_copy narrow_copy _cudnn_rnn_flatten_weight
    to_mkldnn _mkldnn_reshape _mkldnn_transpose mkldnn_reorder_conv2d_weight mkldnn_reorder_conv3d_weight
    _to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _coalesce sparse_mask
    copy_sparse_to_sparse _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo
    to_padded_tensor _nested_from_padded _nested_from_padded_tensor _nested_from_padded_and_nested_example
    _nested_tensor_from_mask _nested_tensor_from_tensor_list _nested_select_backward _nested_sum_backward
    _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward""",
    "copy",
)

# Joining and repeating.


def _join_time(job: Job) -> list[Kernel]:
    parts, whole = job.call[0], job.call.outputs[0]
    packed = all(part.is_contiguous() or (is_channels_last(part) and is_dense(part)) for part in parts)
    alike = packed and all(part.dtype == whole.dtype for part in parts)
    interleaved = job.name == "stack" and job.call["dim"] in (-1, whole.dim() - 1)
    is_plain = not interleaved and (alike or not job.on_gpu)
    return [Kernel("copy" if is_plain else "shuffle", traffic(job.call), whole.numel())]


def _cat_dimensions(call: Call) -> Dimensions:
    # `cat` skips tensors of shape (0,), whatever the rank of the others. An empty KV cache is one.
    used = [tensor.shape != (0,) for tensor in call[0]]
    parts = [tensor for tensor, is_used in zip(call[0], used, strict=True) if is_used]
    joined, part, details = labels_of_parts(call.result, parts, call["dim"] % call.result.ndim)
    return Dimensions({0: [part if is_used else () for is_used in used]}, [joined], **details)


def _stack_dimensions(call: Call) -> Dimensions:
    full, rest = labels_with_and_without(call.result, call["dim"])
    return Dimensions({0: [rest] * len(call[0])}, [full])


def _repeat_dimensions(call: Call) -> Dimensions:
    counts = {f"copies {dim}": count for dim, count in enumerate(call["repeats"])}

    def fewer(dim: int) -> Any:
        return lambda part, piece: part[0].repeat(
            [piece.length if other == dim else count for other, count in enumerate(part["repeats"])]
        )

    output = [(copies, dim) for dim, copies in enumerate(counts)]
    runs = {copies: fewer(dim) for dim, copies in enumerate(counts)}
    return Dimensions({0: every(call.result)}, [output], run=runs, sizes=counts)


rule("cat", "copy", time=_join_time, dimensions=_cat_dimensions)
rule("concat concatenate", dimensions=_cat_dimensions)
rule("stack", "copy", time=_join_time, dimensions=_stack_dimensions)
rule("_stack", "copy", time=_join_time)
rule("repeat", "copy", dimensions=_repeat_dimensions)
rule("_chunk_cat block_diag", "copy")

# Placing a tensor inside a larger one.


def _fill_then_copy_time(job: Job) -> list[Kernel]:
    part, whole = job.call[0], job.call.outputs[0]
    if part.shape == whole.shape and job.name == "constant_pad_nd":
        return _copy_time(job)
    copy = Kernel("strided" if job.on_gpu else "copy", 2 * footprint(part), part.numel())
    return [copy, constant_fill([whole])]


def _pad_dimensions(call: Call) -> Dimensions:
    widths = call["pad"]
    padded = [-1 - index // 2 for index, width in enumerate(widths) if not isinstance(width, int) or width]
    return alike(call, every(call[0], but=padded), stencil=functools.partial(_pad_stencil, call))


def _pad_stencil(call: Call, dim: int) -> Stencil | None:
    widths, at, mode = list(call["pad"]), -2 - 2 * dim, call.get("mode", "constant")
    before, after = widths[at : at + 2] or (0, 0)
    if not (before or after) or (mode != "constant" and min(before, after) < 0):
        return None
    size = call[0].shape[dim]

    def pad(part: Call, source: Any, ends: tuple[int, int]) -> Any:
        changed = [*widths[:at], *ends, *widths[at + 2 :]]
        return invoke(part, self=source, pad=changed) if any(changed) else source

    def wrap_around(part: Call, tile: Tile) -> Any:
        rows = torch.arange(tile.start - before, tile.stop - before, device=part[0].device) % size
        return pad(part, part[0].index_select(dim, rows), (0, 0))

    def run(part: Call, tile: Tile) -> Any:
        start, stop = tile.start - before, tile.stop - before
        if mode == "constant":
            return pad(part, tile.padded(part[0], start, stop, part["value"] or 0), (0, 0))
        ends = max(-start, 0), max(stop - size, 0)
        return tile.cropped(pad(part, part[0], ends), tile.offset + before - ends[0])

    if mode == "circular":
        return Stencil(None, wrap_around)
    return Stencil(Halo(1, -before, -before, mirrored=(before, after) if mode == "reflect" else (0, 0)), run)


def _select_scatter_dimensions(call: Call) -> Dimensions:
    full, rest = labels_with_and_without(call[0], call["dim"])
    return Dimensions({0: full, "src": rest}, [full])


rule("pad", dimensions=_pad_dimensions)
rule("constant_pad_nd", "copy", time=_fill_then_copy_time, dimensions=_pad_dimensions)
rule("slice_backward select_backward diagonal_backward", "copy", time=_fill_then_copy_time)
rule("slice_scatter", "copy", dimensions=along_dim)
rule("select_scatter", "copy", dimensions=_select_scatter_dimensions)
rule("diagonal_scatter as_strided_scatter diag_embed", "copy")

# Reordering.


def _shuffle_time(job: Job) -> list[Kernel]:
    """The time of kernels that find the source of each element by integer divisions."""
    passes = max(len(job.call["dims"]), 1) if job.name == "roll" else 1
    elements = max(job.call[0].numel(), written_elements(job.call))
    steps = passes * elements * (4 if job.name in ("im2col", "col2im") else 1)
    return [Kernel("shuffle", passes * traffic(job.call), steps, launches=passes)]


def _along_several_dimensions(call: Call) -> Dimensions:
    return alike(call, every(call[0], but=call["dims"])) if call["dims"] else Dimensions()


def _triangle_dimensions(call: Call) -> Dimensions:
    """A piece of `triu` or `tril` is masked by its positions in the whole matrix."""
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


def _shuffle_stencil(call: Call, dim: int) -> Stencil | None:
    factor = call[1]
    if dim < -2:
        return None
    if op_name(call.op) == "aten.pixel_unshuffle":
        return Stencil(Halo(factor, 0, factor - 1), lambda part, tile: invoke(part))
    return Stencil(Halo(1, 0, 0, factor), lambda part, tile: tile.cropped(invoke(part), tile.offset * factor))


rule("flip roll", "copy", time=_shuffle_time, dimensions=_along_several_dimensions)
rule("triu tril", "copy", time=_shuffle_time, dimensions=_triangle_dimensions)
rule("im2col", "copy", time=_shuffle_time)
rule("col2im unfold_backward", "copy", per_input(1), time=_shuffle_time)
for _rank in (1, 2, 3):
    rule(f"reflection_pad{_rank}d replication_pad{_rank}d", "copy", time=_shuffle_time)
    rule(f"reflection_pad{_rank}d_backward replication_pad{_rank}d_backward", "copy", per_input(1))
rule("pixel_shuffle pixel_unshuffle", "copy", dimensions=planes(3, _shuffle_stencil))
rule("rot90 channel_shuffle native_channel_shuffle", "copy")
