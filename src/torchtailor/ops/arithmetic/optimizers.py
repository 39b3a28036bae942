"""Fused optimizer steps, counted as torch's loops over single tensors are."""

from torchtailor.ops.arithmetic.formulas import elements, rule
from torchtailor.ops.call import Call

_ADAM = 13
_ADAGRAD = 8


def _shared(call: Call, decay: int = 2) -> int:
    return decay * bool(call["weight_decay"]) + bool(call["maximize"])


def _sgd(call: Call) -> int:
    momentum = (2 + bool(call["dampening"]) + 2 * call["nesterov"]) if call["momentum"] else 0
    return elements(call[0]) * (2 + momentum + _shared(call))


rule("optimizer", "_fused_sgd", _sgd)
rule("optimizer", "_fused_adagrad", lambda call: elements(call[0]) * (_ADAGRAD + _shared(call)))
rule("optimizer", "_fused_adam", lambda call: elements(call[0]) * (_ADAM + call["amsgrad"] + _shared(call)))
rule(
    "optimizer",
    "_fused_adamw",
    lambda call: elements(call[0]) * (_ADAM + call["amsgrad"] + _shared(call, decay=1)),
)
