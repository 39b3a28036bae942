"""Where code finds settings that are no attributes of its module: in classes, globals and closures."""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

_WITHOUT_SETTINGS = {"torch", "numpy", "torchtailor", *sys.stdlib_module_names} - {"__main__"}
_MOST_REMEMBERED = 1024


class Surroundings(NamedTuple):
    variables: tuple[tuple[Mapping[str, Any], str], ...]
    cells: tuple[CellType, ...]
    names: tuple[str, ...]
    """All that the code mentions, and so the attributes that it can read of those values."""

    def values(self) -> Iterator[Any]:
        yield from (namespace.get(name) for namespace, name in self.variables)
        yield from map(_contents, self.cells)


def may_hold_settings(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in _WITHOUT_SETTINGS


def surroundings(owner: type | FunctionType) -> Surroundings:
    """With those of the functions that it calls by name."""
    # To remember a closure would keep alive what it holds, which may be a model.
    return _search(owner) if getattr(owner, "__closure__", None) else _remembered(owner)


def _search(owner: Any) -> Surroundings:
    classes = [cls for cls in getattr(owner, "__mro__", ()) if may_hold_settings(cls.__module__)]
    of_classes = [vars(cls) for cls in classes]
    pending = [members.get(entry) for members in of_classes for entry in ("forward", "__call__")] or [owner]
    variables: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}
    cells: list[CellType] = []
    names: dict[str, None] = {}
    visited: set[FunctionType] = set()
    while pending:
        function = _function(pending.pop())
        if function is None or function in visited:
            continue
        visited.add(function)
        pending.append(vars(function).get("__wrapped__"))
        if not may_hold_settings(function.__globals__.get("__name__")):
            continue
        cells += function.__closure__ or ()
        pending += map(_contents, function.__closure__ or ())
        for name in _names(function.__code__):
            names[name] = None
            for namespace in (function.__globals__, *of_classes):
                if name in namespace:
                    variables[id(namespace), name] = namespace, name
                    pending.append(namespace[name])
    return Surroundings(tuple(variables.values()), tuple(cells), tuple(names))


_remembered = functools.lru_cache(maxsize=_MOST_REMEMBERED)(_search)


def _function(value: Any) -> FunctionType | None:
    if isinstance(value, property):
        value = value.fget
    if isinstance(value, (staticmethod, classmethod)) or inspect.ismethod(value):
        value = value.__func__
    return value if isinstance(value, FunctionType) else None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not bound yet
        return None
