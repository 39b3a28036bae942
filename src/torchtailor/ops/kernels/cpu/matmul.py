"""Matrix products. BLAS packs operands outside the allocator, so only copies of odd strides show."""

from math import prod

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import aten, new, outputs, require, round_up, transposing, workspace

_GROUPED_ALIGNMENT = 16
# Below this many multiply-adds a matrix, a batched product is a plain loop over the strides.
_SMALL_PRODUCT = 400


def _blas_reads(matrix: Tensor) -> bool:
    """Whether the last two dimensions are stored by rows or by columns."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return (across == 1 and down >= max(1, columns)) or (down == 1 and across >= max(1, rows))


def _matrix_copy(matrix: Tensor) -> int:
    """One matrix of a batch is copied at a time."""
    if _blas_reads(matrix) or matrix.is_contiguous():
        return 0
    return matrix.shape[-2] * matrix.shape[-1] * matrix.element_size()


@workspace(*aten("mm addmm addmm_ _addmm_activation addbmm addbmm_"))
def _product(call: Call) -> int:
    if call.get("mat1") is None and call.get("batch1") is None:
        return _matrix_copy(call[0]) + _matrix_copy(call[1])
    # The term to add is first copied into the result.
    return max(transposing(call[0], call.result), _matrix_copy(call[1]) + _matrix_copy(call[2]))


@workspace(*aten("bmm baddbmm baddbmm_"))
def _batched_product(call: Call) -> int:
    left, right = call.get("batch1", call[0]), call.get("batch2", call[1])
    if left.shape[1] * left.shape[2] * right.shape[2] < _SMALL_PRODUCT:
        return 0
    return _matrix_copy(left) + _matrix_copy(right)


@workspace(*aten("mv addmv addmv_"))
def _matrix_vector(call: Call) -> int:
    return _matrix_copy(call.get("mat", call[0]))


@workspace("aten._trilinear")
def _trilinear(call: Call) -> int:
    """For each index of one dimension, it contracts the first two operands, then that and the third."""
    sizes: dict[int, int] = {}
    for operand, missing in (("i1", "expand1"), ("i2", "expand2"), ("i3", "expand3")):
        dims = [dim for dim in range(call[operand].dim() + len(call[missing])) if dim not in call[missing]]
        sizes.update(zip(dims, call[operand].shape, strict=True))
    sizes.pop(call["unroll_dim"])
    summed = set(call["sumdim"])
    absent = (set(call["expand1"]) & set(call["expand2"])) | (summed & set(call["expand3"]))
    slices = (prod(size for dim, size in sizes.items() if dim not in gone) for gone in (absent, summed))
    return int(sum(slices) * call.result.element_size())


@outputs("aten._grouped_mm.default")
def _grouped(call: Call) -> Tensor:
    left, right, offsets = call["self"], call["mat2"], call["offs"]
    _check_grouped(left, right, offsets)
    require(call["bias"] is None, "a grouped product takes no bias")
    require(
        call["out_dtype"] in (None, left.dtype), "a grouped product's output has the dtype of its operands"
    )
    groups = [
        operand.shape[0] for operand in (left, right, offsets) if operand is not None and operand.dim() != 2
    ]
    require(
        len(set(groups)) == 1, f"the operands of a grouped product disagree on the number of groups: {groups}"
    )
    rows = (groups[0], left.shape[-2]) if left.dim() == right.dim() else (left.shape[-2],)
    shape = (*rows, right.shape[-1])
    padded = new((*rows, round_up(shape[-1], _GROUPED_ALIGNMENT // left.element_size())), left.dtype)
    return torch.empty_strided(shape, padded.stride(), dtype=left.dtype, device="meta")


def _check_grouped(left: Tensor, right: Tensor, offsets: Tensor | None) -> None:
    operands = f"{left.dtype} {list(left.shape)} and {right.dtype} {list(right.shape)}"
    ranks = {left.dim(), right.dim()}
    require(ranks <= {2, 3}, f"a grouped product needs 2-D or 3-D operands, but got {operands}")
    require(
        left.dtype == right.dtype and left.dtype in (torch.float32, torch.bfloat16, torch.float16),
        f"a grouped product needs one of float32, bfloat16 and float16, but got {operands}",
    )
    require(ranks == {2} or left.shape[-1] == right.shape[-2], f"cannot multiply {operands}")
    require(
        (offsets is not None) == (2 in ranks),
        "a grouped product takes offsets exactly when an operand is 2-D",
    )
    require(
        offsets is None or (offsets.dim(), offsets.dtype) == (1, torch.int32), "offsets must be 1-D int32"
    )
    for matrix in (left, right):
        require(
            _blas_reads(matrix)
            and max(matrix.stride()[-2:]) * matrix.element_size() % _GROUPED_ALIGNMENT == 0,
            f"a grouped product needs rows or columns a multiple of 16 bytes apart, but got {operands}",
        )
