"""What running on several ranks needs of torch's internals."""

import contextlib
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only


def start_collective(kind: str, flat: Tensor, ranks: int, group: str) -> Tensor:
    """Start a functional collective. Its result may be read after `wait_for`; an all-reduce's is `flat`.

    The ops themselves, since their wrappers return a subclass that would hide a block's dataflow.
    """
    ops, result = torch.ops._c10d_functional, flat
    if kind == "all-reduce":
        ops.all_reduce_(flat, "sum", group)
    elif kind == "all-gather":
        result = ops.all_gather_into_tensor(flat, ranks, group)
    elif kind == "reduce-scatter":
        result = ops.reduce_scatter_tensor(flat, "sum", ranks, group)
    else:
        sizes = [len(flat) // ranks] * ranks
        result = ops.all_to_all_single(flat, sizes, sizes, group)
    return result


def wait_for(result: Tensor) -> Tensor:
    torch.ops._c10d_functional.wait_tensor(result)
    return result


def disown(tensors: Iterable[Tensor]) -> None:
    """Take the memory from these tensors, whoever holds them. Their views keep it."""
    with unwatched():
        for tensor in tensors:
            tensor.data = tensor.new_empty(0)


def local_piece(parameter: Any) -> Tensor:
    """Return a DTensor's piece, or all of a plain weight, as a tensor that is no leaf.

    `DTensor.to_local` would let two weights that are added to each other share the memory of one gradient.
    """
    with unwatched():  # to a checkpoint it is then a plain weight
        piece: Tensor = _ToLocal.apply(parameter)
    return piece


def mark_piece_changed(parameter: Any) -> None:
    """Have backward refuse what it saved of a DTensor's piece, whose version a write leaves as it was."""
    torch.autograd.graph.increment_version(parameter._local_tensor)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Any) -> Any:
        context.kind, context.spec = type(parameter), getattr(parameter, "_spec", None)
        context.set_materialize_grads(False)
        return getattr(parameter, "_local_tensor", parameter).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None
        if gradient._use_count() > 1 or not gradient.is_contiguous():
            gradient = gradient.clone(memory_format=torch.contiguous_format)
        return context.kind(gradient, context.spec, requires_grad=False) if context.spec else gradient


def hollow_out(module: nn.Module) -> None:
    """Have a replica's module call its first argument on the others, without its own hooks."""
    hooks: dict[str, Any] = {"_forward_pre_hooks": {}, "_forward_hooks": {}}
    vars(module).update(hooks, forward=operator.call, _compiled_call_impl=None)


def map_tensors(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the tensors of one class among an op's arguments or results."""
    return tree_map_only(kind, function, value)


def unwatched() -> contextlib.AbstractContextManager[Any]:
    """Hide what happens inside from dispatch modes."""
    return _disable_current_modes() if _C._len_torch_dispatch_stack() else contextlib.nullcontext()


def buffer_initialiser(model: nn.Module, path: str) -> Callable[[nn.Module], object] | None:
    """How the nearest transformers model around a module fills that module's tensors."""
    names = path.split(".")
    around = (model.get_submodule(".".join(names[:depth])) for depth in range(len(names), -1, -1))
    return next((found for module in around if (found := getattr(module, "_init_weights", None))), None)
