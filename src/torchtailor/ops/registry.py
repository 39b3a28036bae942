"""The registry of op rules: one `OpRule` for each op, and each back end's tables of scratch memory.

The rules are in `ops/rules/`, a file for each family of ops, and the scratch memory in `ops/kernels/`.
"""

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from torchtailor._torch.schema import Op, op_name
from torchtailor.hardware.roofline import Kernel
from torchtailor.ops.call import Backend, Call
from torchtailor.records.profile import CollectiveKind

if TYPE_CHECKING:
    from torchtailor.ops.dimensions.rule import Dimensions
    from torchtailor.ops.work import Job

Rule = TypeVar("Rule")
Formula = Callable[[Call], int]
Scratch = Callable[[Call], int | None]
TimeRule = Callable[["Job"], list[Kernel]]
DimensionRule = Callable[[Call], "Dimensions"]
Family = Literal[
    "matmul",
    "convolution",
    "attention",
    "recurrent",
    "pointwise",
    "reduction",
    "norm",
    "pooling",
    "indexing",
    "sorting",
    "transform",
    "optimizer",
    "copy",
    "fill",
    "view",
]
"""The kind of kernel. A `view` launches none; that includes allocating and reading metadata."""


Exchange = Literal[CollectiveKind, "wait"]


class Effect(enum.Flag):
    """What an op does although its schema and tags do not say so. `OpTraits` adds what they do say."""

    NONE = 0
    VIEW = enum.auto()
    """It touches no data: its result shares memory with its input, or it changes only metadata."""
    MAY_ALIAS = enum.auto()
    """It may return an argument or a view of one, as dropout does when it is off."""
    RESIZES = enum.auto()
    """It may move its argument's data to a larger allocation."""
    REBINDS = enum.auto()
    """It points its argument at another tensor's storage."""
    READS_VALUES = enum.auto()
    """Its result's shape, or a Python value that it returns, depends on its inputs' values."""


@dataclass(frozen=True)
class OpRule:
    """All that is known about an op, apart from the scratch memory of each back end's kernel."""

    family: Family | None = None
    """`None` if nothing counts its arithmetic. Otherwise FLOPs are `2 * macs + other_flops`."""
    macs: Formula | None = None
    other_flops: Formula | None = None
    time: TimeRule | None = None
    """Lists the kernels that a call launches, for the roofline model. `None` uses the family's rule."""
    dimensions: DimensionRule | None = None
    """Labels its tensors' dimensions as einsum does, for chunking and sharding. `None` keeps it whole."""
    effects: Effect = Effect.NONE
    exchange: Exchange | None = None
    """The collective that it is priced as, if it talks to other ranks."""


class RuleTable(Generic[Rule]):
    """Rules keyed by `"aten.add"` for all overloads, or `"aten.add.Tensor"` for one.

    Names are strings, so that an op which only some releases of torch have needs no guard.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Rule] = {}
        self._defaults: list[Callable[[Op], Rule | None]] = []

    def add(self, rule: Rule, *names: str) -> Rule:
        for name in names:
            if name in self.by_name:
                raise ValueError(f"{name} has two rules")
            self.by_name[name] = rule
        return rule

    def register(self, *names: str) -> Callable[[Rule], Rule]:
        return lambda rule: self.add(rule, *names)

    def default(self, choose: Callable[[Op], Rule | None]) -> Callable[[Op], Rule | None]:
        """Register a function that infers a rule from an op's tags or schema."""
        self._defaults.append(choose)
        return choose

    def matches(self, op: Op) -> Iterator[Rule]:
        """The rules that apply to an op, most specific first: its overload's, its own, then the defaults."""
        yield from (self.by_name[name] for name in (str(op), op_name(op)) if name in self.by_name)
        yield from (rule for choose in self._defaults if (rule := choose(op)) is not None)

    def find(self, op: Op) -> Rule | None:
        return next(self.matches(op), None)


RULES: RuleTable[OpRule] = RuleTable()


def rule(
    names: str,
    family: Family | None = None,
    other_flops: Formula | None = None,
    *,
    macs: Formula | None = None,
    time: TimeRule | None = None,
    dimensions: DimensionRule | None = None,
    effects: Effect = Effect.NONE,
    exchange: Exchange | None = None,
    library: str = "aten",
) -> None:
    """Register one `OpRule` for the ops in `names`, separated by spaces. Naming an op twice is an error."""
    if family is None and (macs or other_flops):
        raise ValueError(f"The rule for {names} counts arithmetic, so it needs a family")
    entry = OpRule(family, macs, other_flops, time, dimensions, effects, exchange)
    RULES.add(entry, *(f"{library}.{name}" for name in names.split()))
    rule_of.cache_clear()


@functools.cache
def rule_of(op: Op) -> OpRule:
    """The rule of an op, with what it leaves unsaid inferred as `rules/defaults.py` describes."""
    found = list(RULES.matches(op))
    counted = next((each for each in found if each.family), OpRule())
    return OpRule(
        counted.family,
        counted.macs,
        counted.other_flops,
        next((each.time for each in found if each.time), None),
        next((each.dimensions for each in found if each.dimensions), None),
        next((each.effects for each in found if each.effects), Effect.NONE),
        counted.exchange,
    )


def aten(names: str) -> list[str]:
    """`["aten.add", "aten.mul"]` for `"add mul"`."""
    return [f"aten.{name}" for name in names.split()]


class Approximate(int):
    """A number of scratch bytes that may be too low, by as much as `room`."""

    room: int

    def __new__(cls, nbytes: int, room: int) -> "Approximate":
        self = super().__new__(cls, nbytes)
        self.room = room
        return self


WORKSPACE: dict[Backend, RuleTable[Scratch]] = {"cpu": RuleTable(), "cuda": RuleTable()}
"""The most bytes that a kernel holds at once, beyond its inputs and all of its outputs; `None` if unknown."""

OUTPUTS: dict[Backend, RuleTable[Callable[[Call], Any]]] = {"cpu": RuleTable(), "cuda": RuleTable()}
"""For ops whose meta kernel is missing, or differs from the real one in shape, stride, dtype or storage
size: the result, on `meta`. The call holds `meta` tensors and no result yet."""
