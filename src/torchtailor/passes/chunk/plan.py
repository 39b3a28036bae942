"""A chunk plan as users hold it."""

import contextlib
import functools
from typing import Any, ClassVar

import torch
from rich.console import RenderableType
from torch import nn

from torchtailor.errors import InputError, PlanError
from torchtailor.hardware.devices import Device, resolve_device
from torchtailor.passes.budget import padded
from torchtailor.passes.chunk.fitting import Found, Inference
from torchtailor.passes.chunk.runtime import wrappers_of
from torchtailor.passes.chunk.training import Chunker
from torchtailor.passes.fingerprint import require_match
from torchtailor.passes.guard import Context, Setup, guarded, resident_bytes
from torchtailor.passes.plan import Plan
from torchtailor.passes.progress import Progress
from torchtailor.passes.twin import Model
from torchtailor.passes.verify import Trial, verify
from torchtailor.profiling.step import Loss, OptimizerFactory, Step
from torchtailor.records.chunk import ChunkRecord
from torchtailor.records.files import Format
from torchtailor.records.plan import Verification
from torchtailor.report.chunk import chunk_code, chunk_view


class ChunkPlan(Plan, ChunkRecord):
    """Which regions run in pieces, along which dimension, and how long the pieces are."""

    FORMAT: ClassVar[Format] = Format("chunk-plan", version=1)

    def apply(  # type: ignore[override]
        self, model: Model, *, loss: Loss | None = None, optimizer: OptimizerFactory | None = None
    ) -> Model:
        """A model of the same class on the same weights. Called otherwise, it plans again for the budget.

        Args:
            loss, optimizer: the callables that a loaded plan was made with, for planning again.
        """
        require_match(self.model, model)
        if strangers := [path for r in self.rewrites for path in r.modules if path not in self.model.modules]:
            raise PlanError(f"The plan is damaged: the model has no module {strangers[0]!r}. Make it again.")
        context = self._context(loss, optimizer)
        wrappers = wrappers_of(self.rewrites, self.loss_only, context.device or self._device())
        first = Setup(wrappers, self.needed, resident_bytes(self.after))
        return guarded(
            model, self.terms, first, functools.partial(_replan, loss_only=self.loss_only), context
        )

    def verify(  # type: ignore[override]
        self,
        model: nn.Module,
        args: Any = (),
        kwargs: Any = None,
        *,
        loss: Loss | None = None,
        optimizer: OptimizerFactory | None = None,
        tolerance: float | None = None,
    ) -> Verification:
        """Run the planned step with and without the plan. In training they are compared without dropout.

        `tolerance` is the largest error allowed, as a share of a tensor's largest value.
        """
        step, context = self.before.step, self._context(loss, optimizer)
        is_here = self.before.memory.reserved is None or any(weight.is_cuda for weight in model.parameters())
        trial = Trial(
            train=step.train,
            loss=context.loss,
            optimizer=context.optimizer or step.optimizer,
            accumulate=step.accumulate,
            autocast=getattr(torch, step.autocast, None) if step.autocast else None,
            budget=self.terms.budget if is_here else None,
            tolerance=tolerance,
            loss_only=self.loss_only,
            dropout=not step.train,
        )
        return verify(model, self.apply(model, loss=loss, optimizer=optimizer), args, kwargs, trial)

    @property
    def code(self) -> str:
        """The loops, written out to read."""
        return chunk_code(self)

    def __rich__(self) -> RenderableType:
        return chunk_view(self)

    def _context(self, loss: Loss | None, optimizer: OptimizerFactory | None) -> Context:
        given: Context = vars(self).get("_given") or Context(self.before)
        return Context(self.before, loss or given.loss, optimizer or given.optimizer, given.device)

    def _device(self) -> Device:
        with contextlib.suppress(InputError):  # a device of the user's own, known here only by its name
            return resolve_device(self.before.step.device, torch.device("cpu"))
        return resolve_device(None, torch.device("cpu"))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def search(step: Step, limit: int | None, *, loss_only: bool) -> tuple[Found, Found]:
    """The step as it is, and under the plan."""
    with Progress() as progress:
        step = padded(step)
        searcher = Chunker(step, loss_only, progress) if step.train else Inference(step, progress)
        return searcher.before, searcher.search(limit)


def _replan(step: Step, limit: int | None, *, loss_only: bool) -> Setup:
    found = search(step, limit, loss_only=loss_only)[1]
    resident = sum(block.nbytes for block in found.trace.ledger.residents if block.kind != "inputs")
    return Setup(found.wrappers, found.needed, resident)
