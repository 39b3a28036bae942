"""Keeps a fitted model within its budget when it is called otherwise than it was planned for."""

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from torchtailor._torch.autograd import is_transforming, running_node
from torchtailor._torch.frames import calling_module, eagerly
from torchtailor.errors import BudgetError, InputError, PlanError, TraceError
from torchtailor.hardware.devices import Device, resolve_device
from torchtailor.profiling.optimizers import is_optimizer_name
from torchtailor.profiling.step import Loss, OptimizerFactory, Step, make_step, named_inputs
from torchtailor.records.budget import Terms
from torchtailor.records.plan import PlanRecord
from torchtailor.report.terminal import printable
from torchtailor.runtime import coverage, threads
from torchtailor.runtime.cache import Cache
from torchtailor.runtime.forward_overrides import ForwardOverrides, Unwrapping, Wrappers
from torchtailor.runtime.guards import (
    CallKey,
    Modes,
    StepAsCalled,
    call_key,
    describe_call,
    floats_of,
    modes_of,
    named_call,
    state_of,
)
from torchtailor.runtime.overrides import Forward, override_forward, overrides_on, remove_overrides
from torchtailor.runtime.padding import has_padding, is_one_long_sequence
from torchtailor.runtime.settings import SettingsWatch, dropout_rates, has_settings
from torchtailor.state.structure import Flat, build, flatten

_MOST_SETUPS = 32
_STEEPEST_GROWTH = 3  # triangle attention is cubic in its inputs' size
_SECOND_DERIVATIVE = 4  # times the memory that the plain step adds
_MOST_PARTS_WATCHED = 4


@dataclass(frozen=True)
class Setup:
    """How to run one kind of call, and those whose inputs are nowhere larger."""

    wrappers: Wrappers
    needed: int
    """The smallest budget that it keeps."""
    resident: int
    """The bytes in `needed` that do not grow with the inputs, or any smaller number."""
    saved: int
    """The bytes that its graph holds between forward and backward."""


Replan = Callable[[Step, int | None], Setup]
"""`(step, bytes or None for the minimum)`. It raises `BudgetError`, and must pickle."""


def device_named(name: str) -> Device:
    """Return the device that a saved plan names, or this machine's if that was the user's own."""
    try:
        return resolve_device(name, torch.device("cpu"))
    except InputError:
        return resolve_device(None, torch.device("cuda" if torch.cuda.is_available() else "cpu"))


@dataclass(frozen=True)
class Context:
    """The parts of the planned step that a call does not show, and that a file holds only by name."""

    loss: Loss | None = None
    optimizer: str | OptimizerFactory | None = None
    device: Device | None = None


def install(
    model: nn.Module, terms: Terms, first: Setup, replan: Replan, plan: PlanRecord, context: Context
) -> None:
    """Make `model` use `first` for the planned call, and plan again for others."""
    runtime = _Runtime(model, terms, first, replan, _Footprint.of(plan))
    _CONTEXTS[runtime.handle] = context
    runtime.board.connect(model, ("", *first.wrappers, *_largest_parts(model)))
    override_forward(model, runtime)


def terms_on(model: nn.Module) -> list[Terms]:
    """Return the terms of the plans that the model has been given, the latest first."""
    return [runtime.terms for runtime in _runtimes(model)]


def uninstall(model: nn.Module, terms: Terms) -> None:
    for runtime in _runtimes(model):
        if runtime.terms == terms:
            runtime.remove_from(model)


def _runtimes(model: nn.Module) -> list["_Runtime"]:
    """Return a model's runtimes. They are found through its parts too, in case `forward` was replaced."""
    wrappers = (override.wrapper for module in model.modules() for override in overrides_on(module))
    found = dict.fromkeys(getattr(getattr(each, "board", None), "owner", None) for each in wrappers)
    return [each for each in found if isinstance(each, _Runtime) and each.is_active and each.model is model]


def _largest_parts(model: nn.Module) -> list[str]:
    """The largest of the outermost submodules that have a `forward`."""
    parts, pending = {}, list(model.named_children())
    for path, module in pending:
        if type(module).forward is nn.Module.forward:
            pending += [(f"{path}.{name}", child) for name, child in module.named_children()]
        elif not isinstance(module, torch.jit.ScriptModule):
            parts[path] = _size(module)
    return sorted(filter(parts.get, parts), key=lambda path: -parts[path])[:_MOST_PARTS_WATCHED]


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


