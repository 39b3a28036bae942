"""Steps an optimizer a few parameters at a time, so that only their state and gradients are on the device."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from torchtailor._torch.dispatch import current_handler, op_interceptor
from torchtailor._torch.hooks import has_own_step, mark_as_scheduled, note_step, step_without_hooks
from torchtailor._torch.recompute import version_of
from torchtailor._torch.storage import dense_parts, is_offloaded
from torchtailor.errors import InputError, PlanError
from torchtailor.passes.offload.gradients import OffloadedGradient, plain
from torchtailor.passes.offload.places import Place, recorder_now
from torchtailor.passes.offload.separability import require_separable
from torchtailor.passes.offload.storages import Movable, leased, movable_of, offload, readable, restore
from torchtailor.profiling.census import Census
from torchtailor.runtime import coverage
from torchtailor.trace.nesting import tensors_inside
from torchtailor.units import format_bytes

_MOST_PIECES = 128  # of parameters that are small enough to share one
_MORE_STATE = 0.02
_PIECEWISE = "_torchtailor_piecewise"


class StatePolicy(NamedTuple):
    """What a plan does with the state of one parameter."""

    place: Place
    ahead: int
    """The most bytes of parameters whose state is on its way while others step."""
    is_offloaded: bool


_POLICIES = WeakIdKeyDictionary()
_WRAPPED: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def set_policies(weights: Iterable[Tensor], policy: StatePolicy | None) -> None:
    for weight in weights:
        if policy:
            _POLICIES[weight] = policy
        else:
            _POLICIES.pop(weight, None)
    if policy:
        _watch_optimizers()


def wrap(optimizer: Any, planned_state: int | None = None) -> None:
    """Make this very optimizer step piece by piece. Its class, groups and state stay what they were.

    It warns if its state comes to more bytes than `planned_state`.
    """
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"plan.wrap takes a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    inner = _innermost(optimizer)
    if _PIECEWISE not in vars(inner):
        if not has_own_step(inner):
            raise PlanError(
                f"This {type(inner).__name__} stands for another optimizer, or its step has been replaced. "
                "Pass the plain one through plan.wrap first, and add to it afterwards."
            )
        if not recorder_now():
            with op_interceptor(_run_op) if current_handler() else contextlib.nullcontext():  # unwatched
                require_separable(inner, _whole_step, _one_by_one)
        vars(inner)[_PIECEWISE] = _Piecewise(inner, planned_state)
        if not recorder_now():
            _WRAPPED.add(inner)


def _run_op(op: Any, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


def is_wrapped(optimizer: Optimizer) -> bool:
    return _PIECEWISE in vars(_innermost(optimizer))


def unwrap(optimizer: Optimizer) -> None:
    if piecewise := vars(inner := _innermost(optimizer)).pop(_PIECEWISE, None):
        piecewise.remove_from(inner)
        _WRAPPED.discard(inner)


def settle_optimizers() -> None:
    """Move the state of which a plan has changed its mind now, since a forward pass needs the room."""
    for optimizer in [] if recorder_now() else list(_WRAPPED):
        if not vars(optimizer)[_PIECEWISE].is_stepping:
            _settle(optimizer, [weight for weight in _weights(optimizer) if weight in _POLICIES])


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that takes the step. accelerate's and Lightning's only stand for one."""
    inner = getattr(optimizer, "optimizer", None)
    return _innermost(inner) if isinstance(inner, Optimizer) else optimizer


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _state(optimizer: Optimizer, weights: Iterable[Tensor]) -> list[Tensor]:
    tensors = tensors_inside([optimizer.state.get(weight) for weight in weights])
    return [part for tensor in tensors for part in dense_parts(tensor)]


def _settle(optimizer: Optimizer, weights: Iterable[Tensor]) -> list[Movable]:
    """Put these weights' state where their plan wants it, and return what is offloaded of it."""
    found = []
    for weight in weights:
        policy: StatePolicy | None = _POLICIES.get(weight)
        if policy and policy.is_offloaded:
            found += offload(_state(optimizer, [weight]), policy.place, "optimizer")
        else:
            restore(_state(optimizer, [weight]))
    return found


