"""The report of a split: its parts, and why ops stay on the CPU."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Group, RenderableType

from torchtailor.records.split import LeftBehind, Part, SplitRecord
from torchtailor.report.plan import plan_heading
from torchtailor.report.terminal import bullets, columns, plain, stack
from torchtailor.report.verdict import uncounted_view
from torchtailor.units import format_bytes, format_count, format_seconds, format_share

_MOST_ROWS = 40
_MOST_NAMED = 3
_MOST_PIECES = 8


def split_view(plan: SplitRecord, *, whole: bool = False) -> RenderableType:
    """Unless `whole`, long lists are cut short."""
    rows = None if whole else _MOST_ROWS
    return stack(
        [
            _summary(plan),
            bullets("Assumptions", plan.before.assumptions),
            uncounted_view(plan.after),
            plan_heading(plan, "split"),
            _parts(plan.parts, rows) if plan.parts else None,
            bullets("Ops in the accelerator's parts", _shortened(_contents(plan.parts), rows)),
            bullets("Left on the CPU", _shortened(_reasons(plan.left_behind), rows)),
        ]
    )


def op_count(part: Part) -> int:
    return sum(part.ops.values())


def _summary(plan: SplitRecord) -> RenderableType:
    if not plan.parts:
        return plain("The graph has no ops, so there are no parts.")
    offloaded = [part for part in plan.parts if part.accelerated]
    target = " with ".join(filter(None, (plan.device, None if plan.backend == "callable" else plan.backend)))
    flops = format_share(*_flops(plan))
    lines = [
        f"Parts: {len(offloaded)} on the accelerator{target and f' ({target})'}, "
        f"{len(plan.parts) - len(offloaded)} on the CPU.",
        f"The accelerator has {sum(map(op_count, offloaded)):,} of {sum(map(op_count, plan.parts)):,} ops "
        f"and {flops} of the FLOPs; {format_bytes(sum(p.bytes_in + p.bytes_out for p in offloaded))} "
        "cross per call.",
    ]
    if plan.pieces:
        names = list(dict.fromkeys(piece.module for piece in plan.pieces))
        more = f" and {len(names) - _MOST_PIECES} more" if len(names) > _MOST_PIECES else ""
        lines.append(
            f"The model does not export whole. The parts belong to {', '.join(names[:_MOST_PIECES])}{more}. "
            "The rest stays Python on the CPU, and is not among the ops and bytes counted here."
        )
    elif plan.device and plan.before.seconds:
        lines.append(
            f"Predicted time: {format_seconds(sum(part.seconds for part in plan.parts))} with transfers, "
            f"against {format_seconds(plan.before.seconds.total)} unsplit."
        )
    return Group(*map(plain, lines))


def _flops(plan: SplitRecord) -> tuple[int, int]:
    """Return the accelerator's FLOPs, and all. A piece counts for each time that its module is called."""
    if not plan.pieces:
        return sum(p.flops for p in plan.parts if p.accelerated), sum(p.flops for p in plan.parts)
    owners = {name: piece.module for piece in plan.pieces for name in piece.parts}
    taken, traced = Counter[str](), Counter[str]()
    for part in plan.parts:
        taken[owners[part.name]] += part.flops * part.accelerated
        traced[owners[part.name]] += part.flops
    rows, total = plan.before.modules, plan.before.flops.total
    shares = (
        rows[name].flops.total * taken[name] // flops
        for name, flops in traced.items()
        if flops and name in rows
    )
    return min(sum(shares), total), total


def _parts(parts: Sequence[Part], rows: int | None) -> RenderableType:
    table = columns("Part", "ops", "FLOPs", "weights", "in", "out", "memory")
    for part in parts[:rows]:
        sizes = map(format_bytes, (part.weight_bytes, part.bytes_in, part.bytes_out, part.memory))
        name = plain(part.name, "cyan" if part.accelerated else "")
        table.add_row(name, f"{op_count(part):,}", format_count(part.flops), *sizes)
    hidden = len(parts) - len(parts[:rows])
    return Group(table, plain(f"and {hidden:,} more parts")) if hidden else table


def _contents(parts: Sequence[Part]) -> list[str]:
    return [f"{part.name}{_span(part)}: {describe_ops(part)}" for part in parts if part.accelerated]


def _span(part: Part) -> str:
    modules = " to ".join(dict.fromkeys(filter(None, part.modules)))
    return modules and f" ({modules})"


def describe_ops(part: Part) -> str:
    counts = Counter(part.ops).most_common()
    return ", ".join(
        name.removeprefix("aten.") + (f" x{count}" if count > 1 else "") for name, count in counts
    )


def _reasons(left_behind: Sequence[LeftBehind]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for op in left_behind:
        groups.setdefault((op.op, op.reason), []).append(op.module or op.node)
    lines = []
    for (name, reason), places in groups.items():
        distinct = list(dict.fromkeys(places))
        where = ", ".join(distinct[:_MOST_NAMED]) + (", ..." if len(distinct) > _MOST_NAMED else "")
        lines.append(f"{name}{f' x{len(places):,}' if len(places) > 1 else ''} ({where}): {reason}")
    return lines


def _shortened(lines: list[str], rows: int | None) -> list[str]:
    return lines if rows is None or len(lines) <= rows else [*lines[:rows], f"and {len(lines) - rows:,} more"]