class _Footprint(NamedTuple):
    optimizer: str | None
    optimizer_bytes: int
    input_bytes: int
    peak: int
    accumulate: int
    device: str

    @classmethod
    def of(cls, plan: PlanRecord) -> "_Footprint":
        step, memory, timeline = plan.before.step, plan.before.memory, plan.after.timeline
        is_offloaded = plan.after.memory.offloaded and timeline
        state = timeline.by_kind.get("optimizer", (0,))[0] if timeline and is_offloaded else memory.optimizer
        return cls(step.optimizer, state, memory.inputs, memory.peak, step.accumulate, step.device)


class _Known(NamedTuple):
    key: CallKey
    setup: Setup
    input_bytes: int


class _Handle:
    """The key of a runtime's `Context`, which the deep copies of a fitted model share."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Handle":
        return self


# Beside the runtimes, since a loss need not pickle and a trace must not reach what it closes over.
_CONTEXTS: "weakref.WeakKeyDictionary[_Handle, Context]" = weakref.WeakKeyDictionary()


class _Runtime:
    """The wrapper of a fitted model's `forward`, which chooses the wrappers of all its modules."""

    def __init__(
        self, model: nn.Module, terms: Terms, first: Setup, replan: Replan, footprint: _Footprint
    ) -> None:
        self.model, self.terms, self.is_active = model, terms, True
        self.board, self.handle = ForwardOverrides(self, first.wrappers), _Handle()
        self._replan, self._footprint = replan, footprint
        self._settings = SettingsWatch(model, terms.floats or ())
        # With other settings than were planned for, no call is the planned one.
        state = state_of(model) if has_settings(model, terms.switches) else None
        key = CallKey(terms.call, terms.sizes, (state, terms.dropouts, frozenset()))
        self._first = _Known(key, first, footprint.input_bytes)
        self._others = Cache[_Known](_MOST_SETUPS)
        self._assumes_no_padding = terms.unpadded

    def remove_from(self, model: nn.Module) -> None:
        self.is_active, self.board.latest = False, {}
        for module in model.modules():
            remove_overrides(module, lambda wrapper: wrapper is self or self.board.owns(wrapper))

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self.board.is_busy or not self.is_active:
            return forward(*args, **kwargs)
        _refuse_shallow_copy(model)
        call = named_call(model, args, kwargs)
        modes, dropouts = modes_of(model, call.tensors), len(dropout_rates(model))
        draws = modes.train and model.training and dropouts
        with threads.alone() if draws else threads.together(), _transforms_explained():
            key = call_key(model, call, modes)
            # Less dropout needs no new plan, so that `verify` can switch it off and still run this one.
            floats = () if self.terms.floats is None else floats_of(call)
            state = key.state, max(dropouts, self.terms.dropouts), self._settings.changes(model, floats)
            key, size = key._replace(state=state), _bytes_of(call)
            if self._assumes_no_padding and has_padding(named_inputs(model, args, kwargs)):
                key = key._replace(is_padded=True)
            known = self._known(key, size, modes) or self._learn(
                key, size, modes, model, forward, args, kwargs
            )
            setup, share = known.setup, min(size / max(known.input_bytes, 1), 1)
            room = self._limit(size, modes) - setup.resident
            if modes.train:
                coverage.check_earlier_graphs(self, room - int(share * (setup.needed - setup.resident)))
            self.board.connect(model, setup.wrappers)
            with self.board.using(setup.wrappers):
                output = forward(*args, **kwargs)
        if modes.train:
            is_roomy = _SECOND_DERIVATIVE * (self._footprint.peak - setup.resident) <= room
            coverage.note_graph(self, output, int(share * setup.saved), has_room_for_derivatives=is_roomy)
        return output

    def called_directly(self, path: str) -> None:
        """Warn if the model is being trained past its own `forward`, where no plan is chosen."""
        if not (self.is_active and self.model.training and torch.is_grad_enabled()) or running_node():
            return
        is_replaced = not any(override.wrapper is self for override in overrides_on(self.model))
        is_most = 2 * _size(self.model.get_submodule(path)) > _size(self.model)
        if is_replaced or (is_most and path in _largest_parts(self.model)[:1]):
            cause = "'s forward has been replaced" if is_replaced else f" is trained through {path!r} alone"
            coverage.warn(
                f"The fitted {type(self.model).__name__}{cause}, so its budget does not hold. To keep it, "
                "make the plan from the code that really runs: after forward is replaced, or for the "
                "trainer or the function that does the whole step."
            )

    def _known(self, key: CallKey, size: int, modes: Modes) -> _Known | None:
        if key == self._first.key:
            return self._first
        if found := self._others.find(lambda known: known.key == key):
            return found
        limit = self._limit(size, modes)
        usable = (
            known for known in (self._first, *self._others.entries()) if _serves(known, key, size, limit)
        )
        return min(usable, key=lambda known: len(known.setup.wrappers), default=None)

    def _learn(self, key: CallKey, size: int, modes: Modes, *call: Any) -> _Known:
        with threads.alone(), eagerly():
            if known := self._known(key, size, modes):  # another thread was first
                return known
            setup = self._plan(step := self._step(modes, *call), self._limit(size, modes))
            self._assumes_no_padding |= is_one_long_sequence(step.named_inputs())
            earlier = (self._first, *self._others.entries())
            self._settings.planned(setup.needed, [k.setup.needed for k in earlier if k.key[:2] == key[:2]])
            return self._others.add(_Known(key, setup, size))

    def _limit(self, input_bytes: int, modes: Modes) -> int:
        """Return the bytes that a call may take.

        Optimizer state stays in memory, whether or not the step to be estimated has an optimizer.
        """
        unseen = 0 if modes.train and self._optimizer() else self._footprint.optimizer_bytes
        # No plan can shrink a cache, which is there twice while it grows.
        grown = 2 * max(input_bytes - self._footprint.input_bytes, 0) if self.terms.lowest else 0
        return self.terms.budget - unseen + grown

    @property
    def _context(self) -> Context:
        return _CONTEXTS.get(self.handle, Context())

    def _optimizer(self) -> Any:
        name = self._footprint.optimizer
        return self._context.optimizer or (name if name and is_optimizer_name(name) else None)

    def _step(self, modes: Modes, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Step:
        """Return the call as a step on copies, since a trace swaps the tensors of all that it is given."""
        replica, call = Unwrapping(), flatten((args, kwargs))
        training = {"optimizer": self._optimizer(), "accumulate": self._footprint.accumulate}
        step = make_step(
            replica.bare(model, forward),
            *build(call.structure, call.tensors)[0],
            train=modes.train,
            loss=replica.rebind(self._context.loss),
            autocast=modes.autocast,
            device=self._context.device or device_named(self._footprint.device),
            **(training if modes.train else {}),
        )
        return StepAsCalled(**{field.name: getattr(step, field.name) for field in dataclasses.fields(step)})

    def _plan(self, step: Step, limit: int) -> Setup:
        called = describe_call(step)
        print(printable(f"torchtailor: planning again for {called}."), file=sys.stderr, flush=True)
        try:
            try:
                return self._replan(step, limit)
            except BudgetError:
                if not self.terms.lowest:
                    raise
                return self._replan(step, None)
        except BudgetError as error:
            hint = " For inference, call it under torch.no_grad()." if step.train else ""
            message = f"The fitted model was called with {called}. {error}{hint}"
            raise BudgetError(message, error.minimum + max(self.terms.budget - limit, 0)) from None
        except (TraceError, InputError) as error:
            raise PlanError(
                f"The fitted model was called with {called}, for which it cannot plan: {error}"
            ) from error


def _refuse_shallow_copy(model: nn.Module) -> None:
    """Raise if the caller is a copy that shares the model's `forward`, which would run the model instead."""
    caller = calling_module()
    if caller is None or caller is model or vars(caller).get("forward") is not vars(model).get("forward"):
        return
    if any(vars(model).get(name) is not value for name, value in vars(caller).items()):
        raise PlanError(
            f"This is a shallow copy of a fitted {type(model).__name__}, as DataParallel makes, and it would "
            "run the original. Use copy.deepcopy or DistributedDataParallel, or apply the plan to the copy."
        )


@contextlib.contextmanager
def _transforms_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_transforming():
            raise
        raise PlanError(
            "A fitted model cannot run under this transform of torch.func. Use the original model there, or "
            "torch.autograd.grad."
        ) from error


def _bytes_of(call: Flat) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in call.tensors)


def _serves(known: _Known, key: CallKey, input_bytes: int, limit: int) -> bool:
    """Whether a setup for one call surely keeps the limit for another.

    This is what spares `generate` an estimate for every token.
    """
    setup, growth = known.setup, key.growth_from(known.key)
    if growth == 1:
        return setup.needed <= limit
    transient = max(setup.needed - setup.resident - known.input_bytes, 1)
    wrappers = (wrapper for own in setup.wrappers.values() for wrapper in own)
    if not all(getattr(wrapper, "ignores_sizes", False) for wrapper in wrappers):
        return False
    return setup.resident + input_bytes + transient * growth**_STEEPEST_GROWTH <= limit
