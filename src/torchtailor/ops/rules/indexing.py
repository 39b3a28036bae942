"""Rules for lookups and scatters. Only those that accumulate do arithmetic.

The dimension that is indexed cannot be cut, except in an embedding. The updates of a scatter can, if they
add up or if it takes their extreme: each piece then gives a partial result.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchtailor._torch.schema import op_name
from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.axis import Combiner
from torchtailor.ops.dimensions.rule import Dimensions, Label, Piece, Runner, alike, every, invoke, keep_whole
from torchtailor.ops.formulas import elements, per_input
from torchtailor.ops.registry import rule
from torchtailor.ops.rules.movement import rearrange_time
from torchtailor.ops.work import Job, footprint, read, traffic, written

_CACHE_LINE = 64
# On a CPU, finding a row costs as much as copying this many elements.
_ROW_START = 10
_UPDATES = "updates"


def gather_time(job: Job) -> list[Kernel]:
    """The time of a lookup, which reads only the chosen part of its source."""
    source, *indices = read(job.call)
    chosen = max(tensor.numel() for tensor in (*indices, *job.call.outputs))
    scattered = job.name.startswith("nll_loss")
    fetched = min(footprint(source), chosen * (_CACHE_LINE if scattered else source.element_size()))
    whole_rows = job.name in ("embedding", "index_select")
    moved = traffic(job.call) - footprint(source) + fetched
    starts = _ROW_START * indices[0].numel() if whole_rows and not job.on_gpu else 0
    return [Kernel("copy" if whole_rows else "indexing", moved, chosen + starts)]


def scatter_time(job: Job) -> list[Kernel]:
    """The time of a scatter, which touches only the updated places, after making any new result."""
    inputs, outputs = read(job.call), written(job.call)
    if not inputs or not outputs:
        return rearrange_time(job)
    result = outputs[0]
    has_base = len(inputs) > 1 and inputs[0].shape == result.shape
    sources = inputs[1:] if job.name == "nll_loss_backward" else inputs
    updates = sources[1:] if has_base or job.name == "nll_loss_backward" else sources
    count = max(tensor.numel() for tensor in updates)
    update = Kernel("indexing", sum(map(footprint, updates)) + 2 * count * result.element_size(), count)
    if job.is_in_place:
        return [update]
    return [update, Kernel("copy", (1 + has_base) * footprint(result), result.numel())]


# Embeddings.


def _embedding_dimensions(call: Call) -> Dimensions:
    # Gradients scaled by frequency need all indices, and sparse ones cannot flow into a slice.
    tokens = [None] * call["indices"].ndim if call["scale_grad_by_freq"] else every(call["indices"])
    rows = None if call["sparse"] or call["scale_grad_by_freq"] else "rows"
    width = None if call["sparse"] else "width"
    return Dimensions(
        {"weight": [rows, width], "indices": tokens},
        [[*tokens, width]],
        reduced={"rows": "sum"},
        run={"rows": _look_up_own_rows},
    )


def _look_up_own_rows(call: Call, piece: Piece) -> Tensor:
    """Run an embedding on some of its table's rows. Other indices give zeros, so the pieces add up."""
    indices, device = call["indices"], call["indices"].device
    own = torch.full((piece.whole_length,), -1, device=device)
    own[piece.positions(device)] = torch.arange(piece.length, device=device)
    local = own.index_select(0, indices.flatten()).view(indices.shape)  # Still rejects a bad index.
    rows: Tensor = invoke(call, indices=local.clamp(min=0), padding_idx=-1)
    if call["padding_idx"] >= 0:
        rows = torch.where((indices == call["padding_idx"])[..., None], rows.detach(), rows)
    return rows.masked_fill((local < 0)[..., None], 0)


def _bag_flops(call: Call) -> int:
    """Each looked-up row is added to its bag, after its weight if it has one."""
    rows = call["indices"].numel() * call[0].shape[-1]
    return int(rows if call["per_sample_weights"] is None else 2 * rows)


