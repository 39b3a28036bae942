"""Rules that users register for their own ops."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch

from torchtailor._torch.schema import (
    Op,
    OpPacket,
    custom_op_overload,
    is_composite,
    is_dispatched,
    op_name,
    parameters,
)
from torchtailor.errors import InputError
from torchtailor.ops.call import Call

UserFormula = Callable[..., int]

CUSTOM_RULES: dict[Op, dict[str, UserFormula]] = {}


def register_op(
    op: Any,
    *,
    macs: UserFormula | None = None,
    other_flops: UserFormula | None = None,
    workspace: UserFormula | None = None,
) -> None:
    """Say what an op costs, or replace what was said before.

    Args:
        op: a `torch.library.custom_op`, `torch.ops.mylib.name`, one of its overloads, or `"mylib::name"`.
        macs: the multiply-adds of its matrix products.
        other_flops: the rest of its arithmetic.
        workspace: the bytes that it holds while it runs, beyond its inputs and outputs.

    Each is a function of the op's arguments. Their tensors have shapes, strides and dtypes, but no values.
    """
    given = {"macs": macs, "other_flops": other_flops, "workspace": workspace}
    formulas = {quantity: formula for quantity, formula in given.items() if formula is not None}
    if not formulas:
        raise InputError("register_op needs at least one of macs=, other_flops= and workspace=.")
    for quantity, formula in formulas.items():
        if not callable(formula):
            raise InputError(f"{quantity}= must be a function of the op's arguments, not {formula!r}.")
    overloads = _overloads(op)
    traced = [overload for overload in overloads if not is_composite(overload)]
    if not traced or (len(traced) < len(overloads) and all(map(_writes_out, traced))):
        raise InputError(
            f"{op_name(overloads[0])} runs as other ops, so a rule for it would never apply. "
            "Register the ops that `profile.ops` lists in its place."
        )
    CUSTOM_RULES.update(dict.fromkeys(traced, formulas))


def custom_counts(call: Call) -> dict[str, int]:
    """The quantities that the user has registered for this call's op."""
    formulas = CUSTOM_RULES.get(call.op, {})
    return {quantity: _apply(quantity, formula, call) for quantity, formula in formulas.items()}


def _writes_out(op: Op) -> bool:
    return any(parameter.written and parameter.keyword_only for parameter in parameters(op))


def _overloads(op: Any) -> list[Op]:
    if isinstance(op, str):
        found: Any = torch.ops
        for part in op.replace("::", ".").split("."):
            found = getattr(found, part, None)
    else:
        found = custom_op_overload(op) or op
    if isinstance(found, Op):
        return [found]
    if isinstance(found, OpPacket):
        # A packet also lists TorchScript's overloads for plain numbers, which no dispatcher knows.
        return [overload for name in found.overloads() if is_dispatched(overload := getattr(found, name))]
    raise InputError(
        f"{op!r} is not an op. Pass a torch.library.custom_op, torch.ops.LIBRARY.NAME or 'LIBRARY::NAME'."
    )


def _apply(quantity: str, formula: UserFormula, call: Call) -> int:
    args, kwargs = _arguments_for(formula, call)
    try:
        amount = formula(*args, **kwargs)
        whole = int(amount) if isinstance(amount, float) else operator.index(amount)
    except Exception as error:
        raise InputError(
            f"The {quantity}= function registered for {op_name(call.op)} failed: {error}"
        ) from error
    if whole < 0:
        raise InputError(f"The {quantity}= function registered for {op_name(call.op)} returned {amount}.")
    return whole


def _arguments_for(formula: UserFormula, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The dispatcher drops arguments that equal their defaults: put them back, if the formula takes them."""
    schema = parameters(call.op)
    args = tuple(call[parameter.name] for parameter in schema if not parameter.keyword_only)
    kwargs = {parameter.name: call[parameter.name] for parameter in schema if parameter.keyword_only}
    try:
        inspect.signature(formula).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return call.args, call.kwargs
    return args, kwargs
