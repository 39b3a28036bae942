"""The op interceptor, which shows a handler every op that a thread runs.

A `TorchDispatchMode` would do, but torch takes other branches whenever one is active: it sums gradients,
adds biases and scatters out of place, which changes the memory that we came to measure. A fallback on an
unused dispatch key is invisible, but only until torch finds a use for that key. So the interceptor shares a
key that torch uses already, that of lazily negated tensors, and a thread switches it on for all of its ops.
Its kernel for each op outranks torch's own, and hands on the calls that are not the interceptor's.
"""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import _C, Tensor
from torch.utils import _python_dispatch

from torchtailor._torch.frames import hidden_from_dynamo
from torchtailor._torch.schema import Op, has_kernel, is_composite
from torchtailor._torch.shared_key import SharedKey

Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]


def _keys(*names: str) -> _C.DispatchKeySet:
    return functools.reduce(
        _C.DispatchKeySet.__or__, (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names)
    )


_KEY = _C._dispatch_key_parse("Negative")
_AUTOGRAD = _keys("ADInplaceOrView", "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")
# These lie between the interceptor and the kernels. The first kind unwraps its tensors and dispatches them
# from the top, so the interceptor sees the op again. The second kind goes on downwards, or hides its ops from
# the interceptor.
_UNWRAPPING = _keys("Functionalize", "FuncTorchDynamicLayerBackMode").raw_repr()
_REWRITING = _keys("Conjugate", "Python").raw_repr()
# `torch.tensor` excludes this key while it fills its result by hand, and then calls `lift_fresh`.
_OFF_WHILE_FILLING = _C._dispatch_key_parse("DeferredInit")
# `nn.Parameter` and `as_subclass` give a class to these ops' results, and can only do so if Python has not
# seen them.
_UNSEEN = ("aten::detach", "aten::alias")

# Kept in torch's thread-local state and not Python's, because autograd hands that on to its own threads.
_HANDLER = "torchtailor.handler"

is_intercepting = functools.partial(_C._dispatch_tls_is_dispatch_key_included, _KEY)
_include = functools.partial(_C._dispatch_tls_set_dispatch_key_included, _KEY)


class _Interception(threading.local):
    reopens: bool | None = None
    """While the interceptor is suspended, whether it will be open afterwards."""
    handler: Handler | None = None
    """Set by `intercept_until_closed`. torch would free it as the thread ends, maybe after Python has."""


_thread = _Interception()


class _Suspended:
    """Closes the interceptor for a block. With its key excluded, torch would ignore a tensor's negation."""

    __slots__ = ("_outer",)

    def __enter__(self) -> None:
        self._outer, _thread.reopens = _thread.reopens, is_intercepting()
        _include(False)

    def __exit__(self, *exception: object) -> None:
        _include(bool(_thread.reopens))
        _thread.reopens = self._outer


def switch_interceptor(is_open: bool) -> None:
    """Open or close this thread's interceptor; from inside a handler, as soon as that returns."""
    if _thread.reopens is None:
        _include(is_open)
    else:
        _thread.reopens = is_open


def _kernel(op: Op, torch_kernel: Callable[..., Any], keys: _C.DispatchKeySet, args: Any, kwargs: Any) -> Any:
    with _C.DisableTorchFunction():
        bits = keys.raw_repr()
        if not is_intercepting() or bits & _UNWRAPPING:
            return torch_kernel(keys, *args, **kwargs)
        if _is_filling(op):
            with _Suspended():  # under export the op is dispatched again from the top
                return torch_kernel(keys, *args, **kwargs)
        if bits & _REWRITING or _any_negated(args) or (kwargs and _any_negated(kwargs.values())):
            with _Suspended(), _C._ExcludeDispatchKeyGuard(_AUTOGRAD), _mode_beneath():
                return op(*args, **kwargs)
        if _needs_decomposing(op, args):
            return _overridden(op, *args, **kwargs)
        return handle(op, args, kwargs)