rule("embedding", "indexing", time=gather_time, dimensions=_embedding_dimensions)
rule("embedding_dense_backward", "indexing", per_input(1))
rule("embedding_renorm", "indexing", lambda call: 3 * call["indices"].numel() * call[0].shape[-1])
rule(
    "_embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward",
    "indexing",
    _bag_flops,
)
rule(
    "_embedding_bag_per_sample_weights_backward",
    "indexing",
    lambda call: 2 * call["indices"].numel() * call[0].shape[-1],
)

# Indexing along one dimension.


def _index_select_dimensions(call: Call) -> Dimensions:
    index = [call["dim"] % max(call[0].ndim, 1)]
    return Dimensions({0: every(call[0], but=index), "index": index}, [every(call.result)])


def _index_add_dimensions(call: Call) -> Dimensions:
    labels = every(call[0], but=[call["dim"]])
    if "index_copy" in op_name(call.op) or not call[0].ndim:
        return Dimensions({0: labels, "source": labels}, [labels])
    source = [_UPDATES if label is None else label for label in labels]
    return Dimensions(
        {0: labels, "index": [_UPDATES], "source": source}, [labels], **_partial("sum", _add_some)
    )


def _partial(combiner: Combiner, run: Runner) -> dict[str, Any]:
    return {"reduced": {_UPDATES: combiner}, "run": {_UPDATES: run}, "copying": [_UPDATES]}


def _add_some(call: Call, piece: Piece) -> Any:
    """Only the first piece adds to the op's first argument."""
    base = call[0].clone() if piece.start == 0 else torch.zeros_like(call[0])
    return invoke(call, self=base)


def _extreme_of_some(call: Call, piece: Piece) -> Any:
    """Every piece gets the whole index, so that the first can tell which entries no update reaches."""
    base, dim, index = call[0], call["dim"] % call[0].ndim, call["index"]
    largest = math.inf if base.is_floating_point() else torch.iinfo(base.dtype).max
    smallest = -math.inf if base.is_floating_point() else torch.iinfo(base.dtype).min
    neutral = smallest if call["reduce"] == "amax" else largest
    if piece.start:
        base = torch.full_like(base, neutral)
    else:
        base = base.clone() if call["include_self"] else base.scatter(dim, index, neutral)
    return invoke(call, self=base, index=piece.of(index, dim), include_self=True)


def _uncuttable(call: Call) -> list[int]:
    """The indexed dimension and those in which the tensors differ, since these ops do not broadcast."""
    lengths = zip(*(tensor.shape for tensor in call.inputs), strict=False)
    return [call["dim"], *(dim for dim, each in enumerate(lengths) if len(set(each)) > 1)]


def _gather_dimensions(call: Call) -> Dimensions:
    whole = _uncuttable(call)
    index = every(call["index"], but=[dim for dim in whole[1:] if dim != whole[0] % call[0].ndim])
    return Dimensions({0: every(call[0], but=whole), "index": index}, [index])


def _scatter_dimensions(call: Call) -> Dimensions:
    return alike(call, every(call[0], but=_uncuttable(call)))


def _scatter_reduce_dimensions(call: Call) -> Dimensions:
    labels, dim, reduce = every(call[0], but=_uncuttable(call)), call["dim"], call.get("reduce", "sum")
    adds = reduce == "sum" and call.get("include_self", True)
    if not labels or call["index"].shape[dim] != call["src"].shape[dim] or call[0].dtype == torch.bool:
        return _scatter_dimensions(call)
    updates: list[Any] = [*labels]
    updates[dim] = _UPDATES
    if adds:
        return Dimensions(
            {0: labels, "index": updates, "src": updates}, [labels], **_partial("sum", _add_some)
        )
    if reduce in ("amax", "amin"):
        partial = _partial("max" if reduce == "amax" else "min", _extreme_of_some)
        return Dimensions({0: labels, "index": labels, "src": updates}, [labels], **partial)
    return _scatter_dimensions(call)


