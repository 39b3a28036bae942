"""Comparing nested results, to rounding."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchtailor.errors import PlanError
from torchtailor.units import format_shape

Leaves = dict[str, Any]
"""Tensors and plain values, by a path like `output.logits`."""

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype)
# By bits of a float. Reordered sums in a deep network lose a few digits of the 15, 7 or 3 that it has.
_TOLERANCES = {64: 1e-7, 32: 1e-3, 16: 5e-2, 8: 0.25}
# What is zero in exact arithmetic, like the gradient of a bias before a norm, is rounding noise of the rest.
_NOISE_FLOOR = 1e-2


def leaves(value: Any, path: str) -> Leaves:
    """Copies of all that `value` holds, through sequences, mappings and plain objects such as caches."""
    return dict(_walk(value, path, frozenset()))


def _walk(value: Any, path: str, above: frozenset[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        if hasattr(value, "full_tensor"):  # a DTensor
            value = value.full_tensor()
        dense = value.to_padded_tensor(0) if value.is_nested else value.detach().to_dense()
        yield path, dense.to("cpu", copy=True)
    elif isinstance(value, _PLAIN):
        yield path, value
    elif id(value) not in above and not isinstance(value, (nn.Module, type)):
        for step, item in _items(value):
            yield from _walk(item, path + step, above | {id(value)})


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple)):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return ((f".{name}", item) for name, item in fields.items())


def default_tolerance(*dtypes: torch.dtype | None) -> float:
    """The error that rounding explains in the coarsest of `dtypes`, as a share of the largest value."""
    floats = [dtype for dtype in dtypes if dtype and (dtype.is_floating_point or dtype.is_complex)]
    return max((_TOLERANCES[torch.finfo(dtype).bits] for dtype in floats), default=_TOLERANCES[32])


def largest_error(expected: Leaves, found: Leaves, tolerance: float, *, one_scale: bool = False) -> float:
    """The largest absolute difference. Raises `PlanError` at the first leaf that rounding does not explain.

    With `one_scale`, the leaves come from one computation, so that small ones carry the noise of large ones.
    """
    if unmatched := [path for path in expected | found if (path in expected) != (path in found)]:
        raise PlanError(
            f"{unmatched[0]} exists only {'without' if unmatched[0] in expected else 'with'} the plan."
        )
    floor = _NOISE_FLOOR * max(map(_magnitude, expected.values()), default=0.0) if one_scale else 0.0
    errors = [0.0]
    for path, value in expected.items():
        errors.append(_error(path, value, found[path]))
        allowed = tolerance * max(_magnitude(value), floor) if _is_inexact(value) else 0.0
        if errors[-1] > allowed:
            raise PlanError(
                f"{path} differs from the original's by {errors[-1]:.3g}, "
                f"where rounding explains {allowed:.3g}."
            )
    return max(errors)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, (float, complex))


def _wide(value: Any) -> torch.Tensor:
    is_complex = value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)
    return torch.as_tensor(value, dtype=torch.complex128 if is_complex else torch.float64)


def _magnitude(value: Any) -> float:
    """Ignores infinities, and the most negative numbers that stand for them in masks."""
    if not _is_inexact(value):
        return 0.0
    sizes = _wide(value).abs().flatten()
    limit = torch.finfo(value.dtype).max / 2 if isinstance(value, torch.Tensor) else math.inf
    sizes = sizes[sizes < limit]
    return float(sizes.max()) if len(sizes) else 0.0


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{format_shape(value.shape)}:{str(value.dtype).removeprefix('torch.')}"
    return "a float" if isinstance(value, float) else repr(value)


def _error(path: str, expected: Any, found: Any) -> float:
    if _describe(expected) != _describe(found):
        raise PlanError(f"{path} is {_describe(found)} with the plan, but {_describe(expected)} without.")
    if not isinstance(expected, (torch.Tensor, float)):
        return 0.0
    wanted, got = _wide(expected), _wide(found)
    same = torch.as_tensor(expected == found) | (wanted.isnan() & got.isnan())
    if same.all():
        return 0.0
    error = float((wanted - got).abs()[~same].nan_to_num(nan=math.inf, posinf=math.inf).max())
    return error if _is_inexact(expected) else max(error, 1.0)  # Doubles cannot tell large integers apart.
