"""Rules that follow from an op's name, tags or schema.

They apply to torch's own libraries only: what a user's op computes cannot be told from outside.
"""

import functools

import torch

from torchtailor._torch.schema import Op, op_name
from torchtailor.ops.arithmetic.formulas import per_input, per_output
from torchtailor.ops.registry import ARITHMETIC, Arithmetic

_VIEW, _COPY = Arithmetic("view"), Arithmetic("copy")
_POINTWISE = Arithmetic("pointwise", other_flops=per_output(1))

_BY_LIBRARY = {
    **dict.fromkeys(("prim", "profiler", "streams"), _VIEW),
    **dict.fromkeys(("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp"), _COPY),
}
_BY_TAG = {
    "inplace_view": _VIEW,
    "view_copy": _COPY,
    "pointwise": _POINTWISE,
    "reduction": Arithmetic("reduction", other_flops=per_input(1)),
}


@ARITHMETIC.default
@functools.cache
def _inferred(op: Op) -> Arithmetic | None:
    if op.namespace != "aten":
        return _BY_LIBRARY.get(op.namespace)
    if op.is_view:
        return _VIEW
    plain = _plain_name(op)
    return ARITHMETIC.by_name.get(f"aten.{plain}") or _by_tags(op, plain)


def _plain_name(op: Op) -> str:
    """`add` for `add_`, `_foreach_add` and `_foreach_add_`."""
    name = op_name(op).removeprefix("aten.").removeprefix("_foreach_")
    return name if name.endswith("__") else name.removesuffix("_")


def _by_tags(op: Op, plain: str) -> Arithmetic | None:
    """Tags are often on only some forms of an op, so those of its plain form count too."""
    packet = getattr(torch.ops.aten, plain, None)
    forms = [op, *(getattr(packet, name) for name in packet.overloads())] if packet else [op]
    tags = {tag.name for form in forms for tag in form.tags}
    return next((rule for tag, rule in _BY_TAG.items() if tag in tags), None)
