"""A model's tensors as inputs of its graph, and the attributes that its forward pass assigns."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchtailor._torch.export import BOOKKEEPING, tables

MISSING = object()


class Slot(NamedTuple):
    """A place in a model."""

    kind: str
    """"parameter", "buffer" or "attribute"."""
    module: str
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}".removeprefix(".")

    def table(self, model: nn.Module) -> dict[str, Any]:
        return tables(model.get_submodule(self.module))[self.kind]


def contents(model: nn.Module) -> dict[Slot, Any]:
    return {
        Slot(kind, path, name): value
        for path, module in model.named_modules()
        for kind, table in tables(module).items()
        for name, value in table.items()
        if kind != "attribute" or name not in BOOKKEEPING
    }


def model_tensors(model: nn.Module) -> dict[Slot, Tensor]:
    return {slot: value for slot, value in contents(model).items() if isinstance(value, Tensor)}


def settings(values: dict[Slot, Any]) -> Hashable:
    """The plain values that a graph bakes in: a dropout's rate, an adapter's switch, a config's flags."""
    found: list[Hashable] = []
    seen: set[int] = set()
    for slot, value in values.items():
        if isinstance(value, (int, float, str)):
            found.append((slot, repr(value)))
        elif id(value) not in seen and not isinstance(value, Tensor):
            seen.add(id(value))
            members = _items(value) if isinstance(value, (list, tuple, dict)) else ()
            found += [(slot, repr(item)) for item in members if isinstance(item, (int, float, str))]
            # Saving a model rewrites its config's strings, which no graph depends on.
            fields = getattr(value, "__dict__", {}).items()
            found += [(slot, name, repr(item)) for name, item in fields if isinstance(item, (int, float))]
    return tuple(found)


class Snapshot:
    """What each module holds, to one level inside its lists, sets and dicts."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [(vars(module), _items(vars(module))) for module in model.modules()]
        self._users: dict[str, tuple[Any, list[Any]]] = {}
        for path, module in model.named_modules():
            for name, value in vars(module).items():
                if type(value) in (list, set) or isinstance(value, dict):
                    self._saved.append((value, _items(value)))
                    if name not in BOOKKEEPING:
                        self._users[Slot("attribute", path, name).name] = self._saved[-1]

    def changed_containers(self) -> list[str]:
        return [name for name, saved in self._users.items() if _differs(*saved)]

    def restore(self) -> None:
        for value, items in self._saved:
            if not _differs(value, items):
                continue
            value.clear()
            if isinstance(value, dict):
                value.update(zip(items[::2], items[1::2], strict=True))
            else:
                (value.extend if isinstance(value, list) else value.update)(items)


def _items(container: Any) -> list[Any]:
    return [x for pair in container.items() for x in pair] if isinstance(container, dict) else list(container)


def _differs(container: Any, items: list[Any]) -> bool:
    return list(map(id, _items(container))) != list(map(id, items))


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[Snapshot]:
    """Whatever the body does to the modules' attributes, flags and tables is undone."""
    snapshot = Snapshot(model)
    try:
        yield snapshot
    finally:
        snapshot.restore()
