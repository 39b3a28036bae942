"""What the rules in this package are given, and the tables that hold them."""

from collections.abc import Callable
from dataclasses import dataclass

from torchtailor._torch.schema import op_name, parameters
from torchtailor.hardware.roofline import Kernel
from torchtailor.hardware.specification import Specification
from torchtailor.ops.call import Call
from torchtailor.ops.cost import Counts
from torchtailor.ops.registry import Family
from torchtailor.ops.work.traffic import plain_name


@dataclass(frozen=True, slots=True)
class Job:
    """One call, on one device."""

    call: Call
    counts: Counts
    device: Specification

    @property
    def name(self) -> str:
        return plain_name(self.call.op)

    @property
    def on_gpu(self) -> bool:
        return self.device.backend == "cuda"

    @property
    def other_flops(self) -> int:
        return self.counts.flops - 2 * self.counts.macs

    @property
    def is_backward(self) -> bool:
        return "backward" in self.name

    @property
    def is_foreach(self) -> bool:
        return op_name(self.call.op).startswith("aten._foreach_")

    @property
    def is_in_place(self) -> bool:
        return any(parameter.written for parameter in parameters(self.call.op)[:1])


Rule = Callable[[Job], list[Kernel]]

BY_NAME: dict[str, Rule] = {}
"""For ATen's ops, by `plain_name`."""
BY_FAMILY: dict[Family | None, Rule] = {}
"""For all others, users' ops included: these rules assume nothing about an op's arguments."""


def by_name(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        BY_NAME.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def by_family(*families: Family | None) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        BY_FAMILY.update(dict.fromkeys(families, rule))
        return rule

    return register
