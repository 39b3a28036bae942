"""What the reports of all plans share."""

from collections.abc import Callable

from rich.console import Group, RenderableType
from rich.text import Text

from torchtailor.records.budget import Terms
from torchtailor.records.checkpoint import CheckpointRecord
from torchtailor.records.plan import PlanRecord
from torchtailor.report.sections import describe_step
from torchtailor.report.terminal import bullets, columns, plain, stack
from torchtailor.report.verdict import Verdict, against_budget, assumptions_of, on_device, verdicts_view
from torchtailor.units import format_bytes, format_count, format_seconds

_WORTH_A_NOTE = 0.05
SLOW = 3
"""From this `slowdown` on, a plan for the least memory says what that costs."""


def slowdown(plan: PlanRecord) -> float:
    """Return how many times as long the step is predicted to take under the plan."""
    before, after = plan.before.seconds, plan.after.seconds
    return after.total / before.total if before and after and before.total else 1.0


def python_seconds(plan: PlanRecord) -> float:
    """Return the time that the solver counts for the Python of checkpoints, and `plan.after` leaves out."""
    if not (isinstance(plan, CheckpointRecord) and plan.trade_offs and plan.after.seconds):
        return 0.0
    return max(plan.trade_offs[0].seconds - plan.after.seconds.total, 0.0)


def plan_lead(plan: PlanRecord, terms: Terms, ranks: str = "") -> RenderableType:
    """Return what a plan achieves, and on which conditions. `ranks` describes a plan for several devices."""
    kept, peak = against_budget(plan.after, terms.budget), format_bytes(plan.after.memory.peak)
    if kept.colour == "green":
        budget = f"the budget of {format_bytes(terms.budget)}"
        if ranks:
            headline = f"{ranks}, each rank keeps {budget}, with a peak of {peak}."
        elif plan.after.memory.peak == plan.before.memory.peak:
            headline = f"Keeps {budget} as it is, with a peak of {peak}."
        else:
            plain_seconds = plan.before.seconds.total if plan.before.seconds else 0
            ratio = slowdown(plan) + (python_seconds(plan) / plain_seconds if plain_seconds else 0)
            headline = f"Keeps {budget}, with a peak of {peak}, in about {ratio:.1f}x the time."
        kept = Verdict("green", headline)
    conditions = (*terms.conditions, *assumptions_of(plan.after))
    return stack(
        [
            verdicts_view(kept, on_device(plan.after)),
            bullets("The budget holds on these conditions", conditions),
        ]
    )


def plan_heading(plan: PlanRecord, what: str) -> RenderableType:
    """Like `Llama: chunk plan for inference on h100`, above the inputs."""
    step = plan.before.step
    title = Text.assemble(plain(step.model, "bold"), plain(f": {what} for {describe_step(step)}"))
    return Group(title, plain(f"Inputs  {', '.join(step.inputs) or 'none'}"))


def before_and_after(plan: PlanRecord) -> RenderableType:
    """Peak memory, FLOPs and time, without the plan and with it."""
    before, after = plan.before, plan.after
    rows: list[tuple[str, float, float, Callable[[float], str]]] = [
        ("Peak memory", before.memory.peak, after.memory.peak, format_bytes),
        ("FLOPs", before.flops.total, after.flops.total, format_count),
    ]
    if before.seconds and after.seconds:
        rows.append(("Time", before.seconds.total, after.seconds.total, format_seconds))
    table = columns("", "before", "after", "ratio")
    for label, old, new, write in rows:
        table.add_row(label, write(old), write(new), f"{new / old:.2f}x" if old else "")
    if after.seconds and (extra := python_seconds(plan)) > _WORTH_A_NOTE * after.seconds.total:
        return Group(
            table, plain(f"The Python that runs checkpoints adds about {format_seconds(extra)} to that.")
        )
    return table
