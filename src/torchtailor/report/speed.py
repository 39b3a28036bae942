"""The sections of a report about predicted time: throughput, utilisation, and what bounds them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import get_args

from rich.console import Group, RenderableType

from torchtailor.records.profile import Bound, OpCost, ProfileRecord, StepSummary
from torchtailor.report.terminal import columns, plain
from torchtailor.units import format_bytes, format_count, format_seconds, format_share

_TOP_KINDS = 6
_INPUT = re.compile(r".*=(?P<first>\d{1,18})(?:x(?P<second>\d{1,18}))?(?P<rest>(?:x\d+)*):(?P<dtype>\w+)")


def speed(profile: ProfileRecord) -> RenderableType | None:
    seconds = profile.seconds.total if profile.seconds else 0
    if profile.measurement is not None or seconds <= 0:
        return None
    by_bound = _seconds_by_bound(profile.ops)
    bounds = ", ".join(f"{format_share(part, seconds)} {bound}" for bound, part in by_bound.items() if part)
    table = columns("Predicted step", format_seconds(seconds).rjust(8))
    table.add_column()
    of_one = ", for each data-parallel replica" if profile.step.parallel else ""
    for unit, amount in _items(profile.step).items():
        rate = amount / seconds
        table.add_row(
            f"  {unit}/s", format_count(rate) if rate >= 100 else f"{rate:.3g}", f"{amount:,} a step{of_one}"
        )
    rate = profile.flops.total / seconds
    if profile.peak_flops:
        of_peak = f"{format_count(rate)} of {format_count(profile.peak_flops, 'FLOP/s')}"
        table.add_row("  utilisation", format_share(rate, profile.peak_flops), of_peak)
    if bounds:
        table.add_row("  bound by", _main_bound(by_bound), bounds)
    return table


def communication(profile: ProfileRecord) -> RenderableType | None:
    if not (exchanged := profile.communication):
        return None
    table = columns("Communication", "ranks", "nodes", "count", "bytes", "time")
    for each in exchanged.traffic:
        counts = (f"{number:,}" for number in (each.ranks, each.nodes, each.count))
        table.add_row(f"  {each.kind}", *counts, format_bytes(each.nbytes), format_seconds(each.seconds))
    exposed, hidden = format_seconds(exchanged.exposed), format_seconds(exchanged.hidden)
    return Group(table, plain(f"{exposed} is exposed: the step waits. {hidden} is hidden behind other work."))


def bounds_by_kind(profile: ProfileRecord) -> RenderableType | None:
    """For the classes of module that take longest themselves: what bounds them."""
    groups: defaultdict[str, list[OpCost]] = defaultdict(list)
    for op in profile.ops:
        if op.bound and op.module in profile.modules:
            groups["optimizer" if op.phase == "optimizer" else profile.modules[op.module].kind].append(op)
    times = {kind: _seconds_by_bound(ops) for kind, ops in groups.items()}
    totals = {kind: sum(by_bound.values()) for kind, by_bound in times.items()}
    if len(totals) < 2:
        return None
    table = columns("Time by class, children apart", "", "")
    table.add_column("bound by")
    for kind in sorted(filter(totals.get, totals), key=lambda kind: -totals[kind])[:_TOP_KINDS]:
        share = format_share(totals[kind], sum(totals.values()))
        table.add_row(plain(f"  {kind}"), format_seconds(totals[kind]), share, _main_bound(times[kind]))
    return table


def _seconds_by_bound(ops: Iterable[OpCost]) -> dict[str, float]:
    seconds = dict.fromkeys(get_args(Bound), 0.0)
    for op in ops:
        if op.bound:
            seconds[op.bound] += op.seconds or 0.0
    return seconds


def _main_bound(seconds: dict[str, float]) -> str:
    return max(seconds, key=seconds.__getitem__)


def _items(step: StepSummary) -> dict[str, int]:
    """Samples lie along the first input's first dimension. A matrix of ids also holds tokens."""
    shape = _INPUT.fullmatch(step.inputs[0]) if step.inputs else None
    if shape is None:
        return {}
    samples = int(shape["first"]) * step.accumulate
    are_ids = shape["second"] and not shape["rest"] and shape["dtype"] in ("int32", "int64")
    return {"samples": samples, **({"tokens": samples * int(shape["second"])} if are_ids else {})}
