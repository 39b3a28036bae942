"""Tells on every call whether a model is as it was, in a fraction of the time that describing it takes."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from torchtailor._torch.export import BOOKKEEPING
from torchtailor.state.guards import Describer, Transparent, describe

_IMMUTABLE = (type(None), bool, int, float, str, torch.dtype, torch.device, Tensor)


class ModelWatch:
    """Follows what `describe` sees of a model, and which tensors its attributes hold.

    Its parameters, buffers and modes are for the caller to compare. If every attribute is still the same
    object, only those that can change inside need a description.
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
        self._classes: list[Any] = list(dict.fromkeys(map(type, self._model.modules())))
        self._mutable = [*self._classes, *filter(_can_change, _own(self._model))]
        self._held, self._contents = _attributes(self._model), self._inside()
        self._whole: Any = _whole(self._model)

    def _inside(self) -> list[Any]:
        return [*_described(self._model, self._mutable), *(cls.forward for cls in self._classes)]


def _whole(model: nn.Module) -> Any:
    """A graph has the very tensors built in, so their equals, or a module's, will not do."""
    return describe(model), list(map(id, model.modules())), _described(model, _own(model))[-1]


def _described(model: nn.Module, values: list[Any]) -> list[Any]:
    describer = Describer(model)
    return [*map(describer, values), describer.tensor_ids]


def _own(model: nn.Module) -> list[Any]:
    held = (item for each in model.modules() for item in vars(each).items())
    return [value for name, value in held if name not in BOOKKEEPING and not isinstance(value, Transparent)]


def _attributes(model: nn.Module) -> list[Any]:
    modules = [each for _, each in model.named_modules(remove_duplicate=False)]
    return [*modules, *map(type, modules), *(value for each in modules for value in vars(each).values())]


def _can_change(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_can_change, value))
    return not isinstance(value, _IMMUTABLE)
