"""Frozen dataclasses to and from JSON values, checked against their type hints.

Hints may use `int`, `float`, `str`, `bool`, `None`, `Any`, `Literal`, tuples, lists, mappings with `str` or
`int` keys, unions, and dataclasses (generic and recursive ones too). Dataclasses in one union must differ
in their fields' names or in a `Literal` field.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

Record = TypeVar("Record")
Decoder = Callable[[Any], Any]

# Far above any count, and small enough for arithmetic in floats.
_LARGEST_NUMBER = 10**40
# Properties that are written for the convenience of other readers, and ignored by ours.
_DERIVED = ("total",)


class Mismatch(ValueError):
    """A JSON value is not what its hint says. `path` leads to it."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str | int] = []

    def __str__(self) -> str:
        steps = (f".{key}" if str(key).isidentifier() else f"[{json.dumps(key)}]" for key in self.path)
        return f"{''.join(steps) or 'it'} {self.args[0]}"


def fields_of(record: Any) -> dict[str, Any]:
    """One level of a dataclass. As the `default` of a JSON encoder, it encodes any record."""
    kind: Any = type(record)
    return {name: getattr(record, name) for name in _written_names(kind)}


def decode(hint: type[Record], value: Any) -> Record:
    """Build a `hint` from a JSON value, or raise `Mismatch`."""
    any_hint: Any = hint
    return typing.cast(Record, _decoder(any_hint)(value))


@functools.cache
def _written_names(cls: Any) -> tuple[str, ...]:
    derived = (name for name in _DERIVED if isinstance(getattr(cls, name, None), property))
    return (*(field.name for field in dataclasses.fields(cls)), *derived)


@functools.cache
def _decoder(hint: Any) -> Decoder:
    origin = typing.get_origin(hint) or hint
    if dataclasses.is_dataclass(origin):
        return _record_decoder(origin, typing.get_args(hint))
    if origin in _CONTAINERS:
        return _CONTAINERS[origin](*typing.get_args(hint))
    if hint not in _SCALARS:
        raise TypeError(f"{hint!r} has no JSON form")
    return _SCALARS[hint]


def _expected(what: str, value: Any) -> Mismatch:
    containers: dict[type, str] = {dict: "an object", list: "a list"}
    found = containers.get(type(value)) or json.dumps(value)[:40]
    return Mismatch(f"should be {what}, not {found}")


def _exactly(kind: type, what: str) -> Decoder:
    def check(value: Any) -> Any:
        if type(value) is not kind:
            raise _expected(what, value)
        return value

    return check


_list = _exactly(list, "a list")
_object = _exactly(dict, "an object")


def _integer(value: Any) -> int:
    # Tools that hold all numbers as doubles write large integers like 1e+17.
    if type(value) is int or (type(value) is float and value.is_integer()):
        if abs(value) < _LARGEST_NUMBER:
            return int(value)
        raise Mismatch("is too large")
    raise _expected("a whole number", value)


def _number(value: Any) -> float:
    if type(value) is int:
        return float(_integer(value))
    if type(value) is not float or not math.isfinite(value):
        raise _expected("a finite number", value)
    if abs(value) >= _LARGEST_NUMBER:
        raise Mismatch("is too large")
    return value


