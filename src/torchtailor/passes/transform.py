"""A plan for a budget is a stack of transforms, and any such stack can be estimated."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

from torchtailor.hardware.devices import Device
from torchtailor.passes.budget import required_bytes
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.step import Step
from torchtailor.profiling.summary import Trace, summarise
from torchtailor.records.checkpoint import TradeOff
from torchtailor.records.profile import ProfileRecord
from torchtailor.runtime.fitted import Setup
from torchtailor.runtime.forward_overrides import Wrappers, stacked, wrap

_RESIDENT = ("parameters", "buffers", "optimizer")


class Transform(Protocol):
    """Frozen data that says how to run some of a model's modules.

    Under it, a call whose inputs are nowhere larger than the planned ones must need no more memory.
    """

    def wrappers(self, device: Device) -> Wrappers:
        """Return what to put around each module's `forward`."""


Kind = TypeVar("Kind", bound=Transform)


class Stack:
    """One transform of each kind, the first innermost. It keeps their wrappers, which cache graphs."""

    def __init__(self, device: Device, transforms: Iterable[Transform] = ()) -> None:
        self._device = device
        self._layers = {type(each): (each, each.wrappers(device)) for each in transforms}

    def __getitem__(self, kind: type[Kind]) -> Kind:
        transform = self._layers[kind][0]
        assert isinstance(transform, kind)
        return transform

    def replacing(self, transform: Transform) -> "Stack":
        """Return the stack with this transform in the place of its kind, or else outermost."""
        result = Stack(self._device, [transform])
        result._layers = self._layers | result._layers
        return result

    @property
    def wrappers(self) -> Wrappers:
        return stacked(*(wrappers for _, wrappers in self._layers.values()))


def setup_of(wrappers: Wrappers, required_bytes: int, profile: ProfileRecord) -> Setup:
    memory, timeline = profile.memory, profile.timeline
    resident = memory.parameters + memory.buffers + memory.optimizer
    if memory.offloaded and timeline:  # the peak may be that of the weights, and far from the activations'
        growing = [levels for kind, levels in timeline.by_kind.items() if kind not in _RESIDENT]
        resident = min(resident, memory.peak - max(map(sum, zip(*growing, strict=True)), default=0))
    return Setup(wrappers, required_bytes, resident, memory.saved)


class Candidate(NamedTuple):
    """Some transforms, and the estimate of a step under them."""

    stack: Stack
    trace: Trace
    needed: int
    overhead: float = 0.0
    """The seconds of the wrappers' own Python, which no trace has."""

    @classmethod
    def estimate(cls, step: Step, *transforms: Transform) -> "Candidate":
        return cls.under(step, Stack(step.device, transforms))

    @classmethod
    def under(cls, step: Step, stack: Stack) -> "Candidate":
        wrappers = stack.wrappers
        with step.editable() if wrappers else contextlib.nullcontext(step) as edited:
            wrap(edited.model, wrappers)
            trace = trace_step(edited)
        return cls(stack, trace, required_bytes(trace))

    @property
    def point(self) -> TradeOff:
        return TradeOff(max(self.trace.ledger.levels()), self.trace.seconds + self.overhead)

    def setup(self) -> Setup:
        return setup_of(self.stack.wrappers, self.needed, summarise(self.trace))
