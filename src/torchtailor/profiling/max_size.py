"""`max_size`: the largest batch, sequence or image that fits."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torchtailor.errors import BudgetError, InputError, TailorError
from torchtailor.hardware.devices import Device
from torchtailor.profiling.estimate import estimate
from torchtailor.profiling.gpu_memory import largest_budget
from torchtailor.profiling.size_search import largest_multiple_within, largest_within
from torchtailor.profiling.step import Loss, OptimizerFactory, make_step
from torchtailor.records.profile import ProfileRecord
from torchtailor.report.sections import MEMORY_KINDS
from torchtailor.report.verdict import fits, spare_bytes
from torchtailor.units import format_bytes, parse_bytes

# Batch norm cannot train on one sample, nor can a network shrink a tiny image.
_FIRST_SIZES = [2**power for power in range(11)]


def max_size(
    model: nn.Module,
    make_inputs: Callable[[int], Any],
    *,
    budget: int | str | None = None,
    train: bool = False,
    loss: Loss | None = None,
    optimizer: str | OptimizerFactory | None = None,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    device: str | Device | torch.device | None = None,
    parallel: str | None = None,
) -> int:
    """The largest `n` for which a step on `make_inputs(n)` fits, found in a handful of estimates.

    Args:
        model: as for `estimate`, like all the arguments after `budget`.
        make_inputs: from a size to `(args, kwargs)`. Tensors on `meta` cost nothing to make.
        budget: a bound on `memory.peak`, in bytes or like `"24GiB"`. `None` is all that the device holds.

    Raises:
        BudgetError: if even the smallest size does not fit.
    """
    if not callable(make_inputs):
        raise InputError(
            f"make_inputs must be a function from a size to (args, kwargs), not {make_inputs!r:.80}."
        )
    options: dict[str, Any] = {"train": train, "loss": loss, "optimizer": optimizer, "accumulate": accumulate}
    options |= {
        "autocast": autocast,
        "device": make_step(model, autocast=autocast, device=device, **options).device,
    }

    def profile_at(size: int) -> ProfileRecord:
        return estimate(model, *_split(make_inputs(size)), parallel=parallel, **options)

    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        return largest_size(profile_at, budget, options["device"])


def _split(inputs: Any) -> tuple[Any, Any]:
    """Arguments alone, or keywords alone, do too."""
    if isinstance(inputs, Mapping):
        return (), inputs
    is_pair = isinstance(inputs, tuple | list) and len(inputs) == 2 and isinstance(inputs[1], Mapping | None)
    return tuple(inputs) if is_pair else (inputs, None)


def largest_size(profile_at: Callable[[int], ProfileRecord], budget: object, device: Device) -> int:
    limit = largest_budget(device) if budget is None else parse_bytes(budget, "budget")
    failures: dict[int, TailorError] = {}

    def demand(profile: ProfileRecord) -> int:
        """Without a budget the allocator has a say too: its gaps may be larger than usual."""
        if budget is None and not fits(profile):
            return max(profile.memory.peak, limit - (spare_bytes(profile) or 0))
        return profile.memory.peak

    @functools.cache
    def peak_of(size: int) -> float:
        try:
            return demand(profile_at(size))
        except TailorError as error:
            failures[size] = error
            return math.inf

    start, smallest = _smallest_that_runs(profile_at, lambda profile: demand(profile) <= limit)
    if demand(smallest) > limit:
        raise _too_large(start, smallest, limit)
    size = largest_within(limit, peak_of, start, demand(smallest))
    if size + 1 in failures:  # either the model's own limit, or it takes only multiples, as of a patch
        size = largest_multiple_within(limit, peak_of, start, size)
    if (failure := failures.get(size + 1)) and (size // start + 1) * start in failures:
        reason = str(failure).partition("\n")[0]
        warnings.warn(f"Memory is not the limit: size {size + 1:,} does not run. {reason}", stacklevel=3)
    return size


def _smallest_that_runs(
    profile_at: Callable[[int], ProfileRecord], is_within: Callable[[ProfileRecord], bool]
) -> tuple[int, ProfileRecord]:
    """A size that runs and fits, or else the smallest that runs."""
    errors = []
    for size in _FIRST_SIZES:
        try:
            profile = profile_at(size)
            break
        except TailorError as error:
            errors.append(error)
    else:
        raise errors[0]
    failing = size // 2
    while size - failing > 1 and not is_within(profile):
        middle = (failing + size) // 2
        try:
            size, profile = middle, profile_at(middle)
        except TailorError:
            failing = middle
    return size, profile


def _too_large(size: int, profile: ProfileRecord, limit: int) -> BudgetError:
    memory = profile.memory
    kinds = sorted(MEMORY_KINDS, key=lambda kind: -getattr(memory, kind))[:3]
    holders = ", ".join(
        f"{kind} {format_bytes(getattr(memory, kind))}" for kind in kinds if getattr(memory, kind)
    )
    return BudgetError(
        f"Even size {size} needs {format_bytes(memory.peak)} ({holders}), which does not fit in "
        f"{format_bytes(limit)}. Try a smaller dtype, a larger device, or `fit`.",
        minimum=memory.peak,
    )
