"""The wrappers by which a model's own modules run a split."""

import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn

from torchtailor._torch.hooks import has_global_hooks, is_hooked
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


class InPlace(SplitWrapper):
    """Calls the split model instead of the original's `forward`."""

    def __init__(self, digest: str, split: nn.Module) -> None:
        super().__init__(digest)
        self._split = split

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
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


class PieceRunner(SplitWrapper):
    """Runs a submodule's parts for the calls that their graphs cover, and its own code for any other.

    The Python around a piece may set its attributes or pass it anything, so each call is checked.
    """

    def __init__(self, digest: str, path: str, module: nn.Module, splits: Sequence[SplitModule]) -> None:
        super().__init__(digest)
        self.path, self.splits = path, list(splits)
        self._has_warned = False
        self._watch = ModelWatch(module)

    def __call__(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        cause = self._change_in(module)
        with threads.together():
            for split in () if cause else self.splits:
                try:
                    run = cast(ExportedCaller, split._caller).prepared(split, args, kwargs)
                except (PlanError, TraceError) as error:
                    cause = cause or str(error)
                else:
                    return run()
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self.path} runs in PyTorch, and not as it was split. {cause}", SplitWarning, 2)
        return forward(*args, **kwargs)

    def _change_in(self, module: nn.Module) -> str:
        if has_global_hooks() or any(is_hooked(each) for each in module.modules() if each is not module):
            return "Its submodules have hooks, which its parts would not call."
        is_same = self._watch.is_same(module)
        return "" if is_same else "Its mode, settings or submodules have changed since the plan was applied."
