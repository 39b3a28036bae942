"""What `checkpoint` returns."""

from rich.console import RenderableType

from torchtailor.errors import BudgetError
from torchtailor.hardware.devices import Device
from torchtailor.passes.budget import out_of_reach, padded
from torchtailor.passes.budget_plan import BudgetPlan
from torchtailor.passes.checkpoint.search import Checkpointer, Solution
from torchtailor.passes.checkpoint.stages import floor_of
from torchtailor.passes.checkpoint.wrappers import wrappers_of
from torchtailor.passes.guard import Replan, Setup, resident_bytes
from torchtailor.passes.progress import Progress
from torchtailor.profiling.step import Step
from torchtailor.profiling.summary import Trace, summarise
from torchtailor.records.checkpoint import CheckpointRecord
from torchtailor.records.files import Format
from torchtailor.report.checkpoint import checkpoint_view
from torchtailor.report.trade_off_drawing import trade_off_svg
from torchtailor.units import format_bytes


class CheckpointPlan(BudgetPlan, CheckpointRecord):
    FORMAT = Format("checkpoint-plan")

    def _setup(self, device: Device) -> Setup:
        wrappers = wrappers_of(self.recomputation)
        return Setup(wrappers, self.needed, resident_bytes(self.after), covers_smaller=True)

    def _replan(self) -> Replan:
        return _plan_again

    def __rich__(self) -> RenderableType:
        return checkpoint_view(self)

    def _figure(self) -> str:
        return trade_off_svg(self.trade_offs)


def solve(step: Step, limit: int | None) -> tuple[Checkpointer, Solution]:
    """Raises `BudgetError` if no plan keeps `limit`."""
    with Progress() as progress:
        checkpointer = Checkpointer(padded(step), progress)
        found = checkpointer.search(limit)
    if limit is not None and found.needed > limit:
        remedy = (
            "`fit`, which can also chunk"
            if step.train
            else "train=True: inference keeps nothing to recompute, and needs `chunk` or `fit`"
        )
        error = out_of_reach(limit, found.trace, [remedy])
        lines = [str(error), *floor_note(found.trace, limit), *dict.fromkeys(checkpointer.obstacles)]
        raise BudgetError("\n".join(lines), error.minimum)
    return checkpointer, found


def floor_note(best: Trace, limit: int) -> list[str]:
    """A plan recomputes only down to the floor, so what its peak holds may hide the real cause."""
    if not best.step.train or (floor := floor_of(best)) <= limit:
        return []
    what = "Weights, gradients and the optimizer's step" if best.step.optimizer else "Weights and gradients"
    return [f"{what} take {format_bytes(floor)} without any activations."]


def _plan_again(step: Step, limit: int | None) -> Setup:
    _, found = solve(step, limit)
    resident = resident_bytes(summarise(found.trace))
    return Setup(wrappers_of(found.recomputation), found.needed, resident, covers_smaller=True)
