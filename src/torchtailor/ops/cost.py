"""Applies the rules to one call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchtailor._torch.schema import op_name
from torchtailor.ops import arithmetic, kernels  # noqa: F401 (they fill the tables)
from torchtailor.ops.call import Call
from torchtailor.ops.custom import CUSTOM_RULES, custom_counts
from torchtailor.ops.registry import ARITHMETIC, OUTPUTS, WORKSPACE, Family, Formula

_DENSE_ALGEBRA = re.compile(
    r"aten\._?(linalg_(?!vector_norm|cross|check_errors|powsum)"
    r"|cholesky|[cp]dist|euclidean_dist|triangular_solve|geqrf|ormqr)"
)


@dataclass(frozen=True, slots=True)
class Counts:
    macs: int
    flops: int
    workspace: int
    family: Family | None
    """`None` when no rule counts the op's arithmetic."""


def count(call: Call) -> Counts:
    """The cost of a call that has its result. What the user registered comes before our own rules."""
    custom = custom_counts(call)
    rule = ARITHMETIC.find(call.op)
    macs = _evaluate("macs", custom, rule.macs if rule else None, call)
    other_flops = _evaluate("other_flops", custom, rule.other_flops if rule else None, call)
    is_dense = all(tensor.layout is torch.strided for tensor in call.inputs)  # scratch rules read strides
    workspace = _evaluate(
        "workspace", custom, WORKSPACE[call.backend].find(call.op) if is_dense else None, call
    )
    family = rule.family if rule else None
    if family is None and custom.keys() - {"workspace"}:
        family = "matmul" if macs else "pointwise"
    return Counts(macs, 2 * macs + other_flops, workspace, family)


def has_unmodelled_scratch(call: Call) -> bool:
    """Whether the op is a factorisation or the like, whose library takes much memory that no rule knows."""
    has_rule = WORKSPACE[call.backend].find(call.op) or "workspace" in CUSTOM_RULES.get(call.op, ())
    return not has_rule and _DENSE_ALGEBRA.match(op_name(call.op)) is not None


def meta_result(call: Call) -> Any:
    """What the real kernel would return, for a call on `meta` tensors."""
    rule = OUTPUTS[call.backend].find(call.op)
    return rule(call) if rule else call.op(*call.args, **call.kwargs)


def _evaluate(quantity: str, custom: Mapping[str, int], formula: Formula | None, call: Call) -> int:
    if quantity in custom:
        return custom[quantity]
    return int(formula(call)) if formula else 0
