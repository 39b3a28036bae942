"""Memory against time, in SVG."""

from collections.abc import Sequence

from torchtailor.records.checkpoint import TradeOff
from torchtailor.report.checkpoint import trade_off_points
from torchtailor.units import format_bytes, format_seconds

_WIDTH, _HEIGHT, _MARGIN = 640, 300, 50
_STYLE = """<style>
.trade { font: 12px monospace; fill: currentColor }
.trade path, .trade polyline { fill: none; stroke: #888 }
.trade .chosen { fill: #1b9e77; font-weight: bold }
</style>"""


def trade_off_svg(trade_offs: Sequence[TradeOff]) -> str:
    points = trade_off_points(trade_offs)
    if len(points) < 2:
        return ""
    most, times = max(points[0][0].peak, 1), [point.seconds for point, _ in points]
    span = (max(times) - min(times)) or 1.0
    floor, marks, line = _HEIGHT - _MARGIN, [], []
    for point, is_chosen in points:
        x = _MARGIN + (_WIDTH - 3 * _MARGIN) * point.peak / most
        y = floor - 20 - (floor - _MARGIN) * (point.seconds - min(times)) / span
        figures = f"{format_bytes(point.peak)}, {format_seconds(point.seconds)}"
        line.append(f"{x:.0f},{y:.0f}")
        marks.append(
            f'<g class="{"chosen" if is_chosen else ""}" transform="translate({x:.0f} {y:.0f})">'
            f'<circle r="4"><title>{figures}</title></circle>'
            + (f'<text x="8" y="-6">this plan: {figures}</text></g>' if is_chosen else "</g>")
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="trade" role="img" '
        f'width="{_WIDTH}" height="{_HEIGHT}">'
        f'{_STYLE}<path d="M{_MARGIN} 10V{floor}H{_WIDTH - _MARGIN}"/><polyline points="{" ".join(line)}"/>'
        f'<text x="{_MARGIN}" y="{floor + 20}">peak memory, from 0 to {format_bytes(most)}</text>'
        f'<text transform="translate({_MARGIN - 10} {floor}) rotate(-90)">'
        f"time, {format_seconds(min(times))} to {format_seconds(max(times))}</text>{''.join(marks)}</svg>"
    )
