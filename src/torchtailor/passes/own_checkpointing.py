"""Switches the gradient checkpointing of a library's models on, and off while a plan does it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from torchtailor._torch.frames import as_compiled
from torchtailor.hardware.devices import Device
from torchtailor.runtime.forward_overrides import Wrappers
from torchtailor.runtime.overrides import Forward

_FLAG = "gradient_checkpointing"
# In newer and older transformers, in diffusers, and in timm.
_SWITCHES = (
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
    "enable_gradient_checkpointing",
    "set_grad_checkpointing",
)


def switch_on(model: nn.Module, keywords: Mapping[str, Any] | None = None) -> bool:
    """Turn on a model's own gradient checkpointing, and return whether it has any."""
    switches = (getattr(model, name, None) for name in _SWITCHES)
    # Each library refuses in its own way.
    with contextlib.suppress(ValueError, AssertionError, StopIteration):
        next(filter(None, switches))(*([dict(keywords)] if keywords else []))
        return True
    return False


@dataclass(frozen=True)
class OwnCheckpointingOff:
    """A `Transform`. It acts for one call at a time, since a trainer sets the flags anew in `train`."""

    modules: tuple[str, ...]

    def wrappers(self, device: Device) -> Wrappers:
        return {path: [_without] for path in self.modules}


def checkpointed_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if vars(module).get(_FLAG) is True]


def _without(module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    layers = checkpointed_layers(module)
    try:
        for layer in layers:
            vars(layer)[_FLAG] = False
        return as_compiled(forward, *args, **kwargs)
    finally:
        for layer in layers:
            vars(layer)[_FLAG] = True
