"""A tensor's place in its storage, and the signature that memoises a call."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchtailor._torch.storage import QUANTISED, tensor_on


class Layout(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
        return tensor_on(storage, *self)

    def on_meta(self) -> Tensor:
        if self.dtype in QUANTISED:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    @property
    def byte_range(self) -> tuple[int, int]:
        """From its first byte to just past its last."""
        start = self.offset * self.dtype.itemsize
        if 0 in self.shape:
            return start, start
        span = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return start, start + span * self.dtype.itemsize


def map_leaves(kind: type, convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert each `kind` in an op's arguments or result."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, list):
        return [map_leaves(kind, convert, item) for item in value]
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        return tuple([map_leaves(kind, convert, item) for item in value])
    if isinstance(value, dict):
        return {name: map_leaves(kind, convert, item) for name, item in value.items()}
    return value


_PLAIN = {type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format}


def signature(values: Any, tensors: list[Tensor]) -> tuple[Hashable, ...]:
    """All that a rule may know of these arguments. Their tensors are appended to `tensors`."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or kind in _PLAIN:
            parts.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            if value.layout is torch.strided and not value.is_nested:
                parts.append((value.shape, value.stride(), value.dtype, value.requires_grad))
            else:
                parts.append(object())  # equal to nothing, so never memoised
        elif kind is list or kind is tuple:
            parts.append(signature(value, tensors))
        elif kind is float or kind is bool or kind is complex:
            parts.append((kind, value))  # 1 == 1.0 == True, yet they promote differently
        else:
            # Not the object itself: a key must keep no storage or packed weight alive.
            parts.append((kind, hash(value) if isinstance(value, torch.ScriptObject) else None))
    return tuple(parts)
