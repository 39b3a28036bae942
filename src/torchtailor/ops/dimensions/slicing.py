"""Ops that work along some dimensions, and leave the others alone."""

from typing import Any

from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, alike, aten, every

_ALONG_ONE = """
    softmax _softmax _safe_softmax log_softmax _log_softmax cumsum cumprod logcumsumexp cummax cummin sort
    argsort topk glu diff slice_scatter tensor_split.sections tensor_split.indices
"""


@DIMENSIONS.register(*aten(_ALONG_ONE))
def _along(call: Call) -> Dimensions:
    return alike(call, every(call[0], but=[call["dim"]]))


@DIMENSIONS.register(*aten("flip roll"))
def _along_several(call: Call) -> Dimensions:
    return alike(call, every(call[0], but=call["dims"])) if call["dims"] else Dimensions()


@DIMENSIONS.register(*aten("slice narrow.default"))
def _slice(call: Call) -> Dimensions:
    dim, start = call["dim"] % call[0].ndim, call["start"] or 0
    length, kept = call[0].shape[dim], call.result.shape[dim]
    if call.get("step", 1) != 1 or not isinstance(start, int):
        return _along(call)
    before = slice(start, None).indices(length)[0]
    margins, run = {dim: (before, length - before - kept)}, {dim: lambda part, piece: part[0][...]}
    return alike(call, every(call[0]), margins=margins, sizes={dim: kept}, run=run)


def _in_parts(whole: Any, parts: list[Any], dim: int) -> tuple[list[Any], list[Any], dict[Any, Any]]:
    """The labels of a tensor and of its parts. If these are of one length, each can be cut alike."""
    if len({part.shape[dim] for part in parts}) != 1:
        return every(whole, but=[dim]), every(whole, but=[dim]), {}
    joined = [("parts", dim) if other == dim else other for other in range(whole.ndim)]
    return joined, every(whole), {"sizes": {"parts": len(parts)}, "whole": ["parts"]}


@DIMENSIONS.register(*aten("split split_with_sizes chunk"))
def _split(call: Call) -> Dimensions:
    dim, count = call["dim"] % call[0].ndim, len(call.outputs)
    joined, part, details = _in_parts(call[0], call.outputs, dim)
    run = {dim: lambda pieces, piece: list(pieces[0].tensor_split(count, dim))}
    return Dimensions({0: joined}, [part] * count, run=run, **details)


@DIMENSIONS.register(*aten("cat concat concatenate"))
def _cat(call: Call) -> Dimensions:
    # `cat` skips tensors of shape (0,), whatever the rank of the others. An empty KV cache is one.
    used = [tensor.shape != (0,) for tensor in call[0]]
    parts = [tensor for tensor, is_used in zip(call[0], used, strict=True) if is_used]
    joined, part, details = _in_parts(call.result, parts, call["dim"] % call.result.ndim)
    return Dimensions({0: [part if is_used else () for is_used in used]}, [joined], **details)


def _with_and_without(tensor: Any, dim: int) -> tuple[list[int | None], list[int | None]]:
    labels = every(tensor, but=[dim])
    return labels, [label for label in labels if label is not None]


@DIMENSIONS.register(*aten("select unbind"))
def _select(call: Call) -> Dimensions:
    full, rest = _with_and_without(call[0], call["dim"])
    return Dimensions({0: full}, [rest] * len(call.outputs))


@DIMENSIONS.register("aten.select_scatter")
def _select_scatter(call: Call) -> Dimensions:
    full, rest = _with_and_without(call[0], call["dim"])
    return Dimensions({0: full, "src": rest}, [full])


@DIMENSIONS.register("aten.stack")
def _stack(call: Call) -> Dimensions:
    full, rest = _with_and_without(call.result, call["dim"])
    return Dimensions({0: [rest] * len(call[0])}, [full])


@DIMENSIONS.register("aten.unfold")
def _unfold(call: Call) -> Dimensions:
    labels = every(call[0], but=[call["dimension"]])
    return Dimensions({0: labels}, [[*labels, None]])


@DIMENSIONS.register(*aten("pad constant_pad_nd"))
def _pad(call: Call) -> Dimensions:
    widths = call["pad"]
    padded = [-1 - index // 2 for index, width in enumerate(widths) if not isinstance(width, int) or width]
    return alike(call, every(call[0], but=padded))
