"""Memory against time, in SVG."""

from collections.abc import Iterator, Sequence

from torchtailor.records.checkpoint import TradeOff
from torchtailor.report.checkpoint import trade_off_points
from torchtailor.units import format_bytes, format_seconds

_WIDTH, _HEIGHT = 560, 320
_LEFT, _RIGHT, _TOP, _FLOOR = 70, 520, 50, 270
_TICKS = (0, 0.25, 0.5, 0.75, 1)
_STYLE = """<style>
.trade { font: 13px system-ui, sans-serif; fill: currentColor; height: auto; max-width: 100% }
.trade path { stroke: #8884 }
.trade polyline { fill: none; stroke: #0072b2; stroke-width: 2 }
.trade circle { fill: #0072b2 }
.trade .chosen, .trade .chosen circle { fill: #d55e00; font-weight: bold }
</style>"""


def trade_off_svg(trade_offs: Sequence[TradeOff]) -> str:
    points = trade_off_points(trade_offs)
    if len(points) < 2:
        return ""
    most, longest = max(points[0][0].peak, 1), max(point.seconds for point, _ in points) or 1.0
    marks, line = [], []
    for point, is_chosen in points:
        x, y = _across(point.peak / most), _up(point.seconds / longest)
        figures = f"{format_bytes(point.peak)}, {format_seconds(point.seconds)}"
        # The curve falls to the right, so there is room below it on the left, and above it on the right.
        place = 'y="22" text-anchor="end"' if point.peak > most / 2 else 'x="4" y="-12"'
        label = f"<text {place}>this plan: {figures}</text>" if is_chosen else ""
        line.append(f"{x},{y}")
        marks.append(
            f'<g class="{"chosen" if is_chosen else ""}" transform="translate({x} {y})">'
            f'<circle r="5"><title>{figures}</title></circle>{label}</g>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="trade" role="img" width="{_WIDTH}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}">{_STYLE}'
        '<text y="16" font-weight="bold">Time of a step under other budgets, as forecast</text>'
        f'{"".join(_axes(most, longest))}<polyline points="{" ".join(line)}"/>{"".join(marks)}</svg>'
    )


def _axes(most: int, longest: float) -> Iterator[str]:
    for share in _TICKS:
        x, y = _across(share), _up(share)
        yield f'<path d="M{_LEFT} {y}H{_RIGHT}"/>'
        seconds = format_seconds(share * longest)
        yield f'<text x="{_LEFT - 10}" y="{y}" dy="4" text-anchor="end">{seconds}</text>'
        yield f'<text x="{x}" y="{_FLOOR + 20}" text-anchor="middle">{format_bytes(share * most)}</text>'
    yield f'<text x="{_across(0.5)}" y="{_FLOOR + 42}" text-anchor="middle">peak memory</text>'


def _across(share: float) -> str:
    return f"{_LEFT + share * (_RIGHT - _LEFT):.0f}"


def _up(share: float) -> str:
    return f"{_FLOOR - share * (_FLOOR - _TOP):.0f}"
