"""Copies of whole storages, under the views that a block had of them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchtailor._torch.storage import dense_parts, is_wrapper, rebuild_wrapper, storage_key

_PLAIN_TYPES = (Tensor, nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def plain_parts(tensor: Tensor) -> list[Tensor]:
    return [tensor] if is_plain(tensor) else [part for part in dense_parts(tensor) if not part.is_nested]


def key_of(tensor: Tensor) -> int:
    return storage_key(tensor.untyped_storage())


def copy_storage(tensor: Tensor) -> Tensor:
    """All of the storage that `tensor` views, as a flat tensor."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((length,), (1,), 0).clone()


class View(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on(self, flat: Tensor) -> Tensor:
        typed = flat if flat.dtype == self.dtype else flat.view(self.dtype)
        return typed.as_strided(self.shape, self.stride, self.offset)


def moved(tensor: Tensor, copies: Mapping[int, Tensor]) -> Tensor:
    """`tensor` on the copy of its storage, if it has one."""
    if is_wrapper(tensor):
        has_copy = any(key_of(part) in copies for part in plain_parts(tensor))
        return rebuild_wrapper(tensor, lambda part: moved(part, copies)) if has_copy else tensor
    copy = copies.get(key_of(tensor)) if tensor.layout is torch.strided and not tensor.is_nested else None
    return tensor if copy is None else View.of(tensor).on(copy)
