"""The wrappers by which a model's own modules run a split."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn

from torchtailor._torch.hooks import has_global_hooks, hook_keys
from torchtailor.errors import PlanError, SplitWarning, TraceError
from torchtailor.passes.split.callers import ExportedCaller, other_mode
from torchtailor.passes.split.module import SplitModule
from torchtailor.runtime import threads
from torchtailor.runtime.overrides import Forward
from torchtailor.state.watch import ModelWatch


class SplitWrapper:
    """Belongs to the plan whose graph has this digest."""

    def __init__(self, digest: str) -> None:
        self.digest = digest


class _Substitute(SplitWrapper):
    """Stands in for a module's code, for as long as the module is as its graph has it."""

    def __init__(self, digest: str, path: str, module: nn.Module) -> None:
        super().__init__(digest)
        self.path, self._has_warned = path, False
        self._watch, self._modes, self._hooks = ModelWatch(module), _modes(module), _inner_hooks(module)

    def _change_in(self, module: nn.Module, *, has_other_mode: bool) -> str:
        if has_global_hooks() or _inner_hooks(module) != self._hooks:
            return "Its submodules have other hooks than its parts have built in."
        is_same = not has_other_mode and self._watch.is_same(module)
        return "" if is_same else "Its mode, settings or submodules have changed since the plan was applied."

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self.path} runs in PyTorch, and not as it was split. {cause}", SplitWarning, 3)


def _modes(module: nn.Module) -> list[bool]:
    return [each.training for each in module.modules()]


def _inner_hooks(module: nn.Module) -> list[int]:
    return [key for each in module.modules() if each is not module for key in hook_keys(each)]


class InPlace(_Substitute):
    """Calls the split model instead of the original's `forward`."""

    def __init__(self, digest: str, model: nn.Module, split: SplitModule) -> None:
        super().__init__(digest, type(model).__name__, model)
        self._split = split

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        modes = _modes(model)
        is_switched = set(modes) == {not self._modes[0]}  # The split knows whether that matters.
        if cause := self._change_in(model, has_other_mode=modes != self._modes and not is_switched):
            if isinstance(caller := self._split._caller, ExportedCaller) and caller.is_stateful:
                raise PlanError(f"{self.path} keeps state in its split. {cause} Split it as it is now.")
            self._warn(cause)
            return forward(*args, **kwargs)
        if self._split.training != model.training:
            self._split.train(model.training)
        return self._split(*args, **kwargs)


class AroundPieces(SplitWrapper):
    """Runs the model's own code. With a back end it records no gradients, which would lack the pieces'."""

    def __init__(self, digest: str, training: bool, has_backend: bool) -> None:
        super().__init__(digest)
        self._training, self._has_backend = training, has_backend

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self._has_backend and model.training and not self._training:
            raise other_mode(model)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._has_backend):
            return forward(*args, **kwargs)


class PieceRunner(_Substitute):
    """Runs a submodule's parts for the calls that their graphs cover, and its own code for any other.

    The Python around a piece may set its attributes or pass it anything, so each call is checked.
    """

    def __init__(self, digest: str, path: str, module: nn.Module, splits: Sequence[SplitModule]) -> None:
        super().__init__(digest, path, module)
        self.splits = list(splits)

    def __call__(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        cause = self._change_in(module, has_other_mode=_modes(module) != self._modes)
        if torch.is_grad_enabled() and not self.splits[0]._gradients:
            cause = (
                cause or "Gradients are on, and a back end records none. For inference, use torch.no_grad()."
            )
        with threads.together():
            for split in () if cause else self.splits:
                try:
                    run = cast(ExportedCaller, split._caller).prepared(split, args, kwargs)
                except (PlanError, TraceError) as error:
                    cause = cause or str(error)
                else:
                    return run()
        self._warn(cause)
        return forward(*args, **kwargs)
