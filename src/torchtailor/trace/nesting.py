"""The tensors in what a model takes or returns."""

import dataclasses
from collections.abc import Iterator, Mapping

from torch import Tensor


def named_tensors_inside(value: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Through mappings, sequences and dataclasses. Other objects, such as caches, are not outputs."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors_inside(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from named_tensors_inside(item, f"{name}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        yield from named_tensors_inside(fields, name)


def tensors_inside(value: object) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors_inside(value)]
