"""A chunk plan as users hold it."""

import functools
from typing import ClassVar

from rich.console import RenderableType

from torchtailor.passes.budget import out_of_reach, padded
from torchtailor.passes.budget_plan import BudgetPlan, PlanAgain
from torchtailor.passes.chunk.fitting import Inference
from torchtailor.passes.chunk.runtime import Chunking
from torchtailor.passes.chunk.training import Chunker
from torchtailor.passes.progress import searching
from torchtailor.passes.transform import Candidate, Stack, Transform
from torchtailor.profiling.step import Step
from torchtailor.records.chunk import ChunkRecord
from torchtailor.records.files import Format
from torchtailor.report.chunk import chunk_code, chunk_view


class ChunkPlan(BudgetPlan, ChunkRecord):
    """Which regions run in pieces, along which dimension, and how long the pieces are."""

    FORMAT: ClassVar[Format] = Format("chunk-plan", version=1)

    @property
    def code(self) -> str:
        """The loops, written out to read."""
        return chunk_code(self)

    def __rich__(self) -> RenderableType:
        return chunk_view(self)

    def _transforms(self) -> tuple[Transform, ...]:
        return (Chunking(self.rewrites, self._entry_names if self.loss_only else ()),)

    def _search(self) -> PlanAgain:
        return functools.partial(_search_again, loss_only=self.loss_only)

    def _allowances(self) -> dict[str, bool]:
        return {"loss_only": self.loss_only, "dropout": not self.before.step.train}


def search(step: Step, limit: int | None, *, loss_only: bool) -> tuple[Candidate, Candidate]:
    """Return the step as it is, and under the plan. Raises `BudgetError` if no plan keeps `limit`."""
    with searching() as progress:
        step, idle = padded(step), Stack(step.device, [Chunking(())])
        stripped = step.entry_names if loss_only else ()
        searcher = Chunker(step, stripped, progress) if step.train else Inference(step, progress, idle)
        found = searcher.search(limit)
    if limit is not None and found.needed > limit:
        raise out_of_reach(limit, found.trace, searcher.remedies())
    return searcher.before, found


def _search_again(step: Step, limit: int | None, *, loss_only: bool) -> Candidate:
    return search(step, limit, loss_only=loss_only)[1]
