"""A graph hears from an opaque submodule only through its result. This finds modules that talk otherwise,
such as a layer that leaves an auxiliary loss in an attribute for its parent to read."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchtailor.graph.export import Exported, ExportError
from torchtailor.graph.state import Slot, contents


class Change(NamedTuple):
    module: nn.Module
    attribute: str
    in_place: bool
    """The same list, set or dict has other items."""


class StateWatch:
    """Keeps no tensor alive."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = {slot: _marks(value) for slot, value in contents(model).items()}

    def changes(self) -> Iterator[tuple[Slot, bool]]:
        for slot, value in contents(self._model).items():
            old, new = self._before.get(slot, []), _marks(value)
            if len(old) != len(new) or not all(map(_is_same, old, new)):
                yield slot, bool(old) and _is_same(old[0], new[0])


def _marks(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, set)) else ()
    return [weakref.ref(each) if isinstance(each, Tensor) else each for each in (value, *items)]


def _is_same(old: Any, new: Any) -> bool:
    return old() is new() if isinstance(old, weakref.ref) and isinstance(new, weakref.ref) else old is new


def is_inside(path: str, opaque: Collection[str]) -> bool:
    return any(path == each or path.startswith(f"{each}.") for each in opaque)


def forbid(module: nn.Module, path: str, attribute: str) -> None:
    """Make it an error to use this attribute of a module that is only a copy."""

    def refuse(*_: Any) -> Any:
        name = f"{path}.{attribute}".removeprefix(".")
        raise ExportError(f"it uses `{name}`, which a submodule changes while it runs")

    module.__class__ = type(type(module).__name__, (type(module),), {attribute: property(refuse, refuse)})


def require_no_channel(
    exported: Exported, opaque: Collection[str], changed: Sequence[tuple[str, str]]
) -> None:
    """`changed` are the attributes outside the opaque submodules that the real call assigns."""
    assigned = {(slot.module, slot.attribute) for slot in exported.assigned}
    told = [place for place in assigned if is_inside(place[0], opaque)]
    if places := told or [place for place in changed if place not in assigned]:
        name = ".".join(places[0]).removeprefix(".")
        raise ExportError(f"it shares `{name}` with a submodule that the graph cannot contain")
