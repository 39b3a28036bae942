"""Tells whether a model has changed, or equals another, so that a graph of one serves for both."""

import functools
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtailor._torch.export import BOOKKEEPING
from torchtailor._torch.module_tables import TENSOR_TABLES
from torchtailor.state.closure_vars import closure_vars, is_users
from torchtailor.state.structure import Constant, attributes_of, is_mutable

Forward = Callable[..., Any]

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_PER_THREAD = (threading.local, ContextVar)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_IGNORED = ("forward", "_is_hf_initialized")
_DEEPEST = 4


class Transparent:
    """An override of a module's `forward` that computes what `former` did, so guards look through it."""

    former: Forward | None


def users_forward(module: nn.Module, forward: Forward | None = None) -> Forward | None:
    """Return `forward`, by default the module's, without our overrides; `None` if that is its class's."""
    forward = forward or vars(module).get("forward")
    while isinstance(forward, Transparent):
        forward = forward.former
    return None if forward == MethodType(type(module).forward, module) else forward


def describe(
    root: nn.Module, arguments: Iterable[Any] = (), forward: Forward | None = None
) -> tuple[Any, ...]:
    """Describe all that a graph bakes in: classes, functions, settings, and the weights' layouts and ties.

    The result is hashable, and holds no tensor. `arguments` are the call's other values. `forward` is the
    root's, if the caller is a wrapper that others may have wrapped in turn.
    """
    return Describer(root).model(arguments, forward)


class Describer:
    """Turns the values around a model into descriptions, which are equal only if the values are.

    What it cannot look into is equal only as Python says.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._tensors: dict[int, int] = {}
        self.thread_locals: list[threading.local] = []
        """Those that the described code can read."""
        # With the values themselves, so that no id is used twice.
        self._known: dict[tuple[int, int, int], tuple[Hashable, Any, Any]] = {}

    @property
    def tensor_ids(self) -> list[int]:
        """Of the tensors met so far, whose descriptions hold only their layouts."""
        return list(self._tensors)

    def model(self, arguments: Iterable[Any] = (), forward: Forward | None = None) -> tuple[Any, ...]:
        """Describe the root and its submodules; see `describe`."""
        return tuple(map(self, arguments)), *(
            (
                path,
                self(type(module)),
                type(module).forward,
                self(users_forward(module, None if path else forward)),
                *((name, self(value)) for name, value in _own(module)),
            )
            for path, module in self._root.named_modules(remove_duplicate=False)
        )

    def __call__(self, value: Any, depth: int = _DEEPEST, names: Sequence[str] | None = None) -> Any:
        """Describe one value. If `names` is given, only those attributes of objects count."""
        if isinstance(value, _PLAIN):
            return type(value), value if value == value else "nan"
        if id(value) in self._paths:
            return self._paths[id(value)]
        if isinstance(value, Tensor):
            is_dense = value.layout is torch.strided and not value.is_nested
            layout = is_dense and (value.shape, value.stride(), value.dtype, value.requires_grad)
            return self._tensors.setdefault(id(value), len(self._tensors)), layout
        if isinstance(value, threading.local):
            self.thread_locals.append(value)
        if isinstance(value, ContextVar):
            return value, self(value.get(None), depth, names)
        if not depth:
            return id(value)
        key = id(value), depth, id(names)
        if key not in self._known:
            self._known[key] = self._contents(value, depth - 1, names), value, names
        return self._known[key][0]

    def _contents(self, value: Any, depth: int, names: Sequence[str] | None) -> Any:
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
        if isinstance(value, (type, FunctionType)):
            around = closure_vars(value)
            return value, *(self._setting(each, depth, around.names) for each in around.values())
        parts = tuple((key, self(item, depth, names)) for key, item in parts_of(value, names))
        return self(type(value), depth + 1) if is_transparent(value) else Constant(value), parts

    def _setting(self, value: Any, depth: int, names: Sequence[str]) -> Any:
        if isinstance(value, ModuleType) and not is_users(value.__name__):
            return value
        if isinstance(value, (type, FunctionType)):  # its variables are among its caller's
            settings = (v for _, v in parts_of(value, names) if isinstance(v, (*_PLAIN, *_PER_THREAD)))
            return value, *(self(each, depth, names) for each in settings)
        return self(value, depth, names)


def parts_of(value: Any, names: Sequence[str] | None = None) -> Iterable[tuple[Any, Any]]:
    """Return what a value holds, by key or name. If `names` is given, only those attributes count."""
    if isinstance(value, MethodType):
        return enumerate((value.__func__, value.__self__))
    if isinstance(value, BuiltinMethodType):  # such as `options.get`, which reads its owner
        return [] if isinstance(value.__self__, (ModuleType, type)) else [(0, value.__self__)]
    if isinstance(value, functools.partial):
        return enumerate((value.func, value.args, value.keywords))
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, _SEQUENCES)
        else ()
    )
    attributes = dict(_own(value)) if isinstance(value, nn.Module) else attributes_of(value)
    if names is None and isinstance(value, ModuleType):
        attributes = {}
    wanted = attributes if names is None else (name for name in names if name in attributes)
    return [*items, *((name, attributes[name]) for name in wanted)]


def is_transparent(value: Any) -> bool:
    """Return whether `parts_of` shows all of an object's state."""
    cls: Any = type(value)
    return isinstance(value, (*_SEQUENCES, MethodType, functools.partial, nn.Module)) or is_mutable(cls)


def _own(module: nn.Module) -> Iterator[tuple[str, Any]]:
    state = vars(module)
    yield from (
        (name, state[name])
        for name in state
        if name not in BOOKKEEPING and name not in _IGNORED and not isinstance(state[name], Transparent)
    )
    for table in TENSOR_TABLES[:2]:
        yield from state[table].items()
