"""A standard plan in words: the layouts that fit, and how to launch the best."""

from collections import defaultdict

from rich.console import Group, RenderableType

from torchtailor.records.parallel import Ranked, StandardRecord
from torchtailor.report.checkpoint import budget_summary
from torchtailor.report.launchers import LAUNCHERS, Launcher
from torchtailor.report.plan import plan_heading, plan_lead
from torchtailor.report.speed import communication
from torchtailor.report.terminal import bullets, columns, plain, stack
from torchtailor.units import format_bytes, format_seconds, format_share

_MOST_ROWS, _MOST_NAMED = 15, 3


def standard_view(plan: StandardRecord, *, whole: bool = False) -> RenderableType:
    launchers = LAUNCHERS.values() if plan.after.step.train else ()
    return stack(
        [
            plan_lead(plan, plan.terms, f"With {plan.parallel}"),
            Group(plan_heading(plan, "standard plan"), plain(f"Layout  {plan.parallel}")),
            Group(budget_summary(plan, plan.terms), plain("Before is one device. After is one rank.")),
            _ranking_view(plan, None if whole else _MOST_ROWS),
            _rejected_view(plan.rejected),
            communication(plan.after),
            *(_launcher_view(plan, launcher) for launcher in launchers),
        ]
    )


def _ranking_view(plan: StandardRecord, most: int | None) -> RenderableType:
    table = columns("Layouts that fit", "checkpointing", "micro-batch", "peak", "step", "exposed", left=2)
    for row in plan.ranking[:most]:
        job, mark = row.job, "~" * row.is_forecast
        table.add_row(
            plain(f"  {job.parallel}", "bold" if row is plan.ranking[0] else ""),
            "no" if job.checkpointing == "none" else "yes",
            f"{job.splits} x {job.micro_batch}" if job.splits > 1 else str(job.micro_batch),
            mark + format_bytes(row.peak),
            mark + format_seconds(row.seconds),
            format_share(row.exposed, row.seconds),
        )
    notes = []
    if any(row.is_forecast for row in plan.ranking[:most]):
        notes.append("~ is a forecast from a few of the repeated layers.")
    if most is not None and len(plan.ranking) > most:
        notes.append(f"{len(plan.ranking) - most} more fit. The HTML page lists all.")
    fastest = min(plan.ranking, key=lambda row: row.seconds)
    if fastest.job.splits > 1 and plan.job.splits == 1:
        notes.append(_faster_in_parts(plan, fastest))
    return Group(table, *map(plain, notes))


def _faster_in_parts(plan: StandardRecord, row: Ranked) -> str:
    splits = row.job.splits
    return (
        f"With micro-batches, {row.job.parallel} takes {format_seconds(row.seconds)}. To plan that, give "
        f"1/{splits} of the batch, and accumulate {splits * plan.accumulate}."
    )


def _rejected_view(rejected: dict[str, str]) -> RenderableType | None:
    alike: dict[str, list[str]] = defaultdict(list)
    for parallel, reason in rejected.items():
        alike[reason].append(parallel)
    lines = []
    for reason, names in alike.items():
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        lines.append(f"{'; '.join(names[:_MOST_NAMED])}{more}: {reason}")
    return bullets("Other layouts", lines)


def _launcher_view(plan: StandardRecord, launcher: Launcher) -> RenderableType:
    values, notes = launcher.settings(plan)
    lines = (plain(f"  {line}") for line in (launcher.lines(values) if values else ()))
    return Group(plain(launcher.title, "bold"), *lines, *map(plain, notes))
