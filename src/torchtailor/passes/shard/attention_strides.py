"""Exports a model on any device as on the CPU where its plan was made.

Attention's result lies in memory as the device's kernel leaves it: with dropout, a CPU has no fused kernel
and a GPU has. A graph holds the `.contiguous()` after it only if that copies, so the two graphs differ.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from torchtailor._torch.dispatch import unintercepted, without_function_modes
from torchtailor._torch.export import fake_like
from torchtailor.state.structure import build, flatten

_ATTENTION = functional.scaled_dot_product_attention


def attending_as_on_a_cpu(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A wrapper for the `forward` of a model that is being exported."""
    with _Attending():
        return forward(*args, **kwargs)


class _Attending(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_attend if function is _ATTENTION else function)(*args, **kwargs or {})


def _attend(*args: Any, **kwargs: Any) -> Tensor:
    """Call attention, and give its fake result a CPU's strides, unseen by the tracer."""
    result = _ATTENTION(*args, **kwargs)
    structure, tensors, _ = flatten((args, kwargs))
    with (
        without_function_modes(),
        unintercepted(),
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),
    ):
        blanks = [_blank(tensor, result.dtype) for tensor in tensors]
        args, kwargs = build(structure, fake_like(blanks, torch.device("cpu")))[0]
        strides = _ATTENTION(*args, **kwargs).stride()
        with torch.no_grad():
            result.as_strided_(result.shape, strides)
    return result


def _blank(tensor: Tensor, cast: torch.dtype) -> Tensor:
    dtype = cast if tensor.is_floating_point() else tensor.dtype
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
    return blank.requires_grad_(tensor.requires_grad)
