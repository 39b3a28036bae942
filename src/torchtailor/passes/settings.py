"""The settings of a model that decide which ops it runs, and so its memory."""

from collections.abc import Iterator

from torch import nn

_DROPOUT_FIELDS = ("dropout", "drop_prob", "drop_path", "layerdrop", "pdrop")


def switches(model: nn.Module) -> Iterator[str]:
    """The public booleans that are on, such as `use_cache`, and choices such as that of attention's kernel.

    Each is named without its module, and an empty name ends a module.
    """
    configurations = {
        id(vars(m)["config"]): vars(m)["config"] for m in model.modules() if "config" in vars(m)
    }
    for holder in (*model.modules(), *configurations.values()):
        for name, value in getattr(holder, "__dict__", {}).items():
            if value is True and name != "training" and name[0] != "_":
                yield name
            elif type(value) is str and "implementation" in name:
                yield f"{name.strip('_')}={value}"
        yield ""


def switch_names(model: nn.Module) -> tuple[str, ...]:
    return tuple(sorted(set(switches(model)) - {""}))


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Where the rates above zero are."""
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
