"""The sections of a report that only a step which really ran has."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from torchtailor.records.profile import ModuleCost, ProfileRecord
from torchtailor.report.modules import FLOPS, MACS, PARAMS, SAVED, TIME, Measure, _depth_that_fits, labels
from torchtailor.report.terminal import WIDTH, columns, plain
from torchtailor.report.tree import Node, fold
from torchtailor.units import format_bytes, format_count, format_seconds, format_share

FORWARD = Measure("Forward", lambda cost: cost.seconds.forward if cost.seconds else 0, format_seconds)
BACKWARD = Measure("Backward", lambda cost: cost.seconds.backward if cost.seconds else 0, format_seconds)


def rates(profile: ProfileRecord) -> RenderableType | None:
    measured = profile.measurement
    if measured is None:
        return None
    spread = f"{format_seconds(measured.fastest)} to {format_seconds(measured.slowest)}"
    table = columns("Measured step", format_seconds(measured.seconds).rjust(9))
    table.add_column(f"{spread} over {measured.steps:,} steps" if measured.steps > 1 else "")
    if measured.samples and measured.seconds:
        table.add_row(
            "  samples/s", _samples(measured.samples / measured.seconds), f"{measured.samples:g} a step"
        )
    if measured.seconds:
        rate = profile.flops.total / measured.seconds
        table.add_row("  FLOP/s", format_count(rate))
        if profile.peak_flops:
            peak = f"of {format_count(profile.peak_flops, 'FLOP/s')}"
            table.add_row("  utilisation", format_share(rate, profile.peak_flops), peak)
    return table


def ranks(profile: ProfileRecord) -> RenderableType | None:
    measured = profile.measurement
    if measured is None or not measured.ranks:
        return None
    table = columns(
        f"World size {measured.world_size}", "Params", "MACs", "FLOPs", "Step", "FLOP/s", "Samples/s", "Peak"
    )

    def add(label: str, params: int, costs: Sequence[Any]) -> None:
        macs, flops = sum(cost.macs for cost in costs), sum(cost.flops for cost in costs)
        seconds, samples = max(cost.seconds for cost in costs), sum(cost.samples or 0 for cost in costs)
        per_second = (format_count(flops / seconds), _samples(samples / seconds)) if seconds else ("-", "-")
        peak = format_bytes(max(cost.peak for cost in costs))
        table.add_row(
            label, *map(format_count, (params, macs, flops)), format_seconds(seconds), *per_second, peak
        )

    for cost in measured.ranks:
        add(f"  rank {cost.rank}", cost.params, [cost])
    note = "All other figures are of one rank, and parameters of the whole model."
    if len(measured.ranks) < measured.world_size:
        return Group(table, Text(f"The other ranks had not profiled these steps.\n{note}", style="dim"))
    add("  whole model", profile.params, measured.ranks)
    return Group(table, Text(note, style="dim"))


def latencies(profile: ProfileRecord, depth: int | None = None) -> RenderableType | None:
    if profile.measurement is None or "" not in profile.modules:
        return None
    calls = "Calls", lambda node: f"{sum(cost.calls for cost in node.costs):,}"
    return _by_module(profile, depth, [FORWARD, BACKWARD], [calls, ("FLOP/s", _rate)])


def shares(profile: ProfileRecord, depth: int | None) -> RenderableType:
    return _by_module(profile, depth, [PARAMS, MACS, FLOPS, SAVED], [])


def top_by_depth(profile: ProfileRecord, depth: int | None, count: int) -> RenderableType | None:
    """At each depth, the classes whose modules together have the most parameters, MACs and time."""
    levels: dict[int, dict[str, list[ModuleCost]]] = defaultdict(lambda: defaultdict(list))
    for name, cost in profile.modules.items():
        levels[name.count(".") + bool(name)][cost.kind].append(cost)
    table = columns("Top modules", "by", "", "", "", left=3)
    for level in sorted(level for level in levels if depth is None or level <= depth):
        heading = f"  depth {level}"
        for measure, title in ((PARAMS, "params"), (MACS, "MACs"), (TIME, "time")):
            amounts = {kind: sum(map(measure.read, costs)) for kind, costs in levels[level].items()}
            for kind in sorted(filter(amounts.get, amounts), key=lambda kind: -amounts[kind])[:count]:
                share = format_share(amounts[kind], measure.read(profile.modules[""]))
                label = plain(f"{len(levels[level][kind])} x {kind}".removeprefix("1 x "))
                table.add_row(heading, title, label, measure.write(amounts[kind]), share)
                heading = title = ""
    return table if table.row_count else None


def beside_estimate(measured: ProfileRecord, estimated: ProfileRecord) -> RenderableType:
    rows: list[tuple[str, Callable[[Any], float], Callable[[float], str]]] = [
        ("MACs", lambda profile: profile.macs.total, format_count),
        ("FLOPs", lambda profile: profile.flops.total, format_count),
        ("Time", lambda profile: profile.seconds.total if profile.seconds else 0, format_seconds),
        ("Peak memory", lambda profile: profile.memory.peak, format_bytes),
        ("Saved", lambda profile: profile.memory.saved, format_bytes),
    ]
    table = columns("", "Estimated", "Measured", "Estimate's error")
    for label, read, write in rows:
        guess, truth = read(estimated), read(measured)
        if truth:
            table.add_row(
                label, write(guess), write(truth), f"{guess / truth - 1:+.1%}" if guess != truth else "none"
            )
    return table


def _by_module(
    profile: ProfileRecord,
    depth: int | None,
    measures: list[Measure],
    others: list[tuple[str, Callable[[Node], str]]],
) -> RenderableType:
    """Each of `measures` stands with its share."""
    root = fold(profile.modules)
    paths = list(root.walk(_depth_that_fits(root) if depth is None else depth))
    measures = [measure for measure in measures if measure.of(root)]
    headers = [
        *(text for measure in measures for text in (measure.header, "")),
        *(name for name, _ in others),
    ]
    rows = [
        [
            *(text for each in measures for text in _with_share(each, node, root)),
            *(write(node) for _, write in others),
        ]
        for *_, node in paths
    ]
    room = WIDTH - sum(2 + max(map(len, cells)) for cells in zip(headers, *rows, strict=True))
    table = columns("Module", *headers)
    for label, cells in zip(labels(paths, room), rows, strict=True):
        table.add_row(label, *cells)
    return table


def _with_share(measure: Measure, node: Node, root: Node) -> tuple[str, str]:
    amount = measure.of(node)
    return (measure.write(amount), format_share(amount, measure.of(root))) if amount else ("-", "")


def _rate(node: Node) -> str:
    return format_count(FLOPS.of(node) / TIME.of(node)) if FLOPS.of(node) and TIME.of(node) else "-"


def _samples(per_second: float) -> str:
    return format_count(per_second) if per_second >= 100 else f"{per_second:.3g}" if per_second else "-"
