"""Watching a real run: autograd's graph, compiled code, tensor subclasses, and changes that are no op."""

import contextlib
import functools
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import _C, Tensor, UntypedStorage, nn
from torch.nn.modules import module as module_hooks
from torch.utils.hooks import RemovableHandle

from torchtailor._torch import dispatch
from torchtailor._torch.dispatch import Handler, current_handler
from torchtailor._torch.patching import replaced
from torchtailor._torch.schema import Op

_thread = threading.local()

backward_id = _C._current_graph_task_id
"""Of the backward pass that this thread is in, or -1."""

keeping_versions = torch.autograd._unsafe_preserve_version_counter
"""Writes to these tensors inside the block do not invalidate graphs that saved them."""


def after_backward(callback: Callable[[], None]) -> None:
    """Run it when this backward pass ends: after DDP's and FSDP's own callbacks, which are queued later."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def is_python_node(node: Any) -> bool:
    return isinstance(node, _C._FunctionBase)


@functools.cache
def _saved_fields(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_by(node: Any) -> list[Any]:
    """What a node keeps for backward, still packed by any hooks: nothing is recomputed or fetched."""
    kept = []
    for name in _saved_fields(type(node)):  # type: ignore[arg-type]
        with contextlib.suppress(RuntimeError):  # its backward has run
            field = getattr(node, name)
            kept += [saved.data for saved in (field if isinstance(field, tuple) else (field,)) if saved]
    return kept


def is_attached(handle: RemovableHandle) -> bool:
    return handle.hooks_dict_ref() is not None


@contextlib.contextmanager
def after_every_module(hook: Callable[..., None]) -> Iterator[None]:
    """`hook(module, args, kwargs, output)`, or after an exception `hook(module, args, None)`."""
    with module_hooks.register_module_forward_hook(hook, with_kwargs=True, always_call=True) as handle:
        try:
            yield
        finally:
            module_hooks._global_forward_hooks_with_kwargs.pop(handle.id, None)  # the handle forgets this one


def set_tap_open(is_open: bool) -> None:
    """Autograd undoes this after each node. Compiled code cannot tell a closed interceptor from none."""
    dispatch.switch_interceptor(is_open)
    if is_open and not torch.is_inference_mode_enabled():
        _thread.opened_outside_inference = True


@contextlib.contextmanager
def loose_tap(handler: Handler, one_thread: bool) -> Iterator[None]:
    """An interceptor that need not nest with the user's `with` blocks. `one_thread` keeps backward here."""
    was_inference, threaded = torch.is_inference_mode_enabled(), _C._is_multithreading_enabled()
    _thread.opened_outside_inference = not was_inference
    try:
        with dispatch.op_interceptor(handler):
            _C._set_multithreading_enabled(threaded and not one_thread)
            yield
    finally:
        if not torch.is_inference_mode_enabled():
            _C._set_multithreading_enabled(threaded or was_inference)
        elif _thread.opened_outside_inference:
            dispatch.set_handler(_Straggler(threaded or was_inference))


def has_storage(tensor: Tensor) -> bool:
    """The wrappers of `torch.func` have none."""
    return _C._has_storage(tensor) and not _C._functorch.is_functorch_wrapped_tensor(tensor)


class _Straggler:
    """The handler of an interceptor that ended inside `inference_mode`, whose own end will open it again.

    The first op after that closes it for good.
    """

    def __init__(self, threaded: bool) -> None:
        self._threaded = threaded

    def __call__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_inference_mode_enabled():
            set_tap_open(False)
            _C._set_multithreading_enabled(self._threaded)
            dispatch.set_handler(None)
        return op(*args, **kwargs)


