"""The one walker of Python state: it finds the containers that some objects reach, and restores them.

Nothing is copied but the containers' lists of items, since hooks and closures refer to the very objects.
"""

import contextlib
import functools
import operator
import types
import weakref
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtailor._torch import flex
from torchtailor.state.closure_vars import Captured, filled_cells, global_names, is_installed, is_users
from torchtailor.state.rng import RngState
from torchtailor.state.structure import slots_of

ATOMS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
_TABLES = {dict, OrderedDict, set, list}
_LIBRARY_HOLDERS = (
    types.SimpleNamespace,
    UserDict,
    UserList,
    nn.Module,
    torch.distributions.Distribution,
    torch.amp.GradScaler,
)
_MOST_ARRAY_BYTES = 1 << 24


class _Variable(NamedTuple):
    """A container of one item: a slot, a closure's cell or a global."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


class _TensorAt(int):
    """A place in the list that `Snapshot.release` returned."""


class Snapshot:
    """The present items of every list, set, dict and user's object that the roots reach.

    A subclass may put other tensors in place of those that it meets (`swap`), and keep out of some
    objects (`enters`). This class keeps out of torchtailor's own, whose state must outlast a restore.
    """

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[Tensor] = []
        """Each tensor that was met, as `swap` left it."""
        self._saved: list[tuple[Any, Any]] = []
        self._with_tensors: list[int] = []
        self._tensors_met = 0
        self._helpers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._seen: dict[int, tuple[object, Any]] = {}
        self._pending: list[tuple[Any, str]] = []
        self.roots = self.add(roots)

    def swap(self, tensor: Tensor, name: str) -> Tensor:
        """Return the tensor to put wherever this one is. `name` is the nearest key or attribute."""
        return tensor

    def enters(self, value: Any) -> bool:
        """Return whether to look inside a container or object. It is asked once for each."""
        return not type(value).__module__.startswith("torchtailor.")

    def add(self, value: Any, name: str = "") -> Any:
        """Walk from one more root, and return it with its tensors swapped."""
        swapped = self._visit(value, name)
        while self._pending:  # a queue and not recursion, since objects may be linked without bound
            self._open(*self._pending.pop())
        return swapped

    def let_go(self) -> None:
        """Forget the swapped-in tensors, so that each lives only as long as its holder keeps it."""
        self._seen.clear()
        self.tensors = []

    def release(self) -> list[Tensor]:
        """Hand the tensors over to the caller, who passes them or their equals to later calls."""
        tensors = self.tensors
        places = {id(tensor): _TensorAt(index) for index, tensor in enumerate(tensors)}
        self._saved = self._with(lambda item: places.get(id(item), item))
        self.roots = ()
        self.let_go()
        return tensors

    def changed(self, tensors: Sequence[Any] = ()) -> Iterator[tuple[int, Any]]:
        """Yield each container that now has other items, after its number in the order of the walk."""
        for index, (holder, items) in enumerate(self._resolved(tensors)):
            if (items or holder) and not _is_same(_read(holder), items):
                yield index, holder

    def restore(self, tensors: Sequence[Tensor] = ()) -> None:
        """Give each container the very items that it had."""
        for holder, items in reversed(self._resolved(tensors)):
            if items or holder:
                _write(holder, items)

    @contextlib.contextmanager
    def rewound(self, tensors: Sequence[Tensor] = ()) -> Iterator[None]:
        """Restore the containers inside the block, and return to the present after it."""
        present = [(holder, _read(holder) if holder else ()) for holder, _ in self._saved]
        try:
            self.restore(tensors)
            yield
        finally:
            for holder, items in present:
                if items or holder:
                    _write(holder, items)

    def _resolved(self, tensors: Sequence[Any]) -> list[tuple[Any, Any]]:
        if not tensors:
            return self._saved
        return self._with(lambda item: tensors[item] if type(item) is _TensorAt else item)

    def _with(self, convert: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
        saved = self._saved.copy()
        for index in self._with_tensors:
            holder, items = saved[index]
            saved[index] = holder, _mapped(convert, items)
        return saved

    def _visit(self, value: Any, name: str) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind in _TABLES and not value:  # most are: a module has a dozen tables of hooks
            self._saved.append((value, ()))
            return value
        if isinstance(value, tuple):
            return _rebuilt(value, [self._visit(item, name) for item in value])
        is_tensor = isinstance(value, Tensor)
        self._tensors_met += is_tensor
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self.swap(value, name) if is_tensor else value
            if is_tensor:
                self.tensors.append(swapped := self._seen[id(value)][1])
                # bitsandbytes' 8-bit layers move a weight's attributes away at their first call.
                if swapped is value and kind is not nn.Parameter and issubclass(kind, nn.Parameter):
                    self._saved.append((vars(value), dict(vars(value))))
            elif self.enters(value):
                self._pending.append((value, name))
        return self._seen[id(value)][1]

    def _save(self, holder: Any, name: str) -> None:
        items, met, visit = _read(holder), self._tensors_met, self._visit
        if isinstance(items, dict):
            swapped: Any = {  # an optimizer's state has tensors as keys
                key if type(key) is str else visit(key, name): visit(item, key if type(key) is str else name)
                for key, item in items.items()
            }
        else:
            swapped = [visit(item, name) for item in items]
        self._saved.append((holder, items))
        if self._tensors_met != met:
            self._with_tensors.append(len(self._saved) - 1)
            if not _is_same(swapped, items):
                _write(holder, swapped)

    def _save_attribute(self, holder: Any, name: str, assign: Callable[[Any, str, Any], None]) -> None:
        read = functools.partial(getattr, holder, name, None)
        self._save(_Variable(read, functools.partial(assign, holder, name)), name)

    def _open(self, holder: Any, name: str) -> None:
        if isinstance(holder, (dict, list, set, deque)):
            self._save(holder, name)
        kind: type = type(holder)
        if kind is Captured:
            self._open_callable(holder.function)
        elif _holds_user_state(kind):
            self._open_object(holder, kind, name)

    def _open_object(self, holder: Any, kind: type, name: str) -> None:
        if isinstance(holder, torch.jit.ScriptModule):  # its tables are in C++
            own = (*holder.named_parameters(recurse=False), *holder.named_buffers(recurse=False))
            for attribute in ("training", *(name for name, _ in own)):
                self._save_attribute(holder, attribute, setattr)
            self._visit(tuple(holder.children()), "")
        if isinstance(holder, nn.modules.lazy.LazyModuleMixin):  # it changes class at its first call
            self._save_attribute(holder, "__class__", object.__setattr__)
        if hasattr(holder, "__dict__"):
            self._save(vars(holder), name)
        for slot in slots_of(kind):
            if hasattr(holder, slot):
                self._save_attribute(holder, slot, object.__setattr__)

    def _open_callable(self, function: Any) -> None:
        self._visit(function, "")
        if isinstance(function, functools.partial):
            self._visit((function.args, function.keywords, Captured(function.func)), "")
        elif isinstance(function, types.MethodType):
            self._visit((function.__self__, Captured(function.__func__)), "")
            self._open_helpers(each for cls in type(function.__self__).__mro__ for each in vars(cls).values())
        elif isinstance(function, types.FunctionType):
            for cell in filled_cells(function):
                self._save_attribute(cell, "cell_contents", setattr)
            variables = function.__globals__
            for name in (names := variables.keys() & global_names(function.__code__)):
                access = (functools.partial(each, name) for each in (variables.get, variables.__setitem__))
                self._save(_Variable(*access), name)
            self._open_helpers(
                [*map(variables.get, names), *(c.cell_contents for c in filled_cells(function))]
            )

    def _open_helpers(self, values: Iterable[Any]) -> None:
        """Follow the user's own functions among these, such as one that counts steps or logs the loss."""
        for value in values:
            is_own = type(value) is types.FunctionType and not is_installed(value.__module__)
            if is_own and value not in self._helpers:
                self._helpers.add(value)
                self._visit(Captured(value), "")


