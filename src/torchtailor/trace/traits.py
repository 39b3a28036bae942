"""How an op treats its tensors, read from its schema."""

import functools
from dataclasses import dataclass

import torch

from torchtailor._torch.schema import Op, op_name, parameters, returns

# They share memory with their input, though their schemas do not say so.
_UNDECLARED_VIEWS = {
    "aten._unsafe_view",
    "aten.unsafe_split",
    "aten.unsafe_split_with_sizes",
    "aten._sparse_coo_tensor_with_dims_and_tensors",
    "aten._sparse_compressed_tensor_unsafe",
}
_METADATA_WRITES = {"aten.set_", "aten._coalesced_", "aten.record_stream", "aten.detach_"}
_RESIZES = {"aten.resize_", "aten.resize_as_"}
_UNTAGGED_READS = {
    "aten._pack_padded_sequence",
    "aten._nested_tensor_from_mask_left_aligned",
    "torchvision.nms",
}


@dataclass(frozen=True, slots=True)
class Traits:
    name: str
    overload: str
    is_marker: bool
    """It only talks to torch's profiler."""
    is_view: bool
    """It makes or changes a view, and touches no data."""
    is_random: bool
    is_uninitialised: bool
    """Any values will do for its result."""
    ignores_values: bool
    """Like `ones_like`, it takes only a shape and a dtype from its input."""
    reads_values: bool
    """The shape of its result, or a Python value that it returns, may depend on values."""
    written: tuple[int, ...]
    """The positions of the parameters that it writes to."""


@functools.cache
def traits_of(op: Op) -> Traits:
    name = op_name(op)
    short = name.partition(".")[2]
    is_aten = op.namespace == "aten"
    written = tuple(position for position, parameter in enumerate(parameters(op)) if parameter.written)
    returns_views = not written and any(aliases is not None for aliases in returns(op))
    changes_view = (torch.Tag.inplace_view in op.tags and name not in _RESIZES) or name in _METADATA_WRITES
    reads_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return Traits(
        name=name,
        overload=str(op),
        is_marker=op.namespace == "profiler",
        is_view=(is_aten and returns_views) or changes_view or name in _UNDECLARED_VIEWS,
        # Nothing says whether another library's op is pure, so its values are as unknown as random ones.
        is_random=torch.Tag.nondeterministic_seeded in op.tags or not is_aten,
        is_uninitialised=is_aten and "empty" in short and not written,
        ignores_values=is_aten and not written and (short.endswith("_like") or short.startswith("new_")),
        reads_values=bool(reads_tags.intersection(op.tags)) or name in _UNTAGGED_READS,
        written=written,
    )