class Watcher(Protocol):
    """An interceptor's handler that is also told of what happens outside the dispatcher."""

    def resized(self, storage: UntypedStorage) -> None: ...

    def compiled(self, function: Any, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[None]: ...


def is_profiling() -> bool:
    """Whether torch's own profiler is recording this thread."""
    return _C._autograd._profiler_enabled()


def current_watcher() -> Watcher | None:
    handler: Any = current_handler()
    return handler if hasattr(handler, "resized") else None


def _stop_watching() -> None:
    """A loader's worker that is forked inside a window must not go on recording, least of all on the GPU."""
    if current_watcher() is not None:
        set_tap_open(False)
        dispatch.set_handler(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_watching)


def _resize(storage: UntypedStorage, size: int) -> Any:
    """FSDP frees and regrows its gathered weights this way."""
    result = _C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
    if watcher := current_watcher():
        watcher.resized(storage)
    return result


class _CompiledCalls(threading.local):
    """Stands in for two functions that every compiled callable uses, to see it begin and end."""

    def __init__(self, ask_stance: Callable[[], bool], set_callback: Callable[[Any], Any]) -> None:
        self._ask_stance, self._set_callback = ask_stance, set_callback
        self._frame: Any = None
        self._call = contextlib.ExitStack()

    def ask_stance(self) -> bool:
        """It comes before the callable notes the dispatch keys that it will run with."""
        frame, watcher = sys._getframe(1), current_watcher()
        if watcher and self._frame is None and frame.f_code.co_name == "compile_wrapper":
            names = frame.f_locals
            if frame.f_globals["_callback_from_stance"](names["callback"]) is not None:
                self._call.enter_context(watcher.compiled(names["fn"], names["args"], names["kwargs"]))
                self._frame = frame
        return self._ask_stance()

    def set_callback(self, callback: Any) -> Any:
        """The last thing that the callable does is to put the earlier one back."""
        if sys._getframe(1) is self._frame and callback is self._frame.f_locals["prior"]:
            self._frame = None
            self._call.close()
        return self._set_callback(callback)


def sees_compiled_calls() -> bool:
    """Whether Dynamo's wrapper of a compiled function has the names by which `_CompiledCalls` follows it."""
    dynamo: Any = importlib.import_module("torch._dynamo.eval_frame")
    codes = (c for c in dynamo._TorchDynamoContext.__call__.__code__.co_consts if inspect.iscode(c))
    return hasattr(dynamo, "_callback_from_stance") and any(
        code.co_name == "compile_wrapper"
        and {"callback", "fn", "args", "kwargs", "prior"} <= {*code.co_varnames, *code.co_freevars}
        and {"_is_skip_guard_eval_unsafe_stance", "_maybe_set_eval_frame"} <= set(code.co_names)
        for code in codes
    )


def module_behind(function: Any) -> nn.Module | None:
    """The module that a function given to `torch.compile` calls, or is a method of."""
    function = inspect.unwrap(function, stop=lambda f: isinstance(f, nn.Module) or inspect.ismethod(f))
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


class _Patches:
    """They are process-wide, so they stand while any thread is watching."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        dynamo: Any = importlib.import_module("torch._dynamo.eval_frame")
        with self._lock:
            if self._users == 0:
                self._replace(UntypedStorage, "resize_", _resize)
                calls = _CompiledCalls(dynamo._is_skip_guard_eval_unsafe_stance, dynamo._maybe_set_eval_frame)
                self._replace(dynamo, "_is_skip_guard_eval_unsafe_stance", calls.ask_stance)
                self._replace(dynamo, "_maybe_set_eval_frame", calls.set_callback)
                # It only decides whether compiled modules warn of global hooks, and ours stand aside.
                self._replace(module_hooks, "_has_any_global_hook", lambda: False)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        self._undo.enter_context(replaced(owner, name, value))


watching = _Patches()
"""While it is entered, an interceptor's handler that is a `Watcher` gets its calls."""


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_so_far() -> int:
    """Equal on ranks that are at the same place in their program."""
    with contextlib.suppress(RuntimeError, AttributeError):  # only some backends count
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    return 0
