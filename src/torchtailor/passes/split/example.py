"""A call without its values, as JSON, so that a saved plan can capture the same graph again."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchtailor.errors import PlanError
from torchtailor.profiling.step import Call
from torchtailor.state.structure import build, flatten
from torchtailor.trace.layout import Layout

_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}


class _Indescribable(Exception):
    pass


def without_values(call: Call) -> Call:
    flat = flatten(call)
    ghosts = [_ghost(t.shape, t.stride(), t.dtype, t.requires_grad) for t in flat.tensors]
    emptied: Call = build(flat.structure, ghosts)[0]
    return emptied


def with_zeros(call: Call, device: torch.device) -> Call:
    flat = flatten(call)
    filled: Call = build(flat.structure, [zeros(t.shape, t.stride(), t.dtype, device) for t in flat.tensors])[
        0
    ]
    return filled


def zeros(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    span = Layout(dtype, 0, tuple(shape), tuple(strides)).byte_range[1] // dtype.itemsize
    return torch.zeros(span, dtype=dtype, device=device).as_strided(shape, strides)


def to_json(call: Call) -> Any:
    """Describe an example call as JSON.

    `None` if the call holds objects other than tensors, numbers, text, tuples, lists and dicts.
    """
    numbers: dict[int, int] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            layout = [list(value.shape), list(value.stride()), _name(value.dtype), value.requires_grad]
            return {"tensor": [numbers.setdefault(id(value), len(numbers)), *layout]}
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: [describe(item) for item in value]}
        if type(value) in (dict, OrderedDict):
            return {type(value).__name__: [[describe(key), describe(item)] for key, item in value.items()]}
        if type(value) is float:
            return {"float": repr(value)}
        if isinstance(value, torch.dtype):
            return {"dtype": _name(value)}
        if value is None or type(value) in (bool, int, str):
            return value
        raise _Indescribable

    try:
        return describe(call)
    except _Indescribable:
        return None


def from_json(document: Any) -> Call:
    tensors: dict[int, Tensor] = {}

    def tensor(number: int, shape: list[int], strides: list[int], dtype: str, requires_grad: bool) -> Tensor:
        return tensors.setdefault(number, _ghost(shape, strides, dtype_named(dtype), requires_grad))

    def make(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        [(kind, content)] = value.items()
        return makers[kind](content) if kind in makers else _SEQUENCES[kind](map(make, content))

    makers: dict[str, Any] = {
        "tensor": lambda content: tensor(*content),
        "dict": lambda pairs: {make(key): make(item) for key, item in pairs},
        "OrderedDict": lambda pairs: OrderedDict(makers["dict"](pairs)),
        "float": float,
        "dtype": dtype_named,
    }
    try:
        args, kwargs = make(document)
        return tuple(args), dict(kwargs)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise PlanError(f"The plan's example inputs are damaged ({error}). Make the plan again.") from None


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise PlanError(f"The plan names the dtype {name!r}, which this torch does not have.")
    return dtype


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _ghost(shape: Any, strides: Any, dtype: torch.dtype, requires_grad: bool) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta", requires_grad=requires_grad)
