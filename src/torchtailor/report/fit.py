"""A plan that mixes chunking and recomputation, in words."""

from rich.console import RenderableType

from torchtailor.records.fit import FitRecord
from torchtailor.report.checkpoint import (
    budget_summary,
    recomputation_view,
    trade_off_view,
    why_unchanged,
)
from torchtailor.report.chunk import regions_view
from torchtailor.report.offload import offload_view
from torchtailor.report.plan import plan_heading, plan_lead
from torchtailor.report.terminal import plain, stack


def fit_view(plan: FitRecord) -> RenderableType:
    changes = [regions_view(plan.rewrites, plan.before.step.model), recomputation_view(plan.recomputation)]
    changes.append(offload_view(plan.offloaded, plan.offloaded_state, plan.after))
    if plan.loss_tile:
        changes.append(plain(f"TRL's loss takes {plan.loss_tile:,} words of the vocabulary at a time."))
    return stack(
        [
            plan_lead(plan, plan.terms),
            plan_heading(plan, "plan"),
            budget_summary(plan, plan.terms),
            *(
                changes
                if any(changes)
                else [plain(f"Nothing is chunked or recomputed: {why_unchanged(plan)}.")]
            ),
            plain(f"Training calls return only the loss{', and fill no cache' * plan.skips_cache}.")
            if plan.loss_only
            else None,
            trade_off_view(plan.trade_offs),
        ]
    )
