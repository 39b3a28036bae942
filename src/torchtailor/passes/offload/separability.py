"""Finds out whether an optimizer treats each parameter alone, by trying it on tiny ones."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchtailor._torch.hooks import optimizer_settings
from torchtailor.errors import PlanError
from torchtailor.runtime import coverage
from torchtailor.state.rng import rng_kept
from torchtailor.trace.nesting import tensors_inside

_SIDE, _STEPS = 4, 3

Stepper = Callable[[Optimizer, list[Tensor]], object]


def require_separable(optimizer: Optimizer, whole: Stepper, one_by_one: Stepper) -> None:
    """Raise a `PlanError` unless the two ways to take a step have the same results."""
    kind = type(optimizer)
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is None or closure.default is not closure.empty:
        if kind.__module__.startswith("torch.optim."):
            return
        try:
            expected = _outcome(optimizer, whole)
        except Exception as error:
            coverage.warn(
                f"{kind.__name__} will step a few parameters at a time, which is right only if it treats "
                f"each alone. That could not be checked, since it fails on small ones: {error}"
            )
            return
        if _are_close(expected, lambda: _outcome(optimizer, one_by_one)):
            return
    raise PlanError(
        f"{kind.__name__}'s update of one parameter depends on the others, so it cannot step piece by piece "
        "as this plan needs. Use another optimizer, or plan without offload=."
    )


def _are_close(expected: list[Tensor], outcome: Callable[[], list[Tensor]]) -> bool:
    try:
        torch.testing.assert_close(outcome(), expected, rtol=1e-5, atol=0, equal_nan=True)
    except Exception:
        return False
    return True


def _outcome(optimizer: Optimizer, step: Stepper) -> list[Tensor]:
    """Return what some steps of a copy change, on parameters of a few elements."""
    with rng_kept(), torch.inference_mode(False):
        torch.manual_seed(0)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        toys: list[Tensor] = [_toy(weight) for weight in weights]
        trial = object.__new__(type(optimizer))
        memo: dict[int, Any] = {id(optimizer): trial, **dict(zip(map(id, weights), toys, strict=True))}
        vars(trial).update(copy.deepcopy(optimizer_settings(optimizer), memo))
        for group in trial.param_groups:
            if group.get("lr") == 0:  # a warm-up has just begun
                group["lr"] = 1e-2
        before = [toy.detach().clone() for toy in toys]
        for _ in range(_STEPS):
            for index, toy in enumerate(toys):  # large enough for any clipping
                toy.grad = torch.randn_like(toy) * (2 + index % 7)
            step(trial, toys)
        moves = [toy.detach() - start for toy, start in zip(toys, before, strict=True)]
        return [*moves, *tensors_inside([trial.state.get(toy) for toy in toys])]


def _toy(weight: Tensor) -> Tensor:
    dtype = weight.dtype if weight.is_floating_point() or weight.is_complex() else torch.float32
    shape = [min(size, _SIDE) for size in weight.shape]
    return nn.Parameter(torch.randn(shape, dtype=dtype, device=weight.device))
