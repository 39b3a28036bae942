"""Keeps a fitted model within its budget when it is called otherwise than it was planned for."""

import dataclasses
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from torchtailor.errors import BudgetError, InputError, PlanError, TraceError
from torchtailor.graph.structure import Flat
from torchtailor.hardware.devices import Device, resolve_device
from torchtailor.passes.call_key import (
    CallKey,
    Modes,
    StepAsCalled,
    call_key,
    describe_call,
    modes_of,
    named_call,
    state_of,
)
from torchtailor.passes.settings import dropout_rates, switch_names
from torchtailor.passes.switchboard import Switchboard, Wrappers, bare
from torchtailor.passes.twin import Model, twin, wrap_forward
from torchtailor.profiling.step import Loss, OptimizerFactory, Step, make_step
from torchtailor.records.budget import Terms
from torchtailor.records.profile import ProfileRecord

_MOST_SETUPS = 32
_STEEPEST_GROWTH = 3  # triangle attention is cubic in its inputs' size


@dataclass(frozen=True)
class Setup:
    """How to run one kind of call."""

    wrappers: Wrappers
    needed: int
    """The smallest budget that it keeps."""
    resident: int
    """The bytes in `needed` that do not grow with the inputs, or any smaller number."""
    covers_smaller: bool = False
    """Whether it should also serve calls whose inputs are nowhere larger."""


Replan = Callable[[Step, int | None], Setup]
"""`(step, bytes or None for the minimum)`. It raises `BudgetError`, and must pickle."""


def resident_bytes(profile: ProfileRecord) -> int:
    return profile.memory.parameters + profile.memory.buffers + profile.memory.optimizer


