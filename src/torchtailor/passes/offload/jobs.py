"""Wraps the optimizers of a function's state, and those that a trainer has or will make."""

import contextlib
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchtailor.passes.offload.optimizer import is_wrapped, unwrap, wrap
from torchtailor.profiling.functions import StepFunction
from torchtailor.profiling.trainer import is_trainer


class _CreateAndWrap:
    """Stands for a trainer's `create_optimizer`. A callback would come after the state of a resumed run."""

    def __init__(self, former: Callable[..., Any] | None) -> None:
        self.former = former

    def __call__(self, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        made = (self.former or MethodType(type(trainer).create_optimizer, trainer))(*args, **kwargs)
        wrap(trainer.optimizer)
        return made


def _optimizers(target: Any, holder: nn.Module) -> list[Optimizer]:
    if is_trainer(target):
        return [target.optimizer] if target.optimizer is not None else []
    return holder.optimizers() if isinstance(holder, StepFunction) else []


@contextlib.contextmanager
def wrapping_optimizers(target: Any, holder: nn.Module) -> Iterator[None]:
    """Wrap them, unless one cannot be or the block fails."""
    with contextlib.ExitStack() as undo:
        for optimizer in _optimizers(target, holder):
            if not is_wrapped(optimizer):
                wrap(optimizer)
                undo.callback(unwrap, optimizer)
        yield
        undo.pop_all()
    if is_trainer(target):
        target.create_optimizer = MethodType(_CreateAndWrap(vars(target).get("create_optimizer")), target)


def unwrap_optimizers(target: Any, holder: nn.Module) -> None:
    for optimizer in _optimizers(target, holder):
        unwrap(optimizer)
    own = getattr(vars(target).get("create_optimizer"), "__func__", None) if is_trainer(target) else None
    if isinstance(own, _CreateAndWrap):
        del target.create_optimizer
        vars(target).update({"create_optimizer": own.former} if own.former else {})
