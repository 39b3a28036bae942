"""The changes to a step that a `BudgetError` of `fit` suggests, each with the memory that it would need."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchtailor.errors import TailorError, TraceError
from torchtailor.passes.budget import padded
from torchtailor.passes.entries import Found
from torchtailor.passes.levers import planner_for
from torchtailor.passes.offload.state import StateOffloading
from torchtailor.passes.own_checkpointing import OwnCheckpointingOff
from torchtailor.passes.progress import Progress
from torchtailor.passes.stages import floor_of
from torchtailor.profiling.step import Step
from torchtailor.profiling.summary import summarise
from torchtailor.profiling.trainer import TrainerStep
from torchtailor.profiling.trainer_settings import remedies_for
from torchtailor.records.offload import OffloadedState
from torchtailor.records.profile import Remedy
from torchtailor.report.verdict import remedy_lines
from torchtailor.state.replicas import replicate
from torchtailor.state.structure import build, flatten

_WORTH_NAMING = 0.99
_DEVICE_COUNTS = tuple(2**power for power in range(1, 11))

Change = tuple[str, int]
"""What to do, and about the least budget that then succeeds."""


class Remedies:
    def __init__(self, step: Step, limit: int, found: Found, progress: Progress, *, loss_only: bool) -> None:
        self._step, self._limit, self._best = step, limit, found.chosen
        self._offload = (own := found.chosen.stack[StateOffloading].record) and OffloadedState(
            own.place, own.budget
        )
        self._outermost = [OwnCheckpointingOff(step.entry_names)] if found.replaces_own else []
        self._progress, self._loss_only = progress, loss_only
        self._accumulates = step.train and not step.is_function
        first = next((t for t in flatten((step.args, step.kwargs)).tensors if t.dim()), None)
        self._batch = 1 if first is None else max(len(first), 1)

    def lines(self) -> list[str]:
        step, needed = self._step, self._best.needed
        if isinstance(step, TrainerStep):
            remedies = remedies_for(
                step, needed, lambda other: self._judged(self._outlook(other)), checkpointing=False
            )
            changes = (pair for pair in self._offloading() if pair[1] < _WORTH_NAMING * needed)
            remedies = [*remedies, *(Remedy(what, *self._judged(least)) for what, least in changes)]
        else:
            changes = (pair for pair in self._changes() if pair[1] < _WORTH_NAMING * needed)
            remedies = [Remedy(what, *self._judged(least)) for what, least in changes]
        lines = [f"- {line}" for line in remedy_lines(remedies)]
        return ["The least with each of these changes, as estimated:", *lines] if lines else []

    def _judged(self, least: int) -> tuple[int, bool]:
        return least, least <= self._limit

    def _changes(self) -> list[Change]:
        found: list[Change] = []
        # Fewer activations are of no use if weights, gradients and the optimizer are too much by themselves.
        is_floor = self._step.train and floor_of(self._best.trace) > self._limit
        first = (
            (self._fused_optimizer, self._offloading)
            if is_floor
            else (self._only_the_loss, self._offloading, self._smaller_batch)
        )
        others = () if self._step.is_function else (self._bfloat16, self._more_devices)
        for remedy in (*first, *others):
            with contextlib.suppress(TailorError):  # the model does not run that way
                found += remedy()
        return found

    def _outlook(self, step: Step, *, loss_only: bool = False, offload: OffloadedState | None = None) -> int:
        planner = planner_for(
            padded(step),
            self._progress,
            self._outermost,
            loss_only=self._loss_only or loss_only,
            offload=offload or self._offload,
        )
        return planner.forecast(None).peak

    def _only_the_loss(self) -> Iterator[Change]:
        if self._step.train and not self._loss_only:
            yield "loss_only=True", self._outlook(self._step, loss_only=True)

    def _offloading(self) -> Iterator[Change]:
        if not self._offload:
            allowed = OffloadedState("disk" if self._step.device.backend == "cpu" else "host")
            yield f'offload="{allowed.place}"', self._outlook(self._step, offload=allowed)

    def _fused_optimizer(self) -> Iterator[Change]:
        """Suggest the optimizer's fused kernel, which makes no temporary copies of the state."""
        make: Any = self._step.optimizer
        if isinstance(make, type) and "fused" in inspect.signature(make).parameters:
            step = dataclasses.replace(self._step, optimizer=functools.partial(make, fused=True))
            yield f"{make.__name__}(fused=True)", (least := self._outlook(step))
            if least > self._limit and not self._loss_only:
                with_both = self._outlook(step, loss_only=True)
                if with_both < _WORTH_NAMING * least:
                    yield f"{make.__name__}(fused=True) and loss_only=True", with_both

    def _smaller_batch(self) -> Iterator[Change]:
        """Suggest the largest divisor of the batch that should fit, by interpolation from the smallest."""
        divisors = [n for n in range(1, self._batch // 2 + 1) if self._batch % n == 0]
        if not divisors:
            return
        try:
            size, least = 1, self._outlook(self._with_batch(1))
        except TraceError:  # batch norm needs two
            if len(divisors) == 1:
                raise
            size, least = divisors[1], self._outlook(self._with_batch(divisors[1]))
        each = (self._best.needed - least) / (self._batch - size)
        fitting = (n for n in divisors if n > size and least + (n - size) * each <= self._limit)
        larger = max(fitting, default=None)
        if larger and (found := self._outlook(self._with_batch(larger))) <= self._limit:
            size, least = larger, found
        accumulating = f" with accumulate={self._with_batch(size).accumulate}" if self._accumulates else ""
        yield f"a batch of {size}{accumulating}", least

    def _with_batch(self, size: int) -> Step:
        def cut(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (self._batch,):
                return tensor
            return tensor.detach()[-size:].clone().requires_grad_(tensor.requires_grad)

        more = self._batch // size if self._accumulates else 1
        return dataclasses.replace(_with_inputs(self._step, cut), accumulate=self._step.accumulate * more)

    def _bfloat16(self) -> Iterator[Change]:
        if any(weight.dtype == torch.float32 for weight in self._step.model.parameters()):
            step = _with_inputs(self._step, _halved)
            step = dataclasses.replace(step, model=replicate(step.model, _halved_weight), autocast=None)
            yield "weights and inputs in bfloat16", self._outlook(step)

    def _more_devices(self) -> Iterator[Change]:
        """Suggest a number of devices.

        Weights, gradients and optimizer state divide among them, and the rest divides with the batch.
        """
        memory = summarise(self._best.trace).memory
        state = memory.parameters + memory.gradients + memory.optimizer
        largest = max((w.numel() * w.element_size() for w in self._step.model.parameters()), default=0)
        gathered = largest * (2 if self._step.train else 1)
        rest = self._best.needed - state
        shares = ((n, state // n + gathered + rest // min(n, self._batch)) for n in _DEVICE_COUNTS)
        for count, least in shares:
            if least <= self._limit:
                yield f"{count} devices (mesh={count}), on each", least
                return


def _with_inputs(step: Step, convert: Callable[[Tensor], Tensor]) -> Step:
    flat = flatten((step.args, step.kwargs))
    args, kwargs = build(flat.structure, list(map(convert, flat.tensors)))[0]
    return dataclasses.replace(step, args=args, kwargs=kwargs)


def _halved(tensor: Tensor) -> Tensor:
    """Return a bfloat16 tensor on `meta` for a float32 one, and any other as it is."""
    if tensor.dtype != torch.float32:
        return tensor
    return torch.empty_like(tensor, dtype=torch.bfloat16, device="meta", requires_grad=tensor.requires_grad)


def _halved_weight(tensor: Tensor) -> Tensor:
    half = _halved(tensor)
    return (
        nn.Parameter(half, tensor.requires_grad)
        if isinstance(tensor, nn.Parameter) and half is not tensor
        else half
    )
