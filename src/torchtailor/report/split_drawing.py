"""A split as a graph in SVG: the parts in the order in which they run, and the tensors between them."""

import html
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from torchtailor.records.split import Part
from torchtailor.report.split import describe_ops, op_count
from torchtailor.report.terminal import printable
from torchtailor.units import format_bytes, format_count

_BOX_WIDTH, _BOX_HEIGHT, _ROW_HEIGHT, _WIDTH = 430, 62, 96, 760
_STYLE = """<style>
.split { font: 12px monospace; fill: currentColor }
.split rect { fill: #8882; stroke: #888 }
.split .accelerated rect { fill: #1b9e7733; stroke: #1b9e77 }
.split .flow { fill: none; stroke: #888; marker-end: url(#arrow) }
</style>
<marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="8" markerHeight="8" orient="auto">
<path d="M0 0L8 4L0 8z" fill="#888"/></marker>"""


def split_svg(parts: Sequence[Part]) -> str:
    shapes = "\n".join((*(_box(row, part) for row, part in enumerate(parts)), *_arrows(parts)))
    size = f'width="{_WIDTH}" height="{max(len(parts) - 1, 0) * _ROW_HEIGHT + _BOX_HEIGHT + 2}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" class="split" role="img" {size}>{_STYLE}\n{shapes}</svg>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _box(row: int, part: Part) -> str:
    side, flops = "accelerated" if part.accelerated else "cpu", format_count(part.flops, "FLOPs")
    ops = f"{op_count(part):,} op{'s' * (op_count(part) != 1)}"
    figures = f"{ops}, {flops}, {format_bytes(part.weight_bytes)} of weights"
    lines = (part.name, figures, textwrap.shorten(describe_ops(part), 56, placeholder=" ..."))
    texts = "".join(f'<text x="10" y="{18 + 17 * n}">{_escaped(line)}</text>' for n, line in enumerate(lines))
    return (
        f'<g class="{side}" transform="translate(1 {1 + row * _ROW_HEIGHT})">'
        f"<title>{_escaped(describe_ops(part))}</title>"
        f'<rect width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="6"/>{texts}</g>'
    )


def _arrows(parts: Sequence[Part]) -> Iterator[str]:
    """Straight down to the next part, and round the side to later ones."""
    makers: dict[str, int] = {}
    flows: Counter[tuple[int, int]] = Counter()
    for row, part in enumerate(parts):
        for tensor in part.inputs:
            if tensor.node in makers:
                flows[makers[tensor.node], row] += tensor.nbytes
        makers |= {tensor.node: row for tensor in part.outputs}  # Pieces repeat each other's names.
    for (start, end), size in flows.items():
        top, bottom = 1 + start * _ROW_HEIGHT + _BOX_HEIGHT, 1 + end * _ROW_HEIGHT
        if end == start + 1:
            path, label_x = f"M60 {top}V{bottom}", 70
        else:
            edge, bulge = _BOX_WIDTH + 1, min(30 * (end - start), 300)
            leaves, enters = top - 15, bottom + 15
            path = f"M{edge} {leaves}C{edge + bulge} {leaves} {edge + bulge} {enters} {edge} {enters}"
            label_x = edge + bulge * 3 // 4 + 6
        yield f'<path class="flow" d="{path}"/>'
        yield f'<text x="{label_x}" y="{(top + bottom) // 2 + 4}">{format_bytes(size)}</text>'