def device_named(name: str) -> Device:
    """A saved plan has only the name of a device of the user's own. This machine then stands in for it."""
    try:
        return resolve_device(name, torch.device("cpu"))
    except InputError:
        return resolve_device(None, torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@dataclass(frozen=True)
class Context:
    """The parts of the planned step that a call does not show."""

    before: ProfileRecord
    loss: Loss | None = None
    optimizer: str | OptimizerFactory | None = None
    device: Device | None = None
    """These three are optional: the profile names them, or holds their footprint."""


def guarded(model: Model, terms: Terms, first: Setup, replan: Replan, context: Context) -> Model:
    """The fitted model: a twin that uses `first` for the planned call, and plans again for others."""
    fitted, board = twin(model), Switchboard()
    board.connect(fitted, {"": (), **first.wrappers})
    # With other settings than were planned for, no call is the planned one.
    state = state_of(model) if switch_names(model) == terms.switches else None
    key = CallKey(terms.call, terms.sizes, (state, terms.dropouts))
    guard = _Guard(board, terms, (key, first), replan, _Footprint.of(context.before))
    _MEMORY[guard] = _Memory(context, {})
    wrap_forward(fitted, guard)
    return fitted


class _Footprint(NamedTuple):
    optimizer: str | None
    optimizer_bytes: int
    input_bytes: int
    accumulate: int
    device: str

    @classmethod
    def of(cls, profile: ProfileRecord) -> "_Footprint":
        step, memory = profile.step, profile.memory
        return cls(step.optimizer, memory.optimizer, memory.inputs, step.accumulate, step.device)


class _Memory(NamedTuple):
    context: Context | None
    setups: dict[CallKey, tuple[Setup, int]]
    """With the bytes of the call's inputs; the least recently used first."""


# Kept beside the guards, so that copies and pickles of a model drop it and a trace does not rewind it.
_MEMORY: "weakref.WeakKeyDictionary[_Guard, _Memory]" = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()


@dataclass(eq=False)
class _Guard:
    board: Switchboard
    terms: Terms
    first: tuple[CallKey, Setup]
    replan: Replan
    footprint: _Footprint

    @torch.compiler.disable
    def __call__(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.board.is_busy:
            return forward(*args, **kwargs)
        wrappers = self._setup(model, args, kwargs).wrappers
        self.board.connect(model, wrappers)
        with self.board.using(wrappers):
            return forward(*args, **kwargs)

    @property
    def _memory(self) -> _Memory:
        return _MEMORY.setdefault(self, _Memory(None, {}))

    def _setup(self, model: nn.Module, args: Any, kwargs: Any) -> Setup:
        call = named_call(model, args, kwargs)
        modes = modes_of(model, call.tensors)
        key, size = call_key(model, call, modes), _bytes_of(call)
        # Less dropout needs no new plan, so that `verify` can switch it off and still run this one.
        key = key._replace(state=(key.state, max(len(dropout_rates(model)), self.terms.dropouts)))
        setups = self._memory.setups
        if key == self.first[0]:
            return self.first[1]
        with _LOCK:
            if key in setups:
                setups[key] = setups.pop(key)
                return setups[key][0]
            known = [(self.first[0], (self.first[1], self.footprint.input_bytes)), *setups.items()]
        limit = self._limit(size, modes)
        usable = [
            s for old, (s, old_size) in known if _serves(s, key.growth_from(old), old_size, size, limit)
        ]
        if usable:
            return min(usable, key=lambda setup: len(setup.wrappers))
        setup = self._plan(self._step(bare(model), args, kwargs, modes), limit)
        with _LOCK:
            setups[key] = setup, size
            if len(setups) > _MOST_SETUPS:
                del setups[next(iter(setups))]
        return setup

    def _limit(self, input_bytes: int, modes: Modes) -> int:
        """Optimizer state stays in memory, whether or not the step to be estimated has an optimizer."""
        unseen = 0 if modes.train and self._optimizer() else self.footprint.optimizer_bytes
        # No plan can shrink a cache, which is there twice while it grows.
        grown = 2 * max(input_bytes - self.footprint.input_bytes, 0) if self.terms.lowest else 0
        return self.terms.budget - unseen + grown

    def _optimizer(self) -> Any:
        context, name = self._memory.context, self.footprint.optimizer
        return (context and context.optimizer) or (name if name and hasattr(torch.optim, name) else None)

    def _step(self, model: nn.Module, args: Any, kwargs: Any, modes: Modes) -> Step:
        context = self._memory.context
        device = context.device if context and context.device else device_named(self.footprint.device)
        training = {"optimizer": self._optimizer(), "accumulate": self.footprint.accumulate}
        step = make_step(
            model,
            args,
            kwargs,
            train=modes.train,
            loss=context.loss if context else None,
            autocast=modes.autocast,
            device=device,
            **(training if modes.train else {}),
        )
        return StepAsCalled(**{field.name: getattr(step, field.name) for field in dataclasses.fields(step)})

    def _plan(self, step: Step, limit: int) -> Setup:
        try:
            try:
                return self.replan(step, limit)
            except BudgetError:
                if not self.terms.lowest:
                    raise
                return self.replan(step, None)
        except BudgetError as error:
            hint = " For inference, call it under torch.no_grad()." if step.train else ""
            message = f"The fitted model was called with {describe_call(step)}. {error}{hint}"
            raise BudgetError(message, error.minimum + max(self.terms.budget - limit, 0)) from None
        except (TraceError, InputError) as error:
            raise PlanError(
                f"The fitted model was called with {describe_call(step)}, for which it cannot plan: {error}"
            ) from error


def _bytes_of(call: Flat) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in call.tensors)


def _serves(setup: Setup, growth: float, old_inputs: int, new_inputs: int, limit: int) -> bool:
    """Whether a setup surely keeps the limit for inputs that are `growth` times as large as its own.

    This is what spares `generate` an estimate for every token.
    """
    if growth == 1 and (setup.covers_smaller or not setup.wrappers):
        return setup.needed <= limit
    transient = max(setup.needed - setup.resident - old_inputs, 1)
    return not setup.wrappers and setup.resident + new_inputs + transient * growth**_STEEPEST_GROWTH <= limit
