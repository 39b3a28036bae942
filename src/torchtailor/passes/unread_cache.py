"""Keeps a language model from filling a cache of keys and values that `loss_only` would throw away."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchtailor._torch.frames import as_compiled
from torchtailor.hardware.devices import Device
from torchtailor.profiling.step import Step, named_inputs
from torchtailor.runtime.forward_overrides import Wrappers
from torchtailor.runtime.overrides import Forward


@dataclass(frozen=True)
class CacheOff:
    """A `Transform`. The cache would hold every layer's keys and values until the forward pass ends."""

    is_on: bool = False

    @classmethod
    def for_step(cls, step: Step, *, loss_only: bool) -> "CacheOff":
        return cls(loss_only and not step.is_function and _fills_a_cache(step.model, step.named_inputs()))

    def wrappers(self, device: Device) -> Wrappers:
        return {"": [_without_cache]} if self.is_on else {}


def _fills_a_cache(model: nn.Module, named: dict[str, Any]) -> bool:
    """Return whether transformers would make one only by default, and computes the same loss without it."""
    base: Any = getattr(model, "get_base_model", lambda: model)()
    if getattr(getattr(base, "config", None), "use_cache", None) is not True or named.get("labels") is None:
        return False
    # Only without a cache and a mask does it take positions that start again for packed sequences.
    is_packed = named.get("position_ids") is not None and named.get("attention_mask") is None
    is_chosen = "use_cache" in named or "past_key_values" in named
    return not (is_packed or is_chosen) and "use_cache" in inspect.signature(type(base).forward).parameters


def _without_cache(module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    if (
        module.training
        and torch.is_grad_enabled()
        and _fills_a_cache(module, named_inputs(module, args, kwargs))
    ):
        kwargs = kwargs | {"use_cache": False}
    return as_compiled(forward, *args, **kwargs)
