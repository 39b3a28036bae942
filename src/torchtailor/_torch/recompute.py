"""What recomputation needs of autograd's insides: its saving hooks, version counters and dispatch modes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torchtailor._torch.autograd import own_saving_hooks
from torchtailor._torch.intercept import Intercept

SavingHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

PARAMETER_TABLE = "_parameters"


class InterceptAll(Intercept):
    """Also hands over `cond`, flex attention and their kin, which a plain mode refuses."""

    supports_higher_order_operators = True


def is_recorded() -> bool:
    """Whether a checkpoint of ours is watching this thread's ops."""
    return any(isinstance(mode, InterceptAll) for mode in _get_current_dispatch_mode_stack())


def unchanged(value: Any) -> Any:
    return value


def saving_hooks() -> SavingHooks:
    """How autograd would pack and unpack a tensor that is saved now."""
    return _C._autograd._top_saved_tensors_default_hooks(False) or (unchanged, unchanged)


def noticing_saves(notice: Callable[[Tensor], None]) -> saved_tensors_hooks:
    """Tell `notice` of each saved tensor, and leave the saving to the hooks in force."""
    pack, unpack = saving_hooks()

    def noticing(tensor: Tensor) -> Any:
        notice(tensor)
        return pack(tensor)

    hooks = own_saving_hooks(noticing, unpack)
    hooks.pack_hook.__qualname__ = getattr(pack, "__qualname__", "")  # `open_checkpoint` goes by it
    return hooks


def views_a_weight(tensor: Tensor) -> bool:
    return isinstance(tensor._base, torch.nn.Parameter)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versioned_alias(tensor: Tensor) -> Tensor:
    """A detached alias that shares the version counter, even when it is made below autograd."""
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def version_witness(tensor: Tensor) -> Tensor:
    """An empty tensor whose version follows that of `tensor`, without keeping its memory alive."""
    witness = tensor.detach()
    if not witness.is_inference():
        witness.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return witness


def unreadable(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A tensor with this layout and no memory. Reading it raises."""
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, stride, strict=True))
    storage: Any = _C._construct_storage_from_data_pointer(0, device, span * dtype.itemsize)
    tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, stride)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


@functools.cache
def gathers_its_weights(cls: type) -> bool:
    """Whether `fully_shard` made this class. By name, since importing FSDP is slow."""
    return any(base.__name__ == "FSDPModule" for base in cls.__mro__)
