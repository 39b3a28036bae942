"""A model's tensors as inputs of its graph, and the attributes that its forward pass assigns."""

import contextlib
from collections.abc import Iterator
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


class Snapshot:
    """What each module holds, to one level inside its lists, sets and dicts."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (f"{path}.{name}".removeprefix("."), name in BOOKKEEPING, value, _items(value))
            for path, module in model.named_modules()
            for name, value in (("training", vars(module)), *vars(module).items())
            if type(value) in (list, set) or isinstance(value, dict)
        ]

    def changed_containers(self) -> list[str]:
        return [name for name, torchs, value, items in self._saved if not torchs and _differs(value, items)]

    def restore(self) -> None:
        for _, _, value, items in self._saved:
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
