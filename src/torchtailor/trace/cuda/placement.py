"""Lets a model ask for "cuda" on a machine that has none. To a ghost, every device is the one it is on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchtailor._torch.cuda import patched, unobtrusively

_HERE = torch.device("cpu")
_STUBS: dict[str, Callable[..., Any]] = {
    "current_device": lambda *_: 0,
    "synchronize": lambda *_, **__: None,
    "empty_cache": lambda *_: None,
}


@contextlib.contextmanager
def cuda_means_here() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, stub in _STUBS.items():
            stack.enter_context(patched(torch.cuda, name, stub))
        stack.enter_context(unobtrusively(_Placement()))
        yield


class _Placement(TorchFunctionMode):
    """A mode, since torch starts CUDA while it parses a call's arguments, before any kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            if "device" in kwargs or "pin_memory" in kwargs:
                kwargs = {name: _placed(name, value) for name, value in kwargs.items()}
        else:
            kwargs = {}
        if func in _MOVES:
            return _MOVES[func](*args, **kwargs)
        return func(*args, **kwargs)


def _placed(name: str, value: Any) -> Any:
    if name == "device":
        return _device(value)
    return False if name == "pin_memory" else value


def _device(value: Any) -> Any:
    """A bare index is a GPU's."""
    names_gpu = type(value) is int or (
        isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
    )
    return _HERE if names_gpu else value


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor.to(*map(_device, args[:1]), *args[1:], **kwargs)


def _cuda(
    tensor: Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    return tensor.to(_HERE, memory_format=memory_format)  # type: ignore[call-overload,no-any-return]


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """As in `x.type(torch.cuda.FloatTensor)`."""
    if isinstance(dtype, str):
        dtype = dtype.replace(".cuda", "")
    return tensor.type(dtype.dtype if getattr(dtype, "is_cuda", False) else dtype, *args, **kwargs)


_MOVES: dict[Any, Callable[..., Any]] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.type: _type,
    Tensor.pin_memory: lambda tensor, *_, **__: tensor,
    torch.device: lambda *args, **kwargs: _device(
        torch.device(*map(_device, args[:1]) if len(args) == 1 else args, **kwargs)
    ),
}
