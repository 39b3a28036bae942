"""Seeing every op that a thread runs.

A `TorchDispatchMode` would do, but torch takes other branches whenever one is active: it sums gradients,
adds biases and scatters out of place, which changes the memory that we came to measure. A fallback kernel
on a spare dispatch key is invisible to it. The mode remains for builds of torch that use that key themselves.
"""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import _C
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from torchtailor._torch.schema import Op, has_kernel, is_composite

Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]

_SPARE_NAME = "Fake"
_SPARE_KEY = _C._dispatch_key_parse(_SPARE_NAME)
_SPARE = _C.DispatchKeySet(_SPARE_KEY)
_AUTOGRAD = _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
for _name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"):
    _AUTOGRAD = _AUTOGRAD.add(getattr(_C.DispatchKey, _name))
_SPARE_AND_AUTOGRAD = _SPARE | _AUTOGRAD

# Kept in torch's thread-local state and not Python's, because autograd hands that on to its own threads.
_HANDLER = "torchtailor.handler"


class _SharedFallback:
    """The fallback kernel is process-wide, so it is registered while any thread has a tap open."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._registration = contextlib.ExitStack()

    def is_available(self) -> bool:
        with self._lock:
            return self._users > 0 or not _C._dispatch_has_backend_fallback(_SPARE_KEY)

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                _list_fallback_for_each_op()
                library = self._registration.enter_context(torch.library._scoped_library("_", "IMPL"))
                library.fallback(_fallback, _SPARE_NAME)
                # `nn.Parameter` and `as_subclass` give a class to these ops' results, and can only do so if
                # Python has not seen them.
                aten = self._registration.enter_context(torch.library._scoped_library("aten", "IMPL"))
                for name in ("detach", "alias"):
                    aten.impl(name, torch.library.fallthrough_kernel, _SPARE_NAME)
                self._registration.enter_context(higher_order_ops_pass_through(_SPARE_KEY))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._registration.close()


_shared_fallback = _SharedFallback()
_listed_ops: set[str] = set()


def _list_fallback_for_each_op() -> None:
    """Under a dispatch mode or for a subclass, torch may look a Python kernel up by the op's name.

    A fallback has no entry in that table, but one made for a kernel outlives the kernel's registration.
    """
    new = set(_C._dispatch_get_all_op_names()) - _listed_ops
    for namespace in {name.partition("::")[0] for name in new}:
        with torch.library._scoped_library(namespace, "IMPL") as library:
            for name in (name for name in new if name.startswith(f"{namespace}::")):
                library.m.impl(name, _SPARE_NAME, _fallback, False)
    _listed_ops.update(new)


@contextlib.contextmanager
def higher_order_ops_pass_through(key: Any) -> Iterator[None]:
    """`cond` and its kin dispatch in Python, where a fallback does not reach. We see the ops inside them."""
    defaults = torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS
    if key in defaults:  # an outer trace has seen to it
        yield
        return
    defaults.append(key)
    for op in list(torch._ops._higher_order_ops.values()):
        op.fallthrough(key)
    try:
        yield
    finally:
        defaults.remove(key)
        for op in list(torch._ops._higher_order_ops.values()):
            op.non_fallthrough_keys = op.non_fallthrough_keys.add(key)


def decompose(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run a composite op as torch spells it in C++."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _needs_decomposing(op: Op, args: tuple[Any, ...]) -> bool:
    # Autograd's key does this as a rule, but `inference_mode` skips that key.
    return is_composite(op) and not any(
        isinstance(arg, torch.Tensor) and (arg.is_nested or (arg.is_cuda and has_kernel(op, "CUDA")))
        for arg in args
    )


def _fallback(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    if _needs_decomposing(op, args):
        return decompose(op, *args, **kwargs)
    with _C._ExcludeDispatchKeyGuard(_SPARE_AND_AUTOGRAD), _C.DisableTorchFunction():
        return _C._get_obj_in_tls(_HANDLER)(op, args, kwargs)


class _TapMode(TorchDispatchMode):
    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):  # let subclasses unwrap themselves first
            return NotImplemented
        if _needs_decomposing(func, args):
            with self:
                return decompose(func, *args, **kwargs or {})
        with _C.DisableTorchFunction():
            return _C._get_obj_in_tls(_HANDLER)(func, args, kwargs or {})


def tap_is_invisible() -> bool:
    """Whether torch runs the very same ops under `tap` as without it."""
    return _shared_fallback.is_available()


def current_handler() -> Handler | None:
    return _C._get_obj_in_tls(_HANDLER) if _C._is_key_in_tls(_HANDLER) else None


def set_handler(handler: Handler | None) -> None:
    if handler is None and hasattr(_C, "_remove_obj_from_tls"):
        _C._remove_obj_from_tls(_HANDLER)
        return
    if _stashing_takes_a_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))
    _C._stash_obj_in_tls(_HANDLER, handler)


@functools.cache
def _stashing_takes_a_reference() -> bool:
    """torch 2.11 keeps the object without counting it, yet lets go of it later: it would be freed twice."""
    probe = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))  # the caller is about to replace it
    before = sys.getrefcount(probe)
    _C._stash_obj_in_tls(_HANDLER, probe)
    return sys.getrefcount(probe) == before


@contextlib.contextmanager
def tap(handler: Handler) -> Iterator[None]:
    """Have `handler(op, args, kwargs)` run each op of this thread, below autograd. The innermost tap wins."""
    outer = current_handler()
    with contextlib.ExitStack() as stack:
        set_handler(handler)
        stack.callback(set_handler, outer)
        if tap_is_invisible():
            stack.enter_context(_shared_fallback)
            stack.enter_context(_C._IncludeDispatchKeyGuard(_SPARE_KEY))
            stack.enter_context(_C._SetExcludeDispatchKeyGuard(_SPARE_KEY, False))
        else:
            stack.enter_context(_TapMode())
        yield


@contextlib.contextmanager
def untapped() -> Iterator[None]:
    """Run ops that no tap and no dispatch mode sees."""
    with _C._ExcludeDispatchKeyGuard(_SPARE):
        if _C._len_torch_dispatch_stack():
            with _disable_current_modes():
                yield
        else:
            yield


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Set aside the caller's modes, such as `with torch.device("meta")`. New ones still work."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


class Respellings:
    """Kernels at one dispatch key, each for one tap. An op is registered once, however deep taps nest.

    The registration is process-wide, so the caller must keep two threads from respelling at once.
    """

    def __init__(self, register: Callable[[torch.library.Library, Op], None]) -> None:
        self._register = register
        self._by_tap: dict[int, Mapping[Op, Callable[..., Any]]] = {}

    def of_current_tap(self, op: Op) -> Callable[..., Any] | None:
        return self._by_tap.get(id(current_handler()), {}).get(op)

    @contextlib.contextmanager
    def adding(self, kernels: Mapping[Op, Callable[..., Any]]) -> Iterator[None]:
        owner = id(current_handler())
        new = [op for op in kernels if not any(op in outer for outer in self._by_tap.values())]
        with torch.library._scoped_library("aten", "IMPL") as library:
            self._by_tap[owner] = kernels
            try:
                for op in new:
                    self._register(library, op)
                yield
            finally:
                del self._by_tap[owner]


def _overridden(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    kernel = _overrides.of_current_tap(op)
    return kernel(*args, **kwargs) if kernel else decompose(op, *args, **kwargs)


_overrides = Respellings(
    lambda library, op: library.impl(op, functools.partial(_overridden, op), "AutogradCPU")
)


def overriding(kernels: Mapping[Op, Callable[..., Any]]) -> contextlib.AbstractContextManager[None]:
    """Respell composite ops on CPU tensors, above autograd, for the current tap only."""
    return _overrides.adding(kernels)