class RunSnapshot(Snapshot):
    """A snapshot of all that running a model may change, with random generators and small NumPy arrays."""

    def __init__(self, *roots: Any) -> None:
        self.generators = RngState()
        self._arrays: list[tuple[Any, Any]] = []
        super().__init__(*roots)

    def enters(self, value: Any) -> bool:
        self.generators.include(value)
        if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_ARRAY_BYTES:
            self._arrays.append((value, value.copy()))
        return not isinstance(value, Optimizer)  # it has its turn when the step uses it

    def restore(self, tensors: Sequence[Tensor] = ()) -> None:
        """Restore the containers and arrays, but not the generators."""
        super().restore(tensors)
        for array, copy in reversed(self._arrays):
            np.copyto(array, copy)

    def close(self) -> None:
        """Restore everything for the last time, and hold nothing more."""
        self.restore()
        self.generators.restore()
        self._saved, self._with_tensors, self._arrays = [], [], []


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Undo whatever the block does to the model's attributes, flags and containers."""
    snapshot = Snapshot(model, vars(model))  # the model itself may be a holder of ours
    # bitsandbytes lays a weight out anew for some CPUs, and notes that in an attribute, which is restored.
    packed = [(t, t.data) for t in snapshot.tensors if hasattr(t, "quant_state")]
    try:
        yield
    finally:
        snapshot.restore()
        for weight, data in packed:
            weight.data = data