def _anything(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise Mismatch("should hold only finite numbers") from None
    return value


def _each(entries: Iterable[tuple[Any, Decoder, Any]]) -> list[Any]:
    """Decode `(key, decoder, value)` entries, adding the key to the path of a mismatch."""
    decoded = []
    for key, decoder, value in entries:
        try:
            decoded.append(decoder(value))
        except Mismatch as mismatch:
            mismatch.path.insert(0, key)
            raise
    return decoded


def _sequence_decoder(build: Decoder, item_hint: Any) -> Decoder:
    item = _decoder(item_hint)

    def sequence(value: Any) -> Any:
        entries, decoded = _list(value), []
        try:
            for entry in entries:
                decoded.append(item(entry))
        except Mismatch as mismatch:
            mismatch.path.insert(0, len(decoded))
            raise
        return build(decoded)

    return sequence


def _tuple_decoder(*hints: Any) -> Decoder:
    if hints[1:] == (...,):
        return _sequence_decoder(tuple, hints[0])
    items = [_decoder(hint) for hint in hints]

    def fixed(value: Any) -> tuple[Any, ...]:
        if len(_list(value)) != len(items):
            raise Mismatch(f"should have {len(items)} items, not {len(value)}")
        return tuple(_each(zip(range(len(items)), items, value, strict=True)))

    return fixed


def _integer_key(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise _expected("keyed by whole numbers", key) from None


def _mapping_decoder(key_hint: Any, value_hint: Any) -> Decoder:
    key = _integer_key if key_hint is int else _decoder(key_hint)
    item = _decoder(value_hint)

    def mapping(value: Any) -> dict[Any, Any]:
        items = _each((name, item, entry) for name, entry in _object(value).items())
        return dict(zip(map(key, value), items, strict=True))

    return mapping


def _literal_decoder(*choices: Any) -> Decoder:
    kinds = {type(choice) for choice in choices}

    def literal(value: Any) -> Any:
        if type(value) not in kinds or value not in choices:
            raise _expected(" or ".join(map(json.dumps, choices)), value)
        return value

    return literal


def _union_decoder(*hints: Any) -> Decoder:
    optional = types.NoneType in hints
    members = [hint for hint in hints if hint is not types.NoneType]
    if len(members) == 1:
        only = _decoder(members[0])
        return lambda value: None if value is None else only(value)

    def union(value: Any) -> Any:
        if value is None and optional:
            return None
        distances = [_distance(hint, value) for hint in members]
        mismatches = []
        # A damaged record must not pass for a smaller one, so only the likeliest members are tried.
        for hint, distance in zip(members, distances, strict=True):
            if distance == min(distances):
                try:
                    return _decoder(hint)(value)
                except Mismatch as mismatch:
                    mismatches.append(mismatch)
        raise mismatches[0]

    return union


def _distance(hint: Any, value: Any) -> int:
    """How unlike a member of a union a value looks."""
    origin = typing.get_origin(hint) or hint
    if isinstance(value, dict) and hasattr(origin, "__dataclass_fields__"):
        return len(value.keys() ^ set(_written_names(origin)))
    # Among scalars and lists, the first member that accepts the value wins.
    return 1_000


def _bind(hint: Any, bindings: dict[Any, Any]) -> Any:
    """Replace the type variables in a field's hint."""
    if isinstance(hint, TypeVar):
        return bindings.get(hint, Any)
    variables = getattr(hint, "__parameters__", ()) if typing.get_origin(hint) else ()
    return hint[tuple(bindings.get(variable, Any) for variable in variables)] if variables else hint


def _record_decoder(cls: Any, arguments: tuple[Any, ...]) -> Decoder:
    fields = [field for field in dataclasses.fields(cls) if field.init]
    required = {f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING}

    @functools.cache  # On first use, since a record may contain its own type.
    def decoders() -> dict[str, Decoder]:
        hints = typing.get_type_hints(cls)
        bindings = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
        return {field.name: _decoder(_bind(hints[field.name], bindings)) for field in fields}

    def record(value: Any) -> Any:
        _object(value)
        decoded = {}
        try:
            for name, decoder in decoders().items():
                if name in value:
                    decoded[name] = decoder(value[name])
        except Mismatch as mismatch:
            mismatch.path.insert(0, name)
            raise
        if len(decoded) < len(fields):
            _check_absences(value, required, _written_names(cls))
        return cls(**decoded)

    return record


def _check_absences(value: dict[str, Any], required: set[str], known: tuple[str, ...]) -> None:
    if missing := sorted(required - value.keys()):
        raise Mismatch(f"lacks {', '.join(map(json.dumps, missing))}")
    # Beside a complete record an unknown field is harmless. Here it may be a misspelling of an absent one.
    if unknown := sorted(value.keys() - known):
        raise Mismatch(f"has an unknown field {json.dumps(unknown[0])} (the fields are {', '.join(known)})")


_SCALARS: dict[Any, Decoder] = {
    int: _integer,
    float: _number,
    str: _exactly(str, "text"),
    bool: _exactly(bool, "true or false"),
    types.NoneType: _exactly(types.NoneType, "null"),
    Any: _anything,
}
_CONTAINERS: dict[Any, Callable[..., Decoder]] = {
    tuple: _tuple_decoder,
    list: functools.partial(_sequence_decoder, list),
    dict: _mapping_decoder,
    Mapping: _mapping_decoder,
    Literal: _literal_decoder,
    typing.Union: _union_decoder,
    types.UnionType: _union_decoder,
}
