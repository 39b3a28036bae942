"""Example values for given sizes, from those with symbolic ones."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage

from torchtailor._torch.export import storage_key
from torchtailor._torch.storage import tensor_on


def example_at(value: Tensor, size_of: Callable[[Any], Any], storages: dict[int, UntypedStorage]) -> Tensor:
    """Return the value on `meta`. Those that shared memory do so again, through `storages`."""
    if (key := storage_key(value)) not in storages:
        storages[key] = UntypedStorage(size_of(value.untyped_storage().nbytes()), device="meta")
    shape, strides = ([size_of(size) for size in sizes] for sizes in (value.shape, value.stride()))
    return tensor_on(storages[key], value.dtype, size_of(value.storage_offset()), shape, strides)
