"""Gathering, scattering, joining, sorting and embeddings."""

import torch
from torch import Tensor

from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.kernels.cpu.sizes import (
    INDEX,
    aten,
    cast,
    copied,
    merges,
    nbytes,
    new,
    outputs,
    require,
    widened,
    workspace,
)

_SUM, _MEAN, _MAX = range(3)
_PARALLEL_GRAIN = 32768


@workspace("aten.embedding")
def _embedding(call: Call) -> int:
    return copied(call["indices"])


@workspace("aten.embedding_dense_backward")
def _embedding_backward(call: Call) -> int:
    return copied(call["indices"]) + copied(call["grad_output"])


@outputs(*aten("_embedding_bag.default _embedding_bag_forward_only.default"))
def _embedding_bag(call: Call) -> tuple[Tensor, ...]:
    weight, indices, offsets, scales = (
        call[name] for name in ("weight", "indices", "offsets", "per_sample_weights")
    )
    require(weight.dim() == 2, f"an embedding table is 2-D, but got {list(weight.shape)}")
    for name, tensor in (("indices", indices), ("offsets", offsets)):
        require(
            tensor.dtype in (torch.int32, torch.int64), f"{name} must be int32 or int64, not {tensor.dtype}"
        )
    require(scales is None or scales.numel() == indices.numel(), "expected one weight for each index")
    index_dtype = torch.promote_types(indices.dtype, offsets.dtype)
    bags = offsets.shape[0] - call["include_last_offset"]
    sums_directly = (
        call["mode"] == _SUM
        and weight.dtype != torch.float64
        and weight.stride(1) == 1
        and call["padding_idx"] < 0
    )
    bag_of_index = new((0,), index_dtype) if sums_directly else new((indices.numel() + 1,), index_dtype)[:-1]
    bag_sizes = new(offsets.shape, index_dtype)[:bags]
    winners = new((bags, weight.shape[1]) if call["mode"] == _MAX else (bags,), index_dtype)
    return new((bags, weight.shape[1]), weight.dtype), bag_of_index, bag_sizes, winners


@workspace(*aten("_embedding_bag _embedding_bag_forward_only"))
def _embedding_bag_scratch(call: Call) -> int:
    """Each index's bag is a running sum, computed in a copy before the last two results exist."""
    _, bag_of_index, bag_sizes, winners = call.result
    return copied(call["indices"]) + max(0, nbytes(bag_of_index) - nbytes(bag_sizes) - nbytes(winners))


@workspace("aten._embedding_bag_backward")
def _embedding_bag_backward(call: Call) -> int:
    if call["mode"] == _MAX or call["sparse"]:
        return copied(call["grad"])
    # The sorted indices, their order, each one's bag, and the bags again if forward did not keep them.
    return copied(call["grad"]) + nbytes(call["indices"]) * (3 if call["offset2bag"].numel() else 4)


@workspace("aten.index_select")
def _index_select(call: Call) -> int:
    data = call["self"]
    along_second = data.dim() > 1 and call["dim"] % data.dim() == 1
    return copied(call["index"]) + (copied(data) if along_second else 0)


@workspace(*aten("index.Tensor index_put index_put_ _index_put_impl_ _unsafe_index _unsafe_index_put"))
def _advanced_indexing(call: Call) -> int:
    """A mask becomes a list of positions. How many is known only from what is read or written."""
    indices, total = tensors_in(call["indices"]), 0
    for index in indices:
        if index.dtype not in (torch.bool, torch.uint8):
            total += cast(index, torch.int64)
        elif len(indices) == 1 and (selected := call.get("values", call.result)).dim():
            each = call["self"].numel() // max(1, index.numel())
            total += selected.numel() // max(1, each) * index.dim() * INDEX
    return total


def _moves_whole_rows(call: Call) -> bool:
    """An index expanded along all but the first dimension has a kernel of its own."""
    data, index, source = call["self"], call["index"], call.get("src", call.result)
    return (
        index.dim() > 1
        and call["dim"] % index.dim() == 0
        and not any(index.stride()[1:])
        and data.shape[1:] == index.shape[1:]
        and data.is_contiguous()
        and source.is_contiguous()
    )


@workspace(*aten("gather scatter_add scatter_add_ scatter_reduce scatter_reduce_"))
def _gather_or_accumulate(call: Call) -> int:
    return 0 if _moves_whole_rows(call) else widened(call.result)


@workspace(*aten("scatter scatter_"))
def _scatter(call: Call) -> int:
    return widened(call.result)


def masked_select_peak(elements: int, selected_bytes: int, dense: bool = True) -> int:
    """The mask is summed in 64 bits before the result exists; in parallel it also gets a prefix sum."""
    if dense and (elements < _PARALLEL_GRAIN or torch.get_num_threads() == 1):
        return max(elements * INDEX, selected_bytes)
    return 2 * elements * INDEX + selected_bytes


@workspace("aten.masked_select")
def _masked_select(call: Call) -> int:
    data, mask, selected = call["self"], call["mask"], nbytes(call.result)
    dense = data.shape == mask.shape and data.is_contiguous() and mask.is_contiguous()
    return (
        masked_select_peak(torch.broadcast_shapes(data.shape, mask.shape).numel(), selected, dense) - selected
    )


@workspace(*aten("masked_scatter masked_scatter_"))
def _masked_scatter(call: Call) -> int:
    return copied(call["source"])


@workspace("aten.cat")
def _cat(call: Call) -> int:
    """A piece of another dtype is staged in its own dtype."""
    return max((nbytes(tensor) for tensor in call["tensors"] if tensor.dtype != call.result.dtype), default=0)


@workspace("aten.roll")
def _roll(call: Call) -> int:
    dims = call["dims"]
    # It rolls one dimension at a time, and holds each stage until the last.
    return nbytes(call.result) * (len(dims) - 1) if dims else copied(call["self"])


@workspace(*aten("tril triu"))
def _triangle(call: Call) -> int:
    data = call["self"]
    return copied(data) if 0 in data.stride() or not merges(data, range(data.dim() - 2)) else 0


@workspace("aten.sort")
def _sort(call: Call) -> int:
    data = call["self"]
    return int(data.shape[call["dim"]] * INDEX) if data.dim() else 0


@workspace(*aten("median.default nanmedian.default"))
def _median(call: Call) -> int:
    return nbytes(call["self"])


@workspace("aten.kthvalue")
def _kth_value(call: Call) -> int:
    return nbytes(call["self"]) + int(call["self"].numel() * INDEX)


@workspace(*aten("bucketize.Tensor searchsorted.Tensor"))
def _search(call: Call) -> int:
    return sum(map(copied, tensors_in(call.args)))
