"""The settings of a model that decide which ops it runs, and so its memory."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import nn

from torchtailor._torch.module_tables import own_parameters
from torchtailor.state.settings import Place, settings_of

_NO_SWITCHES = "training", "compute_type_is_set"  # bitsandbytes sets the second in a first call
_DROPOUT_FIELDS = ("dropout", "drop_prob", "drop_path", "layerdrop", "pdrop")
_INTEGERS = "integers="
_MOST_IDLE_CHANGES = 2


def _holders(model: nn.Module) -> list[object]:
    modules = list(model.modules())
    configurations = {id(vars(m)["config"]): vars(m)["config"] for m in modules if "config" in vars(m)}
    return [*modules, *configurations.values()]


def switches(model: nn.Module) -> Iterator[str]:
    """Yield the public booleans that are on, such as `use_cache`, and choices such as attention's kernel.

    Each is named without its module, and an empty name ends a module.
    """
    for holder in _holders(model):
        for name, value in getattr(holder, "__dict__", {}).items():
            if value is True and name not in _NO_SWITCHES and name[0] != "_":
                yield name
            elif type(value) is str and "implementation" in name:
                yield f"{name.strip('_')}={value}"
        yield ""


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the module and the attribute of each dropout rate above zero."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) is float and value > 0 and _is_rate(module, name)
    ]


def _is_rate(module: nn.Module, name: str) -> bool:
    if name == "p":
        return any("drop" in cls.__name__.lower() for cls in type(module).__mro__)
    return any(field in name for field in _DROPOUT_FIELDS)


def _integers_v1(model: nn.Module) -> list[tuple[str, str]]:
    """List the public whole numbers as saved plans digest them. Frozen, so that those plans keep matching."""
    return sorted(
        (name, repr(value))
        for holder in _holders(model)
        for name, value in getattr(holder, "__dict__", {}).items()
        if name[0] != "_" and (type(value) is int or (type(value) is tuple and value and _are_ints(value)))
    )


def _are_ints(values: tuple[Any, ...]) -> bool:
    return all(type(value) is int for value in values)


def setting_names(model: nn.Module) -> tuple[str, ...]:
    """Return the settings as a plan records them: the switches by name, and a digest of the whole numbers."""
    digest = hashlib.sha256(repr(_integers_v1(model)).encode()).hexdigest()[:16]
    return (*sorted(set(switches(model)) - {""}), f"{_INTEGERS}{digest}")


def has_settings(model: nn.Module, recorded: tuple[str, ...]) -> bool:
    """Whether the model has a plan's settings. The first release's plans have no digest."""
    names = setting_names(model)
    return recorded == (names if recorded and recorded[-1].startswith(_INTEGERS) else names[:-1])


def _followed(model: nn.Module, floats: Sequence[str]) -> dict[Place, Any]:
    """Return the settings that a call's key lacks, each module's code and weights' shapes, and `floats`."""
    modules = list(model.modules())
    found = {
        place: value
        for place, value in settings_of(modules).items()
        if not (type(value) is float and _is_rate(modules[place[0]], place[1]))
    }
    for index, module in enumerate(modules):
        code = getattr(getattr(type(module), "forward", None), "__qualname__", "")
        found[index, "", ""] = code, *[weight.shape for weight in own_parameters(module)]
    return found | {(-1, "argument", str(index)): text for index, text in enumerate(floats)}


class SettingsWatch:
    """Follows a model's settings, and learns which only count steps or follow a schedule."""

    def __init__(self, model: nn.Module, floats: Sequence[str]) -> None:
        self._first = self._last = _followed(model, floats)
        self._moved: set[Place] = set()
        self._idle_changes: dict[Place, float] = defaultdict(float)

    def changes(self, model: nn.Module, floats: Sequence[str]) -> frozenset[Any]:
        """Return the settings that differ from when the plan was applied, with their values."""
        now = _followed(model, floats)
        if now == self._last == self._first:
            return frozenset()
        self._moved = {place for place, _ in now.items() ^ self._last.items()}
        self._last = now
        changed = now.items() ^ self._first.items()
        return frozenset(item for item in changed if self._idle_changes[item[0]] < _MOST_IDLE_CHANGES)

    def planned(self, needed: int, needed_before: Collection[int]) -> None:
        """Compare a new plan's memory with that of earlier plans for the same inputs.

        Without any, a change counts as half idle: on inputs of ever new sizes, a counter would plan for ever.
        """
        for place in self._moved:
            self._idle_changes[place] += (needed in needed_before) if needed_before else 0.5
