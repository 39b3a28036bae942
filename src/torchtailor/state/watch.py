"""Tells on every call whether a model is as it was, in a fraction of the time that describing it takes."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from torchtailor._torch.export import BOOKKEEPING
from torchtailor.state.guards import Describer, Transparent, describe

_IMMUTABLE = (type(None), bool, int, float, str, torch.dtype, torch.device, Tensor)


class ModelWatch:
    """Follows what `describe` sees of a model, and its modes. Its weights are for the caller to compare.

    If every attribute is still the same object, only those that can change inside need a description.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._has_changed = model, False
        self._start()

    def is_same(self, model: nn.Module) -> bool:
        if self._has_changed or model is not self._model:
            return False
        if self._whole is None:
            self._start()
        now = _attributes(model)
        if len(now) == len(self._held) and all(map(operator.is_, now, self._held)):
            return self._inside() == self._contents
        if is_same := bool(_whole(model) == self._whole):
            self._start()
        return is_same

    def __getstate__(self) -> dict[str, Any]:
        """A description holds for these very objects alone, so a copy makes its own at its first call."""
        return {"_model": self._model, "_has_changed": not self.is_same(self._model), "_whole": None}

    def _start(self) -> None:
        modules = list(self._model.modules())
        own = (value for each in modules for name, value in vars(each).items() if name not in BOOKKEEPING)
        self._classes: list[Any] = list(dict.fromkeys(map(type, modules)))
        self._mutable = [*self._classes, *filter(_can_change, own)]
        self._held, self._contents = _attributes(self._model), self._inside()
        self._whole: Any = _whole(self._model)

    def _inside(self) -> list[Any]:
        described = map(Describer(self._model), self._mutable)
        return [*described, *(cls.forward for cls in self._classes)]


def _whole(model: nn.Module) -> Any:
    return describe(model), [each.training for each in model.modules()]


def _attributes(model: nn.Module) -> list[Any]:
    modules = [each for _, each in model.named_modules(remove_duplicate=False)]
    return [*modules, *map(type, modules), *(value for each in modules for value in vars(each).values())]


def _can_change(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_can_change, value))
    return not isinstance(value, (*_IMMUTABLE, Transparent))
