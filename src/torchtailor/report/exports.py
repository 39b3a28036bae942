"""A profile for other tools: CSV for spreadsheets, and a Chrome trace for Perfetto."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from torchtailor.records.profile import OpCost, Phase, Phases, ProfileRecord, Shape
from torchtailor.report.terminal import printable
from torchtailor.report.tree import MAX_DEPTH
from torchtailor.units import format_shape

_PHASES = get_args(Phase)
_FORMULA_STARTS = ("=", "+", "-", "@")


def modules_csv(profile: ProfileRecord) -> str:
    by_phase = [f"{amount}_{phase}" for amount in ("macs", "flops", "seconds") for phase in _PHASES]
    header = ["module", "class", "params", "calls", *by_phase, "saved_bytes", "output_shapes"]
    rows = (
        [
            *(name, cost.kind, cost.params, cost.calls),
            *(*_each(cost.macs), *_each(cost.flops), *_each(cost.seconds)),
            *(cost.saved, _shapes(cost.output_shapes)),
        ]
        for name, cost in profile.modules.items()
    )
    return _csv(header, rows)


def ops_csv(profile: ProfileRecord) -> str:
    header = ["op", "module", "phase", "input_shapes", "output_shapes", "dtype"]
    rows = (
        [
            *(op.name, op.module, op.phase, _shapes(op.input_shapes), _shapes(op.output_shapes), op.dtype),
            *(op.macs, op.flops, op.seconds, op.live),
        ]
        for op in profile.ops
    )
    return _csv([*header, "macs", "flops", "seconds", "live_bytes"], rows)


def _each(amounts: Phases[Any] | None) -> list[Any]:
    return [amounts and getattr(amounts, phase) for phase in _PHASES]


def _shapes(shapes: Iterable[Shape]) -> str:
    return " ".join(f"[{format_shape(shape)}]" for shape in shapes)


def _csv(header: list[str], rows: Iterable[list[Any]]) -> str:
    buffer = io.StringIO()
    # Text is quoted, so that a spreadsheet which splits at semicolons cannot start a cell inside a name.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(header)
    writer.writerows([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    text = buffer.getvalue()
    return text if text.isascii() else f"\N{BYTE ORDER MARK}{text}"  # else Excel guesses the encoding


def _inert(text: str) -> str:
    """A spreadsheet takes what follows an apostrophe as text, and never as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def chrome_trace(profile: ProfileRecord) -> str:
    """Ops end to end, inside a span for each phase and module, beside a counter of live bytes."""
    name = {"name": "process_name", "ph": "M", "args": {"name": printable(profile.step.model)}}
    events = [{**event, "pid": 1, "tid": 1} for event in (name, *_events(profile.ops))]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":"))


def _events(ops: Iterable[OpCost]) -> Iterator[dict[str, Any]]:
    # Whole nanoseconds, since rounding errors would make neighbours overlap.
    now, live = 0, None
    spans: list[str] = []
    for op in ops:
        parts = op.module.split(".", MAX_DEPTH) if op.module else []
        wanted = [op.phase, *(".".join(parts[: depth + 1]) for depth in range(len(parts)))]
        yield from _change_spans(spans, wanted, now)
        if op.live != live:
            live = op.live
            yield {"name": "memory", "ph": "C", "ts": now / 1e3, "args": {"bytes": live}}
        details = {
            "inputs": _shapes(op.input_shapes),
            "outputs": _shapes(op.output_shapes),
            "flops": op.flops,
        }
        yield {"name": printable(op.name), "cat": "op", "ph": "B", "ts": now / 1e3, "args": details}
        now += max(round((op.seconds or 0) * 1e9), 1)
        yield {"ph": "E", "ts": now / 1e3}
    yield from _change_spans(spans, [], now)


def _change_spans(spans: list[str], wanted: list[str], now: int) -> Iterator[dict[str, Any]]:
    while spans != wanted[: len(spans)]:
        spans.pop()
        yield {"ph": "E", "ts": now / 1e3}
    for name in wanted[len(spans) :]:
        spans.append(name)
        yield {"name": printable(name), "cat": "module", "ph": "B", "ts": now / 1e3}
