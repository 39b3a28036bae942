"""Lookups and scatters. The dimension that is indexed stays whole, except in an embedding."""

from typing import Any

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, Piece, alike, aten, every, invoke


@DIMENSIONS.register("aten.embedding")
def _embedding(call: Call) -> Dimensions:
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
    indices, device = call["indices"], call["indices"].device
    own = torch.full((piece.whole_length,), -1, device=device)
    own[piece.positions(device)] = torch.arange(piece.length, device=device)
    local = own.index_select(0, indices.flatten()).view(indices.shape)  # Still rejects a bad index.
    rows: Tensor = invoke(call, indices=local.clamp(min=0), padding_idx=-1)
    if call["padding_idx"] >= 0:
        rows = torch.where((indices == call["padding_idx"])[..., None], rows.detach(), rows)
    return rows.masked_fill((local < 0)[..., None], 0)


@DIMENSIONS.register("aten.one_hot")
def _one_hot(call: Call) -> Dimensions:
    if call["num_classes"] < 0:
        return Dimensions()
    return Dimensions({0: every(call[0])}, [[*every(call[0]), None]])


@DIMENSIONS.register("aten.index_select")
def _index_select(call: Call) -> Dimensions:
    index = [call["dim"] % max(call[0].ndim, 1)]
    return Dimensions({0: every(call[0], but=index), "index": index}, [every(call.result)])


@DIMENSIONS.register(*aten("index_add index_add_ index_copy index_copy_"))
def _index_add(call: Call) -> Dimensions:
    labels = every(call[0], but=[call["dim"]])
    return Dimensions({0: labels, "source": labels}, [labels])


def _unequal(call: Call) -> list[int]:
    """The indexed dimension, and those where the tensors differ: these ops do not broadcast."""
    lengths = zip(*(tensor.shape for tensor in call.inputs), strict=False)
    return [call["dim"], *(dim for dim, each in enumerate(lengths) if len(set(each)) > 1)]


@DIMENSIONS.register("aten.gather")
def _gather(call: Call) -> Dimensions:
    whole = _unequal(call)
    index = every(call["index"], but=[dim for dim in whole[1:] if dim != whole[0] % call[0].ndim])
    return Dimensions({0: every(call[0], but=whole), "index": index}, [index])


@DIMENSIONS.register(*aten("scatter scatter_ scatter_add scatter_add_ scatter_reduce"))
def _scatter(call: Call) -> Dimensions:
    return alike(call, every(call[0], but=_unequal(call)))


def _advanced(call: Call) -> tuple[list[Any], list[Any], list[Any]] | None:
    """The labels of the source, of the indices and of what they select. Masks select by their values."""
    indices = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    if not indices or any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        return None
    source = every(call[0], but=indices)
    picks = [f"pick {dim}" for dim in range(max(index.ndim for index in indices.values()))]
    rest = [label for label in source if label is not None]
    at = min(indices) if max(indices) - min(indices) < len(indices) else 0
    return source, picks, [*rest[:at], *picks, *rest[at:]]


@DIMENSIONS.register("aten.index.Tensor")
def _index(call: Call) -> Dimensions:
    if not (labels := _advanced(call)):
        return Dimensions()
    source, picks, selected = labels
    return Dimensions({0: source, "indices": [picks] * len(call["indices"])}, [selected])


@DIMENSIONS.register(*aten("index_put index_put_"))
def _index_put(call: Call) -> Dimensions:
    if not (labels := _advanced(call)):
        return Dimensions()
    source, _, selected = labels
    return Dimensions({0: source, "values": selected}, [source])