def _scatter_flops(call: Call) -> int:
    return elements(call["index"]) if call.get("reduce") else 0


def _one_hot_dimensions(call: Call) -> Dimensions:
    if call["num_classes"] < 0:
        return Dimensions()
    return Dimensions({0: every(call[0])}, [[*every(call[0]), None]])


def _repeat_interleave_dimensions(call: Call) -> Dimensions:
    if call["dim"] is None or not call[0].ndim:
        return Dimensions()
    dim = call["dim"] % call[0].ndim
    output = [(dim, "copies") if other == dim else other for other in range(call[0].ndim)]
    runs: dict[Label, Any] = {
        dim: lambda part, piece: invoke(part, output_size=None),
        "copies": lambda part, piece: invoke(part, repeats=piece.length, output_size=None),
    }
    return Dimensions({0: every(call[0])}, [output], run=runs, sizes={"copies": call["repeats"]})


rule("index_select", "indexing", time=gather_time, dimensions=_index_select_dimensions)
rule("index_add index_add_", "indexing", per_input(1, "source"), dimensions=_index_add_dimensions)
rule("index_copy index_copy_", "indexing", dimensions=_index_add_dimensions)
rule("index_reduce", "indexing", per_input(1, "source"))
rule("gather", "indexing", time=gather_time, dimensions=_gather_dimensions)
rule("scatter scatter_", "indexing", _scatter_flops, dimensions=_scatter_dimensions)
rule("scatter_reduce scatter_reduce_", "indexing", _scatter_flops, dimensions=_scatter_reduce_dimensions)
rule("scatter_add scatter_add_", "indexing", per_input(1, "index"), dimensions=_scatter_reduce_dimensions)
rule("one_hot", dimensions=_one_hot_dimensions)
rule("repeat_interleave.self_int", dimensions=_repeat_interleave_dimensions)
rule("index_fill repeat_interleave max_unpool2d max_unpool3d value_selecting_reduction_backward", "indexing")

# Advanced indexing and masks.


def _advanced_labels(call: Call) -> tuple[list[Any], list[Any], list[Any]] | None:
    """Label the source, the indices and the selection of `source[indices]`; `None` if an index is a mask."""
    indices = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    if not indices or any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return None
    source = every(call[0], but=indices)
    picks = [f"pick {dim}" for dim in range(max(index.ndim for index in indices.values()))]
    rest = [label for label in source if label is not None]
    at = min(indices) if max(indices) - min(indices) < len(indices) else 0
    return source, picks, [*rest[:at], *picks, *rest[at:]]


def _index_dimensions(call: Call) -> Dimensions:
    if not (labels := _advanced_labels(call)):
        return Dimensions()
    source, picks, selected = labels
    return Dimensions({0: source, "indices": [picks] * len(call["indices"])}, [selected])


def _index_put_dimensions(call: Call) -> Dimensions:
    if not (labels := _advanced_labels(call)):
        return Dimensions()
    source, _, selected = labels
    return Dimensions({0: source, "values": selected}, [source])


def _index_put_flops(call: Call) -> int:
    return elements(call["values"]) if call["accumulate"] else 0


rule("index _unsafe_index take", "indexing", time=gather_time)
rule("index.Tensor", dimensions=_index_dimensions)
rule("index_put index_put_", "indexing", _index_put_flops, dimensions=_index_put_dimensions)
rule("_index_put_impl _unsafe_index_put", "indexing", _index_put_flops)
rule("_unsafe_masked_index_put_accumulate", "indexing", per_input(1, "values"))
rule("put", "indexing", lambda call: call["accumulate"] * elements(call["source"]))
rule("_unsafe_masked_index masked_scatter masked_scatter_backward nonzero_static", "indexing")
rule("nonzero masked_select", "indexing", dimensions=keep_whole)  # The result's size depends on values.
rule("bincount histc", "indexing", per_input(1), dimensions=keep_whole)  # Any element may reach any bin.
rule("histogram", "indexing", per_input(1))
