"""Two profiles side by side."""

from collections.abc import Callable

from rich.console import Group, RenderableType

from torchtailor.records.profile import ProfileRecord
from torchtailor.report.modules import FLOPS, PARAMS, SAVED, TIME, Measure
from torchtailor.report.sections import MEMORY_KINDS, describe_step
from torchtailor.report.terminal import bullets, columns, plain, stack
from torchtailor.report.tree import any_layer
from torchtailor.units import format_bytes, format_count, format_seconds

_TOP_ROWS = 5
Row = tuple[str, float | None, float | None, Callable[[float], str]]


def diff_view(a: ProfileRecord, b: ProfileRecord) -> RenderableType:
    return stack(
        [
            plain(_ratios(a, b), "bold"),
            bullets("Uncounted in A", a.uncounted, "yellow"),
            bullets("Uncounted in B", b.uncounted, "yellow"),
            bullets("Assumed only in A", (each for each in a.assumptions if each not in b.assumptions)),
            bullets("Assumed only in B", (each for each in b.assumptions if each not in a.assumptions)),
            Group(_heading("A", a), _heading("B", b)),
            _table("", _totals(a, b)),
            *(_changed_modules(measure, a, b) for measure in (PARAMS, FLOPS, TIME, SAVED)),
        ]
    )


def _ratios(a: ProfileRecord, b: ProfileRecord) -> str:
    amounts = {"peak memory": (a.memory.peak, b.memory.peak), "FLOPs": (a.flops.total, b.flops.total)}
    times = {"time": (a.seconds.total, b.seconds.total)} if a.seconds and b.seconds else {}
    ratios = [f"{new / old:.2f}x the {what}" for what, (old, new) in (amounts | times).items() if old]
    return f"Beside A, B takes {', '.join(ratios)}." if ratios else "A costs nothing."


def _heading(label: str, profile: ProfileRecord) -> RenderableType:
    step, how = profile.step, "measured" if profile.measurement else "estimated"
    grid = columns("", "", left=2)
    grid.add_row(label, plain(f"{step.model}: {describe_step(step)}, {how}", "bold"))
    grid.add_row("", plain(", ".join(step.inputs)))
    return grid


def _totals(a: ProfileRecord, b: ProfileRecord) -> list[Row]:
    kinds = ((f"  {kind}", kind) for kind in MEMORY_KINDS)
    sizes = (("Peak memory", "peak"), *kinds, ("Saved for backward", "saved"), ("Reserved", "reserved"))
    return [
        ("Parameters", a.params, b.params, format_count),
        ("MACs", a.macs.total, b.macs.total, format_count),
        ("FLOPs", a.flops.total, b.flops.total, format_count),
        (
            "Time",
            a.seconds.total if a.seconds else None,
            b.seconds.total if b.seconds else None,
            format_seconds,
        ),
        *(
            (label, getattr(a.memory, field), getattr(b.memory, field), format_bytes)
            for label, field in sizes
        ),
    ]


def _table(title: str, rows: list[Row]) -> RenderableType:
    table = columns(title or " ", "A", "B", "change", "B/A")
    for label, old, new, write in rows:
        if old is None or new is None:
            if old or new:
                table.add_row(
                    plain(label), *("-" if amount is None else write(amount) for amount in (old, new))
                )
        elif old or new:
            change = f"{'+' if new > old else '-'}{write(abs(new - old))}" if new != old else "same"
            table.add_row(plain(label), write(old), write(new), change, f"{new / old:.2f}x" if old else "")
    return table


def _changed_modules(measure: Measure, a: ProfileRecord, b: ProfileRecord) -> RenderableType | None:
    old, new = _own_amounts(measure, a), _own_amounts(measure, b)
    changes = {name: abs(new.get(name, 0) - old.get(name, 0)) for name in old | new}
    # Subtracting children from a parent's time leaves rounding errors, which are no change.
    noise = 1e-9 * sum(old.values()) if measure is TIME else 0
    names = sorted((name for name in changes if changes[name] > noise), key=lambda name: -changes[name])
    rows: list[Row] = [
        (f"  {name or 'the model itself'}", old.get(name, 0), new.get(name, 0), measure.write)
        for name in names[:_TOP_ROWS]
    ]
    return _table(f"{measure.header}, children apart", rows) if rows else None


def _own_amounts(measure: Measure, profile: ProfileRecord) -> dict[str, float]:
    """Summed over layers, so that models of different depth line up."""
    own = {name: measure.read(cost) for name, cost in profile.modules.items()}
    for name, cost in profile.modules.items():
        if name and (parent := name.rpartition(".")[0]) in own:
            own[parent] -= measure.read(cost)
    amounts: dict[str, float] = {}
    for name, amount in own.items():
        amounts[any_layer(name)] = amounts.get(any_layer(name), 0) + max(amount, 0)
    return amounts
