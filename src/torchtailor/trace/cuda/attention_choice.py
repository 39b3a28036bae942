"""Which kernel CUDA gives to `scaled_dot_product_attention`, after `transformers/cuda/sdp_utils.cpp`."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchtailor._torch.cuda import attention_priority, torch_is_at_least

Capability = tuple[int, int]

_HALVES = (torch.float16, torch.bfloat16)
_BUILT_IN_ORDER = ["flash", "efficient", "math", "cudnn"]
_CUDNN_FIRST = ["cudnn", "flash", "efficient", "math"]
_AMPERE = (8, 0)
_LITTLE_SHARED_MEMORY = ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))


@dataclass(frozen=True)
class Attention:
    """The arguments of one call."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def needs_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.operands)


def choose_kernel(call: Attention, capability: Capability) -> str | None:
    """`"cudnn"`, `"flash"`, `"efficient"` or `"math"`; `None` if the user has switched off all that apply."""
    could_fuse = _could_fuse(call)
    for name in _priority(capability):
        is_enabled, accepts = _KERNELS[name]
        if is_enabled() and (name == "math" or could_fuse) and accepts(call, capability):
            return name
    return None


def _priority(capability: Capability) -> list[str]:
    """torch changes its own order at its first call on a GPU. Any other order is the user's."""
    order = attention_priority()
    if order not in (_BUILT_IN_ORDER, _CUDNN_FIRST):
        return order
    prefers_cudnn = capability[0] in (9, 10) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    is_users = order == _CUDNN_FIRST and not torch.cuda.is_initialized()
    return _CUDNN_FIRST if prefers_cudnn or is_users else _BUILT_IN_ORDER


def _could_fuse(call: Attention) -> bool:
    query, key, value = call.operands
    return (
        query.dim() == key.dim() == value.dim() == 4
        and len(query) == len(key) == len(value)
        and all(tensor.stride(-1) == 1 or query.shape[-1] == 1 for tensor in call.operands)
        and (call.attn_mask is None or call.attn_mask.stride(-1) == 1)
    )


def _heads_match(call: Attention, *, groups: bool) -> bool:
    query, key, value = (tensor.shape[1] for tensor in call.operands)
    is_shared = call.enable_gqa or (key == 1 and torch_is_at_least(2, 14))
    return key == value and (query == key or (groups and is_shared and query % key == 0))


def _flash_accepts(call: Attention, capability: Capability) -> bool:
    query, key, value = call.operands
    size = query.shape[-1]
    backward_lacks_room = (
        call.needs_gradients
        and capability in _LITTLE_SHARED_MEMORY
        and size > 192
        and (size <= 224 or call.dropout_p > 0)
    )
    return (
        capability >= _AMPERE
        and query.dtype in _HALVES
        and call.attn_mask is None
        and size == key.shape[-1] == value.shape[-1] <= 256
        and not backward_lacks_room
        and (not call.is_causal or query.shape[-2] == key.shape[-2])
        and _heads_match(call, groups=True)
    )


def _efficient_accepts(call: Attention, capability: Capability) -> bool:
    query, key, value = call.operands
    is_ampere = capability >= _AMPERE
    alignment = 8 if query.dtype in _HALVES else 4 if is_ampere else 1
    return (
        (query.dtype in (torch.float16, torch.float32) or (is_ampere and query.dtype == torch.bfloat16))
        and query.shape[-1] == key.shape[-1]
        and query.shape[-1] % alignment == value.shape[-1] % alignment == 0
        and all(tensor.stride(-1) == 1 for tensor in call.operands)
        and _heads_match(call, groups=torch_is_at_least(2, 14))
    )


def _cudnn_accepts(call: Attention, capability: Capability) -> bool:
    query, key, _ = call.operands
    return (
        capability >= _AMPERE
        and query.dtype in _HALVES
        and _cudnn_takes_head_sizes(call, capability)
        and key.shape[-2] > 1
        and (query.shape[-2] > 1 or call.dropout_p == 0)
        and (not torch_is_at_least(2, 14) or (call.dropout_p * 16).is_integer())
        and _cudnn_takes_mask(call)
        and _heads_match(call, groups=True)
        and (
            not torch.are_deterministic_algorithms_enabled()
            or torch.is_deterministic_algorithms_warn_only_enabled()
        )
    )


def _cudnn_takes_head_sizes(call: Attention, capability: Capability) -> bool:
    sizes = call.query.shape[-1], call.value.shape[-1]
    if sizes[0] % 8 or sizes[1] % 8:
        return False
    if max(sizes) <= 128 or capability[0] not in (9, 10):
        return max(sizes) <= 128
    if torch_is_at_least(2, 14):
        return max(sizes) <= 256 and (sizes in ((192, 128), (256, 256)) or not call.needs_gradients)
    return max(sizes) <= 256 if capability[0] == 9 else sizes == (192, 128)


def _cudnn_takes_mask(call: Attention) -> bool:
    mask = call.attn_mask
    return mask is None or (not mask.requires_grad and mask.dim() in (2, 4))


_KERNELS: dict[str, tuple[Callable[[], bool], Callable[[Attention, Capability], bool]]] = {
    "cudnn": (torch.backends.cuda.cudnn_sdp_enabled, _cudnn_accepts),
    "flash": (torch.backends.cuda.flash_sdp_enabled, _flash_accepts),
    "efficient": (torch.backends.cuda.mem_efficient_sdp_enabled, _efficient_accepts),
    "math": (torch.backends.cuda.math_sdp_enabled, lambda *_: True),
}
