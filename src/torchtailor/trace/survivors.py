"""Makes ghosts harmless when they outlive their trace, in a cache, a hook's list or an exception's frames.

Outside a trace nothing stops a kernel from reading the data that they lack. Moving them to `meta` would not
do either: a product of a real tensor and a `meta` one is uninitialised memory.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchtailor._torch.dispatch import current_handler
from torchtailor._torch.storage import become, become_empty, drop_gradient_if, without_overrides, wrapper_like
from torchtailor.errors import TraceError
from torchtailor.trace import values
from torchtailor.trace.layout import map_leaves
from torchtailor.trace.reading import is_tracing_ghosts

_LRU_CACHE = type(functools.cache(len))
_DEEPEST_IN_A_CACHE = 4


class Expired(Tensor):
    """What a ghost becomes after its trace. Computing with it raises, except in another trace."""

    on_meta: Tensor

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(
            f"This tensor of shape {list(self.on_meta.shape)} has no values: it was made while torchtailor "
            "estimated or planned a step, and a cache, a global or a hook kept it. Clear what holds it, or "
            "run the model once beforehand, so that its caches hold real tensors."
        )

    tolist = numpy = data_ptr = const_data_ptr = __dlpack__ = _refuse

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"tensor(<no values: left by an estimate>, size={tuple(self.on_meta.shape)}, dtype={self.dtype})"
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        in_a_trace = is_tracing_ghosts() and current_handler() is not None
        args, kwargs = map_leaves(cls, lambda it: it.on_meta if in_a_trace else it._refuse(), (args, kwargs))
        return func(*args, **kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["on_meta"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Tensor:
        return inner["on_meta"]


class _Emptied(Expired):
    """For a ghost that cannot take other contents, as after `retain_grad`. Python refuses in its place."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "__hash__"):
            found = without_overrides(func, *args)
            if not isinstance(found, Tensor):  # unlike `T` and `data`
                return found
        return map_leaves(cls, cls._refuse, (args, kwargs))


@contextlib.contextmanager
def survivors_expired() -> Iterator[None]:
    """Expire the ghosts that outlive the block. Automatic collection must be off, to keep them young."""
    collections = _collections()
    try:
        yield
    finally:
        if expired := _expire(gc.get_objects(0) if collections == _collections() else gc.get_objects()):
            gc.collect(0)
            _clear_caches_of({id(tensor) for reference in expired if (tensor := reference()) is not None})


def _collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()]


def _expire(objects: list[Any]) -> list[weakref.ref[Tensor]]:
    tensors = [found for found in objects if issubclass(type(found), Tensor)]
    for tensor in tensors:
        drop_gradient_if(tensor, values.comes_from_a_trace)  # else a real backward pass would add to it
    ghosts = list(filter(values.lacks_data, tensors))
    for ghost in ghosts:
        on_meta = torch.empty((0,) if ghost.is_nested else ghost.shape, dtype=ghost.dtype, device="meta")
        shell: Any = wrapper_like(on_meta, Expired)
        shell.on_meta = on_meta  # it takes the ghost's contents, and lives on if C++ holds those
        try:
            become(ghost, shell)
        except RuntimeError:
            become_empty(ghost, _Emptied)
        ghost.on_meta = on_meta
    return list(map(weakref.ref, ghosts))


def _clear_caches_of(expired: set[int]) -> None:
    """Empty each `functools` cache that holds one of these tensors, so that a real call fills it again."""
    for cache in [found for found in gc.get_objects() if type(found) is _LRU_CACHE] if expired else ():
        held = gc.get_referents(cache)
        for _ in range(_DEEPEST_IN_A_CACHE):
            if not expired.isdisjoint(map(id, held)):
                cache.cache_clear()
                break
            held = gc.get_referents(*filter(_is_a_result, held))


def _is_a_result(value: object) -> bool:
    """Classes and functions lead to everything else."""
    return not callable(value) or isinstance(value, torch.nn.Module)