@functools.cache
def _holds_user_state(kind: type) -> bool:
    """Return whether to look inside a class's instances. Loggers, locks and graphs lead to no tensor."""
    if issubclass(kind, _LIBRARY_HOLDERS) or kind.__module__ == flex.MODULE:  # a BlockMask
        return True
    is_ours = kind.__module__.startswith("torchtailor.")
    return not issubclass(kind, (type, types.ModuleType)) and (is_ours or is_users(kind.__module__))


def _rebuilt(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    if all(map(operator.is_, original, items)):
        return original
    kind = type(original)
    return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)


def _mapped(convert: Callable[[Any], Any], items: Any) -> Any:
    def each(item: Any) -> Any:
        return _rebuilt(item, _mapped(convert, item)) if isinstance(item, tuple) else convert(item)

    if isinstance(items, dict):
        return {each(key): each(item) for key, item in items.items()}
    return list(map(each, items))


def _is_same(first: Any, second: Any) -> bool:
    """Whether two containers have the very same items. Tuples may have been rebuilt."""
    if len(first) != len(second):
        return False
    if first and isinstance(first, dict) and not _is_same(first.values(), second.values()):
        return False
    return all(map(operator.is_, first, second)) or all(
        a is b or (isinstance(a, tuple) and type(a) is type(b) and _is_same(a, b))
        for a, b in zip(first, second, strict=True)
    )


def _read(holder: Any) -> Any:
    if isinstance(holder, dict):
        return dict(holder.items())
    return [holder.read()] if type(holder) is _Variable else list(holder)


def _write(holder: Any, items: Any) -> None:
    """Write through the base classes' methods, since a subclass may forbid writes."""
    if type(holder) is _Variable:
        if holder.read() is not items[0]:
            holder.write(items[0])
    elif _is_same(holder, items):
        return
    elif isinstance(holder, dict):
        base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        if not _is_same(holder.keys(), list(items)):
            base.clear(holder)
        for key in items:
            base.__setitem__(holder, key, items[key])
    else:
        base = next(kind for kind in (list, set, deque) if isinstance(holder, kind))
        base.clear(holder)
        getattr(base, "update" if base is set else "extend")(holder, items)
