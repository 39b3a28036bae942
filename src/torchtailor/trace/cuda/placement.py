"""Lets a model ask for "cuda" on a machine that has none. To a ghost, every device is the one it is on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchtailor._torch.cuda import unobtrusively, without_cuda_runtime

_HERE = torch.device("cpu")


@contextlib.contextmanager
def cuda_means_here() -> Iterator[None]:
    with without_cuda_runtime(), unobtrusively(_Placement()):
        yield


class _Placement(TorchFunctionMode):
    """A mode, since torch starts CUDA while it parses a call's arguments, before any kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        placed = {name: _placed(name, value) for name, value in kwargs.items()} if kwargs else {}
        return _MOVES.get(func, func)(*args, **placed)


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
    return tensor.to(_HERE, memory_format=memory_format)


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """As in `x.type(torch.cuda.FloatTensor)`."""
    if isinstance(dtype, str):
        dtype = dtype.replace(".cuda", "")
    return tensor.type(dtype.dtype if getattr(dtype, "is_cuda", False) else dtype, *args, **kwargs)


def _new_device(*args: Any, **kwargs: Any) -> Any:
    """So that `with torch.device("cuda")` works too."""
    return _HERE if args and _device(args[0]) is _HERE else _device(torch.device(*args, **kwargs))


_MOVES: dict[Any, Callable[..., Any]] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.type: _type,
    Tensor.pin_memory: lambda tensor, *_, **__: tensor,
    torch.device: _new_device,
}
