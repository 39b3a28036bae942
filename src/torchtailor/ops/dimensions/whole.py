"""Ops that are kept whole on purpose, and why. An op with no rule is kept whole too."""

from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, aten

_REASONS = {
    "the result's size depends on values": "nonzero where.default masked_select unique_consecutive _unique2",
    "every element may reach every result": "histc bincount",
    "rows are grouped by the values of the offsets": "_grouped_mm",
    "it addresses the storage, which a piece does not share": "as_strided view.dtype",
    "it yields no tensor": "item _local_scalar_dense sym_size equal _assert_async _assert_scalar",
}


def keep_whole(call: Call) -> Dimensions:
    return Dimensions()


DIMENSIONS.add(keep_whole, *aten(" ".join(_REASONS.values())), "transformers.grouped_mm_fallback")
