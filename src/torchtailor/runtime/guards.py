"""All that a plan's memory depends on in one call of a model, apart from the model's structure."""

import enum
import functools
import hashlib
import inspect
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtailor._torch.sharded import has_users_hooks
from torchtailor.profiling.step import Step, describe_input
from torchtailor.runtime.settings import switches
from torchtailor.state.snapshot import borrowed
from torchtailor.state.structure import Constant, Flat, Reference, TupleOf, flatten


class CallKey(NamedTuple):
    family: str
    """A digest of all but the sizes, which is the same in every process."""
    sizes: tuple[tuple[int, ...], ...]
    """The shape of each tensor, and each whole number that an object such as a cache holds."""
    state: Hashable
    """The weights' dtypes, and the modules' switches and hooks."""
    is_padded: bool = False
    """Told only once some plan assumes that it is not."""

    def growth_from(self, other: "CallKey") -> float:
        """How many times larger the input that grew most is: 1 if none did, infinite for another family."""
        if (self.family, self.state) != (other.family, other.state) or self.is_padded > other.is_padded:
            return math.inf
        ratios = (
            math.prod(1 if new <= old else new / old if old > 0 else math.inf for new, old in pairs)
            for pairs in map(zip, self.sizes, other.sizes)
        )
        return max(ratios, default=1)


@dataclass(frozen=True)
class StepAsCalled(Step):
    """A step that keeps the model's training flags as they are."""

    def set_mode(self) -> None:
        pass


class Modes(NamedTuple):
    train: bool
    """Whether autograd records the call."""
    autocast: torch.dtype | None


def modes_of(model: nn.Module, tensors: list[Tensor]) -> Modes:
    """Return the grad mode and autocast of a call. Grad mode counts only if something takes a gradient."""
    every = [*tensors, *model.parameters()]
    place = next((t.device.type for t in every if t.device.type not in ("cpu", "meta")), "cpu")
    modes = modes_now(place)
    return modes._replace(train=modes.train and any(tensor.requires_grad for tensor in every))


def modes_now(place: str) -> Modes:
    is_cast = place != "meta" and torch.is_autocast_enabled(place)
    return Modes(torch.is_grad_enabled(), torch.get_autocast_dtype(place) if is_cast else None)


def named_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flat:
    """Flatten a call so that it is the same whether an argument comes by position, by name or by default."""
    names, defaults = _parameters(type(model))  # type: ignore[arg-type]
    named = {names[i] if i < len(names) else f"args[{i}]": arg for i, arg in enumerate(args)} | kwargs
    given = (name for name, value in named.items() if name not in defaults or defaults[name] is not value)
    return flatten(tuple((name, named[name]) for name in sorted(given)))


@functools.lru_cache(maxsize=256)
def _parameters(cls: type[nn.Module]) -> tuple[list[str], dict[str, Any]]:
    try:
        found = list(inspect.signature(cls.forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):
        found = []
    names = [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names, {p.name: p.default for p in found}


def call_key(model: nn.Module, call: Flat, modes: Modes) -> CallKey:
    counters: list[int] = []
    records = [
        (
            record.cls.__name__,
            [(_stable(name), _plain(item)) for name, item in record.items],
            [(name, _plain(item, counters)) for name, item in record.attributes],
        )
        for record in call.structure.records
    ]
    tensors = [(t.dim(), t.dtype, _layout(t), modes.train and t.requires_grad) for t in call.tensors]
    flags = bytes(module.training for module in model.modules())
    trained = bytes(weight.requires_grad for weight in model.parameters()) if modes.train else b""
    text = repr((_plain(call.structure.root), records, tensors, flags, trained, tuple(modes)))
    sizes = (*(() if t.is_nested else tuple(t.shape) for t in call.tensors), *((n,) for n in counters))
    return CallKey(hashlib.sha256(text.encode()).hexdigest()[:16], sizes, state_of(model))


def floats_of(call: Flat) -> tuple[str, ...]:
    """Return the floats among the arguments. A key lacks them: most, like a time step, shape nothing."""
    records = (item for record in call.structure.records for _, item in (*record.items, *record.attributes))
    pending = [call.structure.root, *records]
    for reference in pending:
        pending += reference.items if isinstance(reference, TupleOf) else ()
    return tuple(
        repr(each.value) for each in pending if isinstance(each, Constant) and type(each.value) is float
    )


def step_key(step: Step) -> CallKey:
    with borrowed(step.model):
        step.set_mode()
        return call_key(
            step.model, named_call(step.model, step.args, step.kwargs), Modes(step.train, step.autocast)
        )


def state_of(model: nn.Module) -> Hashable:
    hooked = bytes(map(has_users_hooks, model.modules()))
    return tuple(weight.dtype for weight in model.parameters()), tuple(switches(model)), hooked


def describe_call(step: Step) -> str:
    named = step.named_inputs()
    inputs = ", ".join(
        describe_input(name, value) if isinstance(value, Tensor) else f"{name}={value}"
        for name, value in named.items()
        if isinstance(value, (Tensor, bool))
    )
    mode = "training" if step.model.training else "eval"
    return f"{inputs or 'these inputs'} in {mode} mode, {'with' if step.train else 'without'} gradients"


def _layout(tensor: Tensor) -> bool | list[int]:
    """Return true for a contiguous tensor, and else the order of its dimensions in memory."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.is_contiguous() or sorted(range(tensor.dim()), key=tensor.stride)


def _plain(reference: Reference, counters: list[int] | None = None) -> Any:
    if isinstance(reference, TupleOf):
        return [_plain(item, counters) for item in reference.items]
    if not isinstance(reference, Constant):
        return reference
    if counters is not None and type(reference.value) is int:
        counters.append(reference.value)
        return "counter"
    return _stable(reference.value)


def _stable(value: Any) -> Any:
    """Return an argument as a key holds it. A float's value is followed like a setting's."""
    is_plain = value is None or isinstance(value, (int, str, slice, torch.dtype, torch.Size, enum.Enum))
    return value if is_plain else type(value).__name__
