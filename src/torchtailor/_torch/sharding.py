"""What running on several ranks needs of torch's internals."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import _C, Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only


def collective(name: str, former_name: str) -> Callable[..., Any]:
    """torch 2.13 renamed the collectives on single tensors."""
    function: Callable[..., Any] = getattr(dist, name, None) or getattr(dist, former_name)
    return function


def without_ownership(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor that does not keep its memory alive."""
    storage = _C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)


def hollow_out(module: nn.Module) -> None:
    """Have a replica's module call its first argument on the others, without its own hooks."""
    hooks: dict[str, Any] = {"_forward_pre_hooks": {}, "_forward_hooks": {}}
    vars(module).update(hooks, forward=operator.call, _compiled_call_impl=None)


def map_tensors(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the tensors of one class among an op's arguments or results."""
    return tree_map_only(kind, function, value)


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def unwatched() -> contextlib.AbstractContextManager[Any]:
    """Hide what happens inside from dispatch modes."""
    return _disable_current_modes() if _C._len_torch_dispatch_stack() else contextlib.nullcontext()


def buffer_initialiser(model: nn.Module, path: str) -> Callable[[nn.Module], object] | None:
    """How the nearest transformers model around a module fills that module's tensors."""
    names = path.split(".")
    around = (model.get_submodule(".".join(names[:depth])) for depth in range(len(names), -1, -1))
    return next((found for module in around if (found := getattr(module, "_init_weights", None))), None)
