"""Whether two modules would export to the same graph."""

import functools
from collections.abc import Hashable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torchtailor._torch.export import BOOKKEEPING
from torchtailor._torch.module_tables import TENSOR_TABLES
from torchtailor.passes.chunk.survey import Spec
from torchtailor.passes.switchboard import users_forward

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_CODE = (FunctionType, type(len), type, functools.partial)
_IGNORED = ("forward", "_is_hf_initialized")


def code_of(root: nn.Module) -> tuple[Any, ...]:
    """All that a graph bakes in: classes, functions, settings, and the layouts and ties of the weights."""
    described: dict[int, Hashable] = {id(module): path for path, module in root.named_modules()}

    def describe(value: Any, depth: int) -> Any:
        if isinstance(value, _PLAIN):
            return type(value), value
        if id(value) not in described:
            described[id(value)] = (
                (len(described), Spec.of(value)) if _is_dense(value) else parts(value, depth)
            )
        return described[id(value)]

    def parts(value: Any, depth: int) -> Any:
        if isinstance(value, MethodType):
            return value.__func__
        if isinstance(value, _CODE):
            return value
        items = value.items() if isinstance(value, dict) else getattr(value, "__dict__", {}).items()
        items = enumerate(value) if isinstance(value, (list, tuple, set)) else items
        return type(value), tuple((key, describe(item, depth - 1)) for key, item in items) if depth else id(
            value
        )

    return tuple(
        (
            path,
            type(module),
            type(module).forward,
            describe(users_forward(module), 1),
            *((name, describe(value, 3)) for name, value in _own(module)),
        )
        for path, module in root.named_modules(remove_duplicate=False)
    )


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def _own(module: nn.Module) -> Iterator[tuple[str, Any]]:
    state = vars(module)
    yield from ((name, state[name]) for name in state if name not in BOOKKEEPING and name not in _IGNORED)
    for table in TENSOR_TABLES[:2]:
        yield from state[table].items()