def handle(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give an op to the current handler, below autograd."""
    with _Suspended(), _C._ExcludeDispatchKeyGuard(_AUTOGRAD):
        return _handler()(op, args, kwargs)


def _handler() -> Handler:
    return current_handler() or _thread.handler or _close_interceptor


def _close_interceptor(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    switch_interceptor(False)
    return op(*args, **kwargs)


def _is_filling(op: Op) -> bool:
    """Whether `torch.tensor` is making its result. The numbers that it reads from tensors are still seen."""
    return (
        _C._dispatch_tls_is_dispatch_key_excluded(_OFF_WHILE_FILLING)
        and op is not torch.ops.aten._local_scalar_dense.default
        and op is not torch.ops.aten.item.default
    )


def _any_negated(values: Any) -> bool:
    for value in values:
        if value.is_neg() if isinstance(value, Tensor) else type(value) is list and _any_negated(value):
            return True
    return False


class _LowestMode(_python_dispatch.TorchDispatchMode):
    """Sees the plain ops that other modes and subclasses, such as DTensor, turn an op into."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @hidden_from_dynamo
    def __torch_dispatch__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_tracing():
            return func(*args, **kwargs)
        if any(kind is not Tensor for kind in types):  # let subclasses unwrap themselves first
            return NotImplemented
        if func.name() in _UNSEEN:
            return func(*args, **kwargs)
        with _C.DisableTorchFunction():
            if not _needs_decomposing(func, args):
                return _handler()(func, args, kwargs)
            with _mode_beneath():
                return decompose(func, *args, **kwargs)


def _is_tracing() -> bool:
    """Whether a fake or proxy mode is on, as when DTensor works out a result's shape. Nothing runs then."""
    return any(hasattr(mode, "_mode_key") for mode in _python_dispatch._get_current_dispatch_mode_stack())


@contextlib.contextmanager
def _mode_beneath() -> Iterator[None]:
    count = _C._len_torch_dispatch_stack()
    if count and (isinstance(_C._get_dispatch_stack_at(0), _LowestMode) or _is_tracing()):
        yield
        return

    def under_the_rest(action: Callable[[], object]) -> None:
        modes = [_python_dispatch._pop_mode() for _ in range(count)]
        action()
        for mode in reversed(modes):
            _python_dispatch._push_mode(mode)

    under_the_rest(lambda: _python_dispatch._push_mode(_LowestMode()))
    try:
        yield
    finally:
        under_the_rest(_python_dispatch._pop_mode)


class ModeFloor:
    """Keeps the lowest mode beneath the step's own, so that it sees what they do even with an unseen op."""

    def __init__(self) -> None:
        self._pushed: list[bool] = []

    def enter(self, proceed: Callable[..., Any], mode: Any) -> Any:
        is_first = not (_C._len_torch_dispatch_stack() or hasattr(mode, "_mode_key"))
        self._pushed.append(is_first and is_intercepting())
        if self._pushed[-1]:
            _python_dispatch._push_mode(_LowestMode())
        return proceed(mode)

    def exit(self, proceed: Callable[..., Any], *args: Any) -> Any:
        proceed(*args)
        if self._pushed and self._pushed.pop():
            _python_dispatch._pop_mode()


interceptor_kernels = SharedKey(_KEY, _kernel, without=_UNSEEN)
"""While it is entered, every op has the interceptor's kernel."""


def decompose(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Run a composite op as torch spells it in C++."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _needs_decomposing(op: Op, args: tuple[Any, ...]) -> bool:
    # Autograd's key does this as a rule, but `inference_mode` skips that key.
    return is_composite(op) and not any(
        isinstance(arg, Tensor) and (arg.is_nested or (arg.is_cuda and has_kernel(op, "CUDA")))
        for arg in args
    )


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
def op_interceptor(handler: Handler) -> Iterator[None]:
    """Have `handler(op, args, kwargs)` run each op of this thread, below autograd. The innermost wins."""
    outer, was_open, reopens = current_handler(), is_intercepting(), _thread.reopens
    with interceptor_kernels, _C._SetExcludeDispatchKeyGuard(_KEY, False):
        set_handler(handler)
        _thread.reopens = None
        _include(True)
        try:
            yield
        finally:
            _include(was_open)
            _thread.reopens = reopens
            set_handler(outer)


def intercept_until_closed(handler: Handler) -> None:
    """Intercept this thread's ops while another's are, until the handler calls `switch_interceptor`."""
    _thread.handler = handler
    switch_interceptor(True)


def unintercepted() -> contextlib.AbstractContextManager[None]:
    """Run ops that no interceptor and no dispatch mode sees."""
    return _without_modes() if _C._len_torch_dispatch_stack() else _Suspended()


def past_modes() -> contextlib.AbstractContextManager[None]:
    """Run ops that an interceptor sees, and no dispatch mode."""
    return (
        _python_dispatch._disable_current_modes()
        if _C._len_torch_dispatch_stack()
        else contextlib.nullcontext()
    )


@contextlib.contextmanager
def _without_modes() -> Iterator[None]:
    with _Suspended(), _python_dispatch._disable_current_modes():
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
    """Kernels at one dispatch key, each for one interceptor. An op is registered only once.

    The registration is process-wide, so the caller must keep two threads from respelling at once.
    """

    def __init__(self, register: Callable[[torch.library.Library, Op], None]) -> None:
        self._register = register
        self._by_interceptor: dict[int, Mapping[Op, Callable[..., Any]]] = {}

    def of_current_interceptor(self, op: Op) -> Callable[..., Any] | None:
        return self._by_interceptor.get(id(current_handler()), {}).get(op)

    @contextlib.contextmanager
    def adding(self, kernels: Mapping[Op, Callable[..., Any]]) -> Iterator[None]:
        owner = id(current_handler())
        new = [op for op in kernels if not any(op in outer for outer in self._by_interceptor.values())]
        with torch.library._scoped_library("aten", "IMPL") as library:
            self._by_interceptor[owner] = kernels
            try:
                for op in new:
                    self._register(library, op)
                yield
            finally:
                del self._by_interceptor[owner]


def _overridden(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    kernel = _overrides.of_current_interceptor(op)
    return kernel(*args, **kwargs) if kernel else decompose(op, *args, **kwargs)


_overrides = Respellings(
    lambda library, op: library.impl(op, functools.partial(_overridden, op), "AutogradCPU")
)


def overriding(kernels: Mapping[Op, Callable[..., Any]]) -> contextlib.AbstractContextManager[None]:
    """Respell composite ops on CPU tensors, above autograd, for the current interceptor only."""
    return _overrides.adding(kernels)
