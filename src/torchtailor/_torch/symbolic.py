"""The symbolic sizes of a graph that was exported with dynamic shapes, and the conditions on them."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

Expression = Any
Symbolic: Any = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression_of(size: Any) -> Expression:
    """With the equalities that the export found applied."""
    return size.node.expr if isinstance(size, Symbolic) else sympy.Integer(size)


def conditions_on(sizes: Iterable[Any]) -> list[Expression]:
    """All that the export assumed of its symbols, found through any of its sizes."""
    environment = next((size.node.shape_env for size in sizes if isinstance(size, Symbolic)), None)
    if environment is None:
        return []
    asserted = (each for group in environment.deferred_runtime_asserts.values() for each in group)
    conditions = [each.expr for each in (*environment.guards, *asserted)]
    for symbol, bounds in environment.var_to_range.items():
        conditions += [sympy.Ge(symbol, bounds.lower)] if isinstance(bounds.lower, sympy.Integer) else []
        conditions += [sympy.Le(symbol, bounds.upper)] if isinstance(bounds.upper, sympy.Integer) else []
    return [each for each in dict.fromkeys(map(environment.replace, conditions)) if each is not sympy.true]


def evaluate(expression: Expression, values: Mapping[Any, Any]) -> Any:
    """A Python number, or `None` if one of its symbols has no value yet."""
    if not expression.free_symbols <= values.keys():
        return None
    value = sympy.sympify(expression.xreplace(values))
    if isinstance(value, sympy.logic.boolalg.BooleanAtom):
        return bool(value)
    return int(value) if value.is_Integer else float(value)


class Formula:
    """Expressions as Python code, which is a hundred times faster than `evaluate`."""

    def __init__(self, expressions: Iterable[Expression]) -> None:
        self._code = _compiled(tuple(expressions))

    @classmethod
    def of_sizes(cls, sizes: Iterable[Any]) -> "Formula":
        return cls(
            expression_of(size) if isinstance(size, Symbolic) else sympy.sympify(size) for size in sizes
        )

    def __call__(self, values: Mapping[str, int]) -> tuple[Any, ...]:
        """`values` are by the symbols' names."""
        results: tuple[Any, ...] = eval(self._code, _FUNCTIONS, values)
        return results


_FUNCTIONS = dict(SYMPY_INTERP)


@functools.lru_cache(maxsize=1024)
def _compiled(expressions: tuple[Expression, ...]) -> Any:
    text = "".join(f"{PythonPrinter().doprint(each)}, " for each in expressions)
    return compile(f"({text})", "<sizes>", "eval")


def assume_equal(size: Any, other: Any) -> None:
    """During an export, make two sizes one symbol."""
    torch._check(size == other)


def upper_bound(size: Any) -> int | None:
    """The largest value that a size can have; `None` if there is none."""
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper if isinstance(size, Symbolic) else size
    return int(bound) if isinstance(bound, (int, sympy.Integer)) else None


def bounds_of(size: Any) -> tuple[int, int | None]:
    """The least and the largest value of a symbolic size. Export's assumed least of 2 counts as 1."""
    least = size.node.shape_env.bound_sympy(size.node.expr).lower
    return (1 if least == 2 else int(max(least, 0))), upper_bound(size)


def at_upper_bounds(op: Any, args: Any, kwargs: Any) -> Any:
    """The largest results that a custom op's fake kernel declares, on `meta`; `None` without a bound."""
    environment = ShapeEnv()

    def largest(tensor: torch.Tensor) -> torch.Tensor:
        sizes = (environment.bound_sympy(expression_of(size)).upper for size in tensor.shape)
        return torch.empty([int(size) for size in sizes], dtype=tensor.dtype, device="meta")

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")

    with FakeTensorMode(shape_env=environment):
        args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
        result = op(*args, **kwargs)
    sizes = (size for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) for size in leaf.shape)
    if all(isinstance(environment.bound_sympy(expression_of(size)).upper, sympy.Integer) for size in sizes):
        return tree_map_only(torch.Tensor, largest, result)
    return None


def as_value(size: int) -> Any:
    return sympy.Integer(size)
