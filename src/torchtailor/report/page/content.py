"""What the page shows, as plain data."""

import html
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchtailor.records.profile import ProfileRecord
from torchtailor.report.modules import FLOPS, MACS, PARAMS, SAVED, TIME
from torchtailor.report.terminal import printable
from torchtailor.report.tree import MAX_DEPTH, fold
from torchtailor.units import format_bytes, format_count, format_seconds, format_shape, format_share

_UNITS = {"TiB": 1 << 40, "GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "bytes": 1}
_MOST_HEADROOM = 1.5
_COLUMNS = (PARAMS, MACS, FLOPS, TIME, SAVED)
_HEADLINE: dict[str, tuple[Callable[[ProfileRecord], float | None], Callable[[float], str]]] = {
    "Peak memory": (lambda profile: profile.memory.peak, format_bytes),
    "Reserved": (lambda profile: profile.memory.reserved, format_bytes),
    "Saved for backward": (lambda profile: profile.memory.saved, format_bytes),
    "Time": (lambda profile: profile.seconds.total if profile.seconds else None, format_seconds),
    "FLOPs": (lambda profile: profile.flops.total, format_count),
    "MACs": (lambda profile: profile.macs.total, format_count),
    "Parameters": (lambda profile: profile.params, format_count),
}


class Cell(NamedTuple):
    text: str
    order: float | None = None
    """What a figure sorts by."""


class _Limit(NamedTuple):
    nbytes: int
    label: str


def _chart_text(text: str) -> str:
    """Plotly reads tags in its labels."""
    return html.escape(printable(text), quote=False)


def headline(profiles: Sequence[ProfileRecord]) -> dict[str, list[str]]:
    """Each total; for a plan that changes it, before and after."""
    totals = {}
    for label, (read, write) in _HEADLINE.items():
        amounts = [read(profile) or 0 for profile in profiles]
        if any(amounts):
            totals[label] = list(dict.fromkeys(map(write, amounts)))
    return totals


def memory_chart(profiles: dict[str, ProfileRecord], budget: int | None) -> dict[str, Any]:
    highest = max(max(profile.memory.peak, profile.memory.offloaded) for profile in profiles.values())
    unit = next((name for name, size in _UNITS.items() if highest >= size), "bytes")
    limit = _limit(list(profiles.values()), budget)
    # A limit far above the peak would flatten the chart, so it is only named.
    is_drawn = limit is not None and limit.nbytes <= _MOST_HEADROOM * highest
    return {
        "unit": unit,
        "scale": _UNITS[unit],
        "highest": max(highest, limit.nbytes) if limit and is_drawn else highest,
        "limit": limit and {"bytes": limit.nbytes if is_drawn else None, "label": limit.label},
        "steps": [_memory_over_step(profile) for profile in profiles.values()],
    }


def _limit(profiles: Sequence[ProfileRecord], budget: int | None) -> _Limit | None:
    """The budget, or for a lone profile what its GPU holds."""
    if budget is not None:
        return _Limit(budget, f"budget {format_bytes(budget)}")
    profile, *others = profiles
    if others or profile.capacity is None:
        return None
    room = profile.capacity.total - profile.capacity.context
    return _Limit(room, f"{_chart_text(profile.step.device)} holds {format_bytes(room)}")


def _memory_over_step(profile: ProfileRecord) -> dict[str, Any]:
    ops, timeline = profile.ops, profile.timeline
    if timeline and all(0 <= index < len(ops) for index in timeline.ops):
        shown, by_kind = timeline.ops, timeline.by_kind
    else:
        shown, by_kind = tuple(range(len(ops))), {"all": tuple(op.live for op in ops)}
    starts: dict[str, int] = {}
    for index, op in enumerate(ops):
        starts.setdefault(op.phase, index)
    peak = max(range(len(ops)), key=lambda index: ops[index].live, default=0)
    places = (f"{ops[index].name}{ops[index].module and f' in {ops[index].module}'}" for index in shown)
    return {
        "ops": shown,
        "places": list(map(_chart_text, places)),
        "kinds": [[_chart_text(kind), levels] for kind, levels in by_kind.items()],
        "offloaded": timeline.offloaded if timeline and shown is timeline.ops else (),
        "phases": list(starts.items()),
        "peak": {
            "op": peak,
            "bytes": profile.memory.peak,
            "label": f"peak {format_bytes(profile.memory.peak)}",
        },
    }


def icicle(profile: ProfileRecord) -> dict[str, Any]:
    paths = list(fold(profile.modules).walk(MAX_DEPTH + 1)) if "" in profile.modules else []
    rows = {id(path[-1]): str(row) for row, path in enumerate(paths)}
    nodes = [path[-1] for path in paths]
    measures = {"FLOPs": FLOPS, "Saved memory": SAVED, "Time": TIME, "Parameters": PARAMS}
    return {
        "ids": list(rows.values()),
        "parents": [rows[id(path[-2])] if len(path) > 1 else "" for path in paths],
        "labels": [_chart_text(node.label or node.costs[0].kind) for node in nodes],
        "levels": max(map(len, paths), default=0),
        "measures": [
            {
                "title": title,
                "own": list(map(measure.own, nodes)),
                "texts": [measure.write(measure.of(node)) for node in nodes],
            }
            for title, measure in measures.items()
            if nodes and measure.of(nodes[0])
        ],
    }


def peak_rows(profile: ProfileRecord) -> list[list[Cell]]:
    return [
        [
            Cell(format_bytes(held.nbytes), held.nbytes),
            Cell(format_share(held.nbytes, profile.memory.peak), held.nbytes),
            Cell(held.kind),
            Cell(held.module or ("the model itself" if held.op else "")),
            Cell(held.op),
            Cell(format_shape(held.shape) if held.shape is not None else "scratch" if held.op else ""),
            Cell(f"{held.count:,}", held.count),
        ]
        for held in profile.at_peak
    ]


def module_rows(profile: ProfileRecord) -> list[list[Cell]]:
    rows = []
    for name, cost in profile.modules.items():
        amounts = ((measure, measure.read(cost)) for measure in _COLUMNS)
        figures = (Cell(measure.write(amount) if amount else "-", amount) for measure, amount in amounts)
        calls = Cell(f"{cost.calls:,}", cost.calls)
        rows.append([Cell(name or "the model"), *figures, calls, Cell(cost.kind)])
    return rows
