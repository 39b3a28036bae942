"""An op's effects: what it aliases, writes, reads and draws, from its schema, its tags and its rule."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchtailor._torch.schema import Op, op_name, parameters, returns
from torchtailor.ops.registry import Effect, Exchange, rule_of

_STATISTICS = ("running_mean", "running_var")
_UPDATES_STATISTICS = ("training", "use_input_stats")
_NOISE_SWITCHES = ("train", "training", "dropout_p", "dropout")


@dataclass(frozen=True, slots=True)
class OpTraits:
    """What an op may do besides computing its result, whatever its arguments."""

    name: str
    overload: str
    label: str
    """A short name for reports, the same on every device."""
    is_foreign: bool = False
    """It is not ATen's, and nothing obliges its author to say what else it does."""
    is_marker: bool = False
    """It only talks to torch's profiler."""
    is_view: bool = False
    """It touches no data: it makes or changes a view, or is a marker."""
    may_alias: bool = False
    """Its result may share memory with an argument, though its schema promises a new tensor."""
    is_seeded: bool = False
    is_uninitialised: bool = False
    """Any values will do for its result."""
    ignores_values: bool = False
    """Like `ones_like`, it takes only a shape and a dtype from its input."""
    reads_values: bool = False
    """The shape of its result, or a Python value that it returns, may depend on values."""
    written: tuple[int, ...] = ()
    """The positions of the parameters that its schema marks as written."""
    written_names: tuple[str, ...] = ()
    may_write: bool = False
    """It may change an argument's data, as batch norm does without declaring it."""
    hides_dataflow: bool = False
    """It rebinds a tensor to other memory, or writes to an argument other than its first."""
    exchange: Exchange | None = None

    @property
    def is_random(self) -> bool:
        """Whether its values may differ between calls. Nothing says that another library's op is pure."""
        return self.is_seeded or self.is_foreign

    def written_arguments(self, values: Mapping[str, Any]) -> list[str]:
        """The names of the arguments that a call writes, with the statistics of batch and instance norm."""
        names = list(self.written_names)
        only_reads = "backward" in self.name or "no_training" in self.name
        if not only_reads and all(values.get(flag) is not False for flag in _UPDATES_STATISTICS):
            names += [name for name in _STATISTICS if values.get(name) is not None]
        return names

    def draws_numbers(self, values: Mapping[str, Any]) -> bool:
        """Whether a call takes numbers from a generator, which dropout does not when it is off."""
        switches = (*_NOISE_SWITCHES, "p") if "dropout" in self.name else _NOISE_SWITCHES
        is_off = any(isinstance(values.get(name), (int, float)) and not values[name] for name in switches)
        return self.is_seeded and not is_off


@functools.cache
def traits_of(op: Op) -> OpTraits:
    """The traits of an op. Of a higher-order op, such as `cond`, nothing is known."""
    if not isinstance(op, Op):
        return OpTraits(str(op), str(op), str(op), is_foreign=True, hides_dataflow=True)
    name, declared, effects = op_name(op), parameters(op), rule_of(op).effects
    short, label = name.partition(".")[2], name.removeprefix("aten.").strip("_")
    is_aten, is_marker = op.namespace == "aten", op.namespace == "profiler"
    written = tuple(position for position, parameter in enumerate(declared) if parameter.written)
    returns_views = not written and any(aliases is not None for aliases in returns(op))
    changes_view = torch.Tag.inplace_view in op.tags and Effect.RESIZES not in effects
    is_view = is_marker or changes_view or (is_aten and returns_views) or Effect.VIEW in effects
    moves_data = bool(effects & (Effect.RESIZES | Effect.REBINDS))
    reads_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return OpTraits(
        name=name,
        overload=str(op),
        # Which attention kernel runs depends on the device and the mask.
        label="attention" if label.startswith("scaled_dot_product") else label,
        is_foreign=not is_aten,
        is_marker=is_marker,
        is_view=is_view,
        may_alias=Effect.MAY_ALIAS in effects,
        is_seeded=torch.Tag.nondeterministic_seeded in op.tags,
        is_uninitialised=is_aten and "empty" in short and not written,
        ignores_values=is_aten and not written and (short.endswith("_like") or short.startswith("new_")),
        reads_values=bool(reads_tags.intersection(op.tags)) or Effect.READS_VALUES in effects,
        written=written,
        written_names=tuple(declared[position].name for position in written),
        may_write=not is_view and (bool(written) or any(each.name == "running_mean" for each in declared)),
        hides_dataflow=moves_data or (is_aten and written not in ((), (0,))),
        exchange=rule_of(op).exchange,
    )
