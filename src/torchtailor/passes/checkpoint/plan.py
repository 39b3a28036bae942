"""What `checkpoint` returns."""

from rich.console import RenderableType

from torchtailor.errors import BudgetError
from torchtailor.passes.budget import out_of_reach, padded
from torchtailor.passes.budget_plan import BudgetPlan, PlanAgain
from torchtailor.passes.checkpoint.search import Checkpointer
from torchtailor.passes.checkpoint.transform import Checkpointing
from torchtailor.passes.entries import Found, Job
from torchtailor.passes.progress import searching
from torchtailor.passes.search import Planner
from torchtailor.passes.stages import floor_note
from torchtailor.passes.transform import Candidate, Transform
from torchtailor.profiling.step import Step
from torchtailor.records.checkpoint import CheckpointRecord, Recomputation
from torchtailor.records.files import Format
from torchtailor.report.checkpoint import checkpoint_view
from torchtailor.report.trade_off_drawing import trade_off_svg


class CheckpointPlan(BudgetPlan, CheckpointRecord):
    FORMAT = Format("checkpoint-plan")

    def _transforms(self) -> tuple[Transform, ...]:
        return Checkpointing(self.recomputation), self._own_checkpointing(self.recomputation)

    def _search(self) -> PlanAgain:
        return _search_again

    def __rich__(self) -> RenderableType:
        return checkpoint_view(self)

    def _figure(self) -> str:
        return trade_off_svg(self.trade_offs)


def solve(job: Job, limit: int | None) -> Found:
    """Return the search and its answer. Raises `BudgetError` if no plan keeps `limit`."""
    with searching() as progress:
        step, idle = padded(job.step), Checkpointing(Recomputation())
        result = job.search(limit, lambda outer: Planner(step, [idle, *outer], [Checkpointer], progress))
    planner, found = result.planner, result.chosen
    if limit is not None and found.needed > limit:
        remedy = (
            "`fit`, which can also chunk"
            if step.train
            else "train=True: inference keeps nothing to recompute, and needs `chunk` or `fit`"
        )
        error = out_of_reach(limit, found.trace, [remedy])
        lines = [str(error), *floor_note(found.trace, limit), *planner.obstacles()]
        raise BudgetError("\n".join(lines), error.minimum)
    return result


def _search_again(step: Step, limit: int | None) -> Candidate:
    return solve(Job(step), limit).chosen
