"""How CUDA's rules are registered. The sizes of copies and new results are in `cpu.sizes`."""

from typing import Any

from torchtailor.hardware.catalogue import CATALOGUE
from torchtailor.hardware.specification import Specification
from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import aten, copied
from torchtailor.ops.registry import OUTPUTS, WORKSPACE, RuleTable

outputs = OUTPUTS["cuda"].register
workspace = WORKSPACE["cuda"].register


def gpu_of(call: Call) -> Specification:
    return call.device or CATALOGUE["h100"]


def cpu_rule(tables: dict[Any, RuleTable[Any]], call: Call) -> Any:
    """What the CPU's rule gives for this call."""
    rule = tables["cpu"].find(call.op)
    return rule(call) if rule else 0


def as_on_cpu(tables: dict[Any, RuleTable[Any]], names: str) -> None:
    """For ops that run the same code on both."""
    tables["cuda"].add(lambda call: cpu_rule(tables, call), *aten(names))


def needs_contiguous(names: str, *arguments: str) -> None:
    """For kernels whose only scratch is a dense copy of each of these arguments that is not dense."""
    workspace(*aten(names))(lambda call: sum(copied(call[argument]) for argument in arguments))
