"""The Python state of a block, so that a second run sees what the first saw and leaves no trace."""

import contextlib
import functools
import operator
import sys
import types
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from torchtailor._torch.recompute import PARAMETER_TABLE, gathers_its_weights

_ATOMS = {type(None), bool, int, float, str, bytes}
_TABLES = {dict, OrderedDict, set, list}
_HOLDERS = (nn.Module, types.SimpleNamespace, UserDict, UserList)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "torchtailor"}
_Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


@functools.cache
def _holds_user_state(cls: type) -> bool:
    if issubclass(cls, _HOLDERS):
        return True
    return (
        not issubclass(cls, (type, types.ModuleType)) and cls.__module__.partition(".")[0] not in _LIBRARIES
    )


class _TensorAt(int):
    """A place in `Attributes.tensors`."""


class Attributes:
    """The contents of every container that a module reaches: flags, counters, caches, buffers and hooks."""

    def __init__(self, module: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        """The caller takes these over, and supplies them again to `rewound`."""
        self.holds_fsdp = False
        """Whether FSDP gathers and frees weights in the course of the module's `forward`."""
        self._root = module
        self._contents: list[tuple[_Container, Any]] = []
        # Most are empty: a module has a dozen tables of hooks.
        self._empty: list[_Container] = []
        self._with_tensors: set[int] = set()
        self._seen: dict[int, Any] = {}
        self._pending: list[Any] = [module]
        while self._pending:
            self._open(self._pending.pop())
        self._seen.clear()

    @contextlib.contextmanager
    def rewound(self, tensors: list[Tensor]) -> Iterator[None]:
        filled = [*filter(None, self._empty), *(container for container, _ in self._contents)]
        present = [(container, _copy(container)) for container in filled]
        try:
            self._clear_empty()
            for container, past in self._contents:
                has_tensors = id(container) in self._with_tensors
                _fill(container, _mapped(past, functools.partial(_resolve, tensors)) if has_tensors else past)
            yield
        finally:
            self._clear_empty()
            for container, contents in present:
                _fill(container, contents)

    def _clear_empty(self) -> None:
        for container in filter(None, self._empty):
            _fill(container, {} if isinstance(container, dict) else [])

    def _open(self, holder: Any) -> None:
        if isinstance(holder, (dict, list, set, deque)):
            self._note(holder)
        cls: type = type(holder)
        if _holds_user_state(cls) and hasattr(holder, "__dict__"):
            if isinstance(holder, nn.Module):
                self._leave_sharded_weights(holder)
            self._note(vars(holder))

    def _leave_sharded_weights(self, module: nn.Module) -> None:
        """FSDP swaps them as backward goes, and counts on finding what it put there."""
        cls: type = type(module)
        self.holds_fsdp |= module is not self._root and gathers_its_weights(cls)
        table = vars(module).get(PARAMETER_TABLE)
        if self.holds_fsdp and table is not None:
            self._seen[id(table)] = table

    def _note(self, container: _Container) -> None:
        self._met_tensor = False
        contents = _mapped(container, self._refer)
        if self._met_tensor:
            self._with_tensors.add(id(container))
        self._contents.append((container, contents))

    def _refer(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if type(value) in _TABLES and not value:
            self._empty.append(value)
            return value
        if type(value) is tuple:
            items = tuple(map(self._refer, value))
            return value if _same(items, value) else items
        if isinstance(value, Tensor):
            self._met_tensor = True
            if id(value) not in self._seen:
                self._seen[id(value)] = _TensorAt(len(self.tensors))
                self.tensors.append(value)
            return self._seen[id(value)]
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            self._pending.append(value)
        return value


def _resolve(tensors: list[Tensor], value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_resolve(tensors, item) for item in value)
    return tensors[value] if type(value) is _TensorAt else value


def _copy(container: _Container) -> Any:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _mapped(contents: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(contents, dict):
        return {key: convert(value) for key, value in contents.items()}
    return list(map(convert, contents))


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _fill(container: _Container, contents: Any) -> None:
    """Through the base classes' methods, since a subclass may forbid writes."""
    if not (container or contents):
        return
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        if not _same(container, contents):
            base.clear(container)
        elif _same(container.values(), contents.values()):
            return
        for key, value in contents.items():
            base.__setitem__(container, key, value)
    elif not _same(container, contents):
        base = next(cls for cls in (list, set, deque) if isinstance(container, cls))
        base.clear(container)
        getattr(base, "update" if base is set else "extend")(container, contents)
