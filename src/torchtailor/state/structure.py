"""Take the tensors out of any Python value, and put others back.

Pytrees stop at classes that nobody registered, such as transformers' caches, and cannot say that a call
changed its arguments. This goes through plain objects too, and keeps their identity.
"""

import enum
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Size, SymBool, SymFloat, SymInt, Tensor, nn

_HEAP_TYPE = 1 << 9
_ATOMS = (nn.Module, enum.Enum, SymInt, SymFloat, SymBool)


class TensorAt(NamedTuple):
    tensor: int
    tag: str = "tensor"


class ObjectAt(NamedTuple):
    record: int
    tag: str = "object"


class TupleOf(NamedTuple):
    cls: type
    items: tuple[Any, ...]


class Constant:
    """A value that is neither a tensor nor a container. It equals only its own type, so 1 is not 1.0."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
        except TypeError:
            value = repr(value) if isinstance(value, (set, slice)) else id(value)
        self._key: tuple[type, Any] = (type(self.value), repr(value) if isinstance(value, float) else value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


Reference = TensorAt | ObjectAt | TupleOf | Constant


class Record(NamedTuple):
    """The contents of a list, a dict or a plain object."""

    cls: type
    items: tuple[tuple[Any, Reference], ...]
    attributes: tuple[tuple[str, Reference], ...]


class Structure(NamedTuple):
    """A value without its tensors. Hashable."""

    root: Reference
    records: tuple[Record, ...]


class Flat(NamedTuple):
    structure: Structure
    tensors: list[Tensor]
    """Each once, however often it occurs."""
    objects: list[Any]
    """The mutable objects behind `structure.records`."""


@functools.cache
def is_mutable(cls: Any) -> bool:
    if issubclass(cls, (list, dict, types.SimpleNamespace)):
        return True
    in_python = all(base.__flags__ & _HEAP_TYPE for base in cls.__mro__[:-1]) and cls is not object
    return in_python and cls.__new__ is object.__new__ and not issubclass(cls, _ATOMS)


@functools.cache
def slots_of(cls: Any) -> tuple[str, ...]:
    """Return the attributes that a class's instances keep outside their `__dict__`."""
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    slots = tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))
    return (*slots, "default_factory") if issubclass(cls, defaultdict) else slots


def attributes_of(value: Any) -> Mapping[str, Any]:
    """Return an object's attributes, with those in slots."""
    cls: Any = type(value)
    fields: Mapping[str, Any] = getattr(value, "__dict__", {})
    slots = {name: getattr(value, name) for name in slots_of(cls) if hasattr(value, name)}
    return {**slots, **fields} if slots else fields


def set_attributes(target: Any, attributes: Mapping[str, Any]) -> None:
    """Set an object's attributes, past any `__setattr__` of its class."""
    cls: Any = type(target)
    for name, item in attributes.items():
        if name in slots_of(cls):
            object.__setattr__(target, name, item)
        else:
            vars(target)[name] = item


def flatten(value: Any, tensors: Sequence[Tensor] = (), objects: Sequence[Any] = ()) -> Flat:
    """Split a value into its structure, tensors and objects.

    The given `tensors` and `objects` keep their numbers, and the objects are recorded as they are now.
    """
    walk = _Walk(tensors, objects)
    root = walk.refer(value)
    records = tuple(map(walk.record, walk.objects))  # The list grows as it is read.
    return Flat(Structure(root, records), walk.tensors, walk.objects)


