"""What the reports of all plans share."""

import html
from collections.abc import Callable

from rich.console import Group, RenderableType
from rich.text import Text

from torchtailor.records.plan import PlanRecord
from torchtailor.report.sections import describe_step
from torchtailor.report.terminal import columns, plain, printable, to_text
from torchtailor.units import format_bytes, format_count, format_seconds

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{title}</title>
<style>
body {{ margin: 2rem auto; max-width: 64rem; padding: 0 1rem }}
pre, figure {{ overflow-x: auto; margin: 1rem 0 }}
</style>
<pre>{text}</pre>
<figure>{figure}</figure>
</html>
"""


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
    return table


def plan_page(plan: PlanRecord, view: RenderableType, figure: str = "") -> str:
    """One offline page. `figure` is markup whose text is already escaped."""
    title = html.escape(printable(f"Plan for {plan.before.step.model}"))
    return _PAGE.format(title=title, text=html.escape(to_text(view, width=110)), figure=figure)
