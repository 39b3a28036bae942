"""Lets a fitted model use other wrappers from one call to the next, without changing its modules."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from torchtailor._torch.sharded import without_sharding
from torchtailor.passes.twin import Model, Wrapper, twin, wrap_forward

Wrappers = Mapping[str, Sequence[Wrapper]]
"""By module name, innermost first."""

_IN_USE: contextvars.ContextVar[Mapping["Switchboard", Wrappers]] = contextvars.ContextVar("in_use")


class Switchboard:
    def __init__(self) -> None:
        self.latest: Wrappers = {}
        """For submodules that are called from outside the model, as `generate` calls an encoder."""

    @property
    def is_busy(self) -> bool:
        return self in _IN_USE.get({})

    def connect(self, model: nn.Module, wrappers: Wrappers) -> None:
        for path in wrappers:
            module = model.get_submodule(path)
            if not any(isinstance(each, Switch) and each.board is self for each in wrappers_on(module)):
                wrap_forward(module, Switch(self, path))
        self.latest = wrappers

    def using(self, wrappers: Wrappers) -> contextlib.AbstractContextManager[None]:
        return _using({**_IN_USE.get({}), self: wrappers})


class Switch:
    def __init__(self, board: Switchboard, path: str) -> None:
        self.board, self.path = board, path

    def __call__(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        wrappers = _IN_USE.get({}).get(self.board, self.board.latest)
        for wrapper in wrappers.get(self.path, ()):
            forward = partial(_through, wrapper, module, forward)
        return forward(*args, **kwargs)


def _through(
    wrapper: Wrapper, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kw: Any
) -> Any:
    return wrapper(module, forward, args, kw)


@contextlib.contextmanager
def _using(in_use: Mapping[Switchboard, Wrappers]) -> Iterator[None]:
    token = _IN_USE.set(in_use)
    try:
        yield
    finally:
        _IN_USE.reset(token)


def is_guarded() -> bool:
    """Whether a fitted model's own `forward` is running, so that its budget has been promised."""
    return bool(_IN_USE.get({}))


def pinned() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Call it in forward, and recompute inside its result: other calls may have come in between."""
    return partial(_using, _IN_USE.get({}))


def wrapped(model: Model, wrappers: Wrappers) -> Model:
    """A twin with these wrappers for good, and no guard: what a planner estimates."""
    result = twin(model)
    for path, own in wrappers.items():
        for wrapper in own:
            wrap_forward(result.get_submodule(path), wrapper)
    return result


def wrappers_on(module: nn.Module) -> list[Wrapper]:
    """Outermost first."""
    found, forward = [], vars(module).get("forward")
    while hasattr(forward, "former"):
        found.append(forward.wrapper)  # type: ignore[union-attr]
        forward = forward.former  # type: ignore[union-attr]
    return found


def users_forward(module: nn.Module) -> Any:
    """What the user assigned to this very module's `forward`, if anything."""
    forward = vars(module).get("forward")
    while hasattr(forward, "former"):
        forward = forward.former  # type: ignore[union-attr]
    return forward


def bare(model: Model) -> Model:
    """A twin to plan on: without our wrappers, and as it was before FSDP sharded it."""
    result = without_sharding(twin(model))
    for module in result.modules():
        if (forward := users_forward(module)) is None:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = forward
    return result
