"""What `fit` returns for one device."""

import contextlib
import dataclasses
import functools

from rich.console import RenderableType

from torchtailor.errors import TraceError
from torchtailor.hardware.devices import Device
from torchtailor.passes.budget import needed, out_of_reach, padded
from torchtailor.passes.budget_plan import BudgetPlan
from torchtailor.passes.checkpoint import wrappers as recomputing
from torchtailor.passes.chunk import runtime as chunking
from torchtailor.passes.fit.search import fitter_for
from torchtailor.passes.guard import Replan, Setup, resident_bytes
from torchtailor.passes.progress import Progress
from torchtailor.passes.switchboard import Wrappers, wrapped
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.step import Step
from torchtailor.profiling.summary import Trace, summarise
from torchtailor.records.checkpoint import Recomputation
from torchtailor.records.chunk import Rewrite
from torchtailor.records.files import Format
from torchtailor.records.fit import FitRecord
from torchtailor.report.fit import fit_view
from torchtailor.report.trade_off_drawing import trade_off_svg


class FitPlan(BudgetPlan, FitRecord):
    FORMAT = Format("fit-plan")

    def _setup(self, device: Device) -> Setup:
        wrappers = _wrappers(self.rewrites, self.recomputation, self.loss_only, device)
        return Setup(wrappers, self.needed, resident_bytes(self.after), covers_smaller=not self.rewrites)

    def _replan(self) -> Replan:
        rewrites = self.rewrites if self.before.step.train else ()
        return functools.partial(_plan_again, rewrites, self.recomputation, self.loss_only)

    def _allowances(self) -> dict[str, bool]:
        return {"loss_only": self.loss_only, "dropout": not (self.rewrites and self.before.step.train)}

    def __rich__(self) -> RenderableType:
        return fit_view(self)

    def _figure(self) -> str:
        return trade_off_svg(self.trade_offs)


def _wrappers(
    rewrites: tuple[Rewrite, ...], again: Recomputation, loss_only: bool, device: Device
) -> Wrappers:
    return recomputing.stacked(
        chunking.wrappers_of(rewrites, loss_only, device), recomputing.wrappers_of(again)
    )


def _plan_again(
    rewrites: tuple[Rewrite, ...], again: Recomputation, loss_only: bool, step: Step, limit: int | None
) -> Setup:
    """A search takes many estimates, so the first plan's mix gets a try without its loops and with them."""
    loss_only = loss_only and step.train
    for loops in ((), rewrites) if rewrites and step.train and limit is not None else ():
        wrappers = _wrappers(loops, again, loss_only, step.device)
        with contextlib.suppress(TraceError):
            trace = trace_step(dataclasses.replace(padded(step), model=wrapped(step.model, wrappers)))
            if needed(trace) <= (limit or 0):
                return _setup_of(wrappers, trace, has_loops=bool(loops))
    with Progress() as progress:
        mix = fitter_for(padded(step), progress, loss_only=loss_only).search(limit)
    if limit is not None and mix.needed > limit:
        raise out_of_reach(limit, mix.trace, ["smaller inputs"])
    return _setup_of(mix.wrappers, mix.trace, has_loops=bool(mix.rewrites))


def _setup_of(wrappers: Wrappers, trace: Trace, *, has_loops: bool) -> Setup:
    return Setup(wrappers, needed(trace), resident_bytes(summarise(trace)), covers_smaller=not has_loops)