def _pieces(weights: Sequence[Tensor]) -> list[list[Tensor]]:
    pieces: list[list[Tensor]] = []
    most, size = sum(weight.nbytes for weight in weights) // _MOST_PIECES, 0
    for weight in weights:
        if not pieces or (size := size + weight.nbytes) > most:
            pieces.append([])
            size = weight.nbytes
        pieces[-1].append(weight)
    return pieces


def _in_turn(
    optimizer: Optimizer, pieces: Iterable[Sequence[Tensor]], step: Callable[[Sequence[Tensor]], object]
) -> None:
    """Call `step(piece)` while only that piece has gradients. Each finds the counters as the first did.

    Smaller groups would change each parameter's index, by which bitsandbytes finds its settings.
    """
    gradients = {weight: weight.grad for weight in _weights(optimizer) if weight.grad is not None}
    tables = vars(optimizer), *optimizer.param_groups
    counters = [{k: v for k, v in table.items() if type(v) in (int, float)} for table in tables]

    def rewind() -> None:
        for table, before in zip(tables, counters, strict=True):
            table.update(before)
            for name in [
                k for k, v in table.items() if type(v) is int and k not in before and table is not tables[0]
            ]:
                del table[name]

    try:
        for weight in gradients:
            weight.grad = None
        for piece in pieces:
            rewind()
            for weight in piece:
                weight.grad = plain(gradients[weight])
            step(piece)
            for weight in piece:
                if weight.grad is None:  # the optimizer has dropped it
                    del gradients[weight]
                weight.grad = None
    except BaseException:
        rewind()
        raise
    finally:
        for weight, gradient in gradients.items():
            weight.grad = gradient


def _whole_step(optimizer: Optimizer, weights: Sequence[Tensor]) -> None:
    step_without_hooks(optimizer)