class _Walk:
    """The state of one `flatten`. A recursive closure's cycle would keep the tensors alive."""

    def __init__(self, tensors: Sequence[Tensor], objects: Sequence[Any]) -> None:
        self.tensors, self.objects = list(tensors), list(objects)
        self._seen: dict[int, Reference] = {id(t): TensorAt(index) for index, t in enumerate(tensors)}
        self._seen |= {id(known): ObjectAt(index) for index, known in enumerate(objects)}

    def refer(self, item: Any) -> Reference:
        if id(item) in self._seen:
            return self._seen[id(item)]
        if isinstance(item, Tensor):
            self.tensors.append(item)
            return self._seen.setdefault(id(item), TensorAt(len(self.tensors) - 1))
        if is_mutable(type(item)):  # type: ignore[arg-type]
            self.objects.append(item)
            return self._seen.setdefault(id(item), ObjectAt(len(self.objects) - 1))
        if isinstance(item, tuple) and not isinstance(item, Size):
            return TupleOf(type(item), tuple(map(self.refer, item)))
        return Constant(item)

    def record(self, item: Any) -> Record:
        items = item.items() if isinstance(item, dict) else enumerate(item) if isinstance(item, list) else ()
        return Record(
            type(item),
            tuple((key, self.refer(child)) for key, child in items),
            tuple((name, self.refer(child)) for name, child in attributes_of(item).items()),
        )


def references_in(structure: Structure, roots: Sequence[Reference] | None = None) -> Iterator[Reference]:
    """Yield all that a structure holds, or only what can be reached from `roots`."""
    objects = map(ObjectAt, range(len(structure.records)))
    pending, seen = [structure.root, *objects] if roots is None else list(roots), set()
    for reference in pending:
        if isinstance(reference, TupleOf):
            pending += reference.items
        elif isinstance(reference, ObjectAt) and reference.record not in seen:
            seen.add(reference.record)
            record = structure.records[reference.record]
            pending += (item for _, item in (*record.items, *record.attributes))
        yield reference


def with_constants(structure: Structure, replace: Callable[[Any], Any]) -> Structure:
    """Return a structure with `replace(value)` for each constant. It asks for them in a fixed order."""

    def changed(reference: Reference) -> Reference:
        if isinstance(reference, Constant):
            return reference if (new := replace(reference.value)) is reference.value else Constant(new)
        if isinstance(reference, TupleOf):
            return TupleOf(reference.cls, tuple(map(changed, reference.items)))
        return reference

    root = changed(structure.root)
    records = (
        Record(cls, *(tuple((key, changed(item)) for key, item in pairs) for pairs in contents))
        for cls, *contents in structure.records
    )
    return Structure(root, tuple(records))


def build(
    structure: Structure, tensors: Sequence[Tensor], objects: Sequence[Any] = (), stale: Sequence[int] = ()
) -> tuple[Any, list[Any]]:
    """Rebuild a value from its structure and tensors, and return it with its objects.

    The first records stand for `objects`, of which the `stale` are refilled.
    """
    new = range(len(objects), len(structure.records))
    made = [*objects, *(_blank(structure.records[index].cls) for index in new)]
    resolve = functools.partial(_resolve, tensors, made)
    for index in (*stale, *new):
        _, items, attributes = structure.records[index]
        _fill(made[index], {k: resolve(v) for k, v in items}, {k: resolve(v) for k, v in attributes})
    return resolve(structure.root), made


def _resolve(tensors: Sequence[Tensor], objects: Sequence[Any], reference: Reference) -> Any:
    if isinstance(reference, TupleOf):
        items = [_resolve(tensors, objects, item) for item in reference.items]
        return getattr(reference.cls, "_make", reference.cls)(items)
    if isinstance(reference, Constant):
        return reference.value
    return tensors[reference.tensor] if isinstance(reference, TensorAt) else objects[reference.record]


def _blank(cls: Any) -> Any:
    return cls.__new__(cls)


def _fill(target: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> None:
    if isinstance(target, list):
        target[:] = items.values()
    elif isinstance(target, dict):
        # Subclasses may forbid writes, and an OrderedDict breaks under `dict`'s methods.
        base: Any = next(cls for cls in type(target).__mro__ if cls.__module__ in ("builtins", "collections"))
        base.clear(target)
        for key, item in items.items():
            base.__setitem__(target, key, item)
    getattr(target, "__dict__", {}).clear()
    set_attributes(target, attributes)