def _one_by_one(optimizer: Optimizer, weights: Sequence[Tensor]) -> None:
    halves = weights[:1], weights[1 : len(weights) // 2 + 1], weights[len(weights) // 2 + 1 :]
    _in_turn(optimizer, filter(None, halves), functools.partial(_whole_step, optimizer))


class _Piecewise:
    """Takes over an optimizer's `step` and `load_state_dict`."""

    def __init__(self, optimizer: Optimizer, planned_state: int | None) -> None:
        self._planned_state, self._done = planned_state, WeakIdKeyDictionary()
        """The versions of the gradients that a failed step had used. The next goes on with the rest."""
        self._former = vars(optimizer).get("step")

        self.is_stepping = False

        @Optimizer.profile_hook_step
        def hooked(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            note_step(optimizer)
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step(optimizer, options)
            return loss

        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
            self.is_stepping = True
            try:
                return hooked(optimizer, closure=closure, **options)
            finally:
                self.is_stepping = False

        mark_as_scheduled(step, like=optimizer.step)
        vars(optimizer)["step"] = MethodType(step, optimizer)
        vars(optimizer)["load_state_dict"] = MethodType(_load_state_dict, optimizer)
        self._hook = optimizer.register_state_dict_post_hook(_readable_state)

    def remove_from(self, optimizer: Optimizer) -> None:
        self._hook.remove()
        del vars(optimizer)["load_state_dict"], vars(optimizer)["step"]
        vars(optimizer).update({"step": self._former} if self._former else {})
        restore(_state(optimizer, _weights(optimizer)))

    def _step(self, optimizer: Optimizer, options: dict[str, Any]) -> None:
        _settle(optimizer, every := _weights(optimizer))
        due = [
            weight
            for weight in every
            if weight.grad is not None and self._done.get(weight.grad) != version_of(weight.grad)
        ]
        pieces, gradients = _pieces(due) or [[]], {weight: weight.grad for weight in due}
        ahead = max((_POLICIES[weight].ahead for weight in due if weight in _POLICIES), default=0)

        def tensors_of(piece: Sequence[Tensor]) -> list[Movable]:
            parts = (part for weight in piece for t in (weight, gradients[weight]) for part in dense_parts(t))  # type: ignore[arg-type]
            return list(filter(None, map(movable_of, (*parts, *_state(optimizer, piece)))))

        def nearby(index: int) -> Iterator[Movable]:
            """Yield what may be on its way: out, of the piece before, and in, of the one after."""
            for other in (index - 1, index + 1):
                if 0 <= other < len(pieces) and sum(weight.nbytes for weight in pieces[other]) <= ahead:
                    yield from (each for each in tensors_of(pieces[other]) if each.is_here or other > index)

        def step(piece: Sequence[Tensor]) -> None:
            lease.hold(tensors_of(piece), nearby(next(indices)), to_write=True)
            own = [weight.grad for weight in piece if weight.grad is not None]
            versions = list(map(version_of, own))
            step_without_hooks(optimizer, **options)
            self._done.update({gradients[weight]: version_of(gradients[weight]) for weight in piece})  # type: ignore[arg-type]
            changed = (t for t, version in zip(own, versions, strict=True) if version_of(t) != version)
            parts = (part for tensor in (*piece, *changed) for part in dense_parts(tensor))
            for movable in filter(None, map(movable_of, (*parts, *_state(optimizer, piece)))):
                movable.send()
            _settle(optimizer, piece)  # a first step has just made the state

        indices = iter(range(len(pieces)))
        with leased() as lease:
            _in_turn(optimizer, pieces, step)
        self._done.clear()
        self._check(optimizer, every)

    def _check(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        name, planned = type(optimizer).__name__, self._planned_state
        if planned is None:
            return
        if not any(weight in _POLICIES or weight.grad is not None for weight in weights):
            coverage.warn(
                f"This {name} has none of the fitted model's parameters. Make it from fitted.parameters()."
            )
        storages = {part.untyped_storage() for part in _state(optimizer, weights) if part.dim()}
        if (state := sum(storage.nbytes() for storage in storages)) > planned * (1 + _MORE_STATE):
            self._planned_state = None
            coverage.warn(
                f"This {name} has {format_bytes(state)} of state, and the plan counts on "
                f"{format_bytes(planned)}, so its budgets may not hold. Give it to fit, as optimizer=."
            )


def _load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any], **options: Any) -> None:
    """Load one piece at a time, since the optimizer copies all that it is given to the device."""
    load: Any = functools.partial(type(optimizer).load_state_dict, optimizer, **options)
    state = state_dict.get("state")
    if not state:
        load(state_dict)
        return
    former, keys, loaded = dict(vars(optimizer)), list(state), dict[Any, Any]()
    try:
        for start in range(0, len(keys), size := len(keys) // _MOST_PIECES + 1):
            load(state_dict | {"state": {key: state[key] for key in keys[start : start + size]}})
            _settle(optimizer, [key for key in optimizer.state if isinstance(key, Tensor)])
            loaded |= optimizer.state
    except BaseException:
        vars(optimizer).update(former)
        raise
    optimizer.state.update(loaded)


def _readable_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    for key, state in state_dict["state"].items():
        if type(state) is dict:
            state_dict["state"][key] = {
                k: readable(v) if isinstance(v, Tensor) else v for k, v in state.items()
            }


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_wrap_on_sight)


@torch.compiler.disable
def _wrap_on_sight(optimizer: Optimizer, *_: object) -> None:
    """Wrap an optimizer that meets offloaded tensors. This step is right too, but needs all of them at once.

    So estimates and measurements, which keep only a later step, follow the plan wherever its optimizers are.
    """
    if piecewise := vars(optimizer).get(_PIECEWISE):
        if not (piecewise.is_stepping or recorder_now()):
            coverage.warn(
                f"This {type(optimizer).__name__} steps past its plan, which does not keep the budget. Call "
                "plan.wrap(optimizer) before anything else takes its step method."
            )
        return
    planned = (weight for weight in _weights(optimizer) if weight in _POLICIES)
    if recorder_now() or isinstance(current_handler(), Census):
        if next(planned, None) is not None and has_own_step(optimizer):
            wrap(optimizer)
    elif any(type(w.grad) is OffloadedGradient or _is_resting(w) for w in planned):
        coverage.warn(
            f"The plan offloads what this {type(optimizer).__name__} works on, and its first step does not "
            "keep the budget. Pass it through plan.wrap(optimizer) before training."
        )
        with contextlib.suppress(PlanError):  # it stays right, and warns again
            wrap(optimizer)


def _is_resting(weight: Tensor) -> bool:
    return any(is_offloaded(part.untyped_storage()) for part in dense_parts(weight))
