"""The sections of a report that go by module."""

import dataclasses
from collections.abc import Callable, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from torchtailor.records.profile import ModuleCost, ProfileRecord
from torchtailor.report.terminal import WIDTH, columns, plain
from torchtailor.report.tree import MAX_DEPTH, Node, check_depth, fold
from torchtailor.units import format_bytes, format_count, format_seconds, format_share

_PAGE_ROWS = 32
_TOP_ROWS = 5


@dataclasses.dataclass(frozen=True)
class Measure:
    """A column of figures."""

    header: str
    read: Callable[[ModuleCost], float]
    write: Callable[[float], str]

    def of(self, node: Node) -> float:
        return sum(map(self.read, node.costs))

    def own(self, node: Node) -> float:
        """What the node's children do not account for."""
        return max(self.of(node) - sum(map(self.of, node.children)), 0)


PARAMS = Measure("Params", lambda cost: cost.params, format_count)
MACS = Measure("MACs", lambda cost: cost.macs.total, format_count)
FLOPS = Measure("FLOPs", lambda cost: cost.flops.total, format_count)
TIME = Measure("Time", lambda cost: cost.seconds.total if cost.seconds else 0, format_seconds)
SAVED = Measure("Saved", lambda cost: cost.saved, format_bytes)


def module_tree(profile: ProfileRecord, depth: int | None = None) -> RenderableType | None:
    check_depth(depth)
    if "" not in profile.modules:
        return None
    root = fold(profile.modules)
    shown = _depth_that_fits(root) if depth is None else depth
    paths = list(root.walk(shown))
    measures = [PARAMS, MACS, FLOPS, *(measure for measure in (TIME, SAVED) if measure.of(root))]
    headers = [measure.header for measure in measures]
    table = columns("Module", *headers[:3], "share", *headers[3:])
    rows = [[_cell(measure, measure.of(path[-1])) for measure in measures] for path in paths]
    room = (
        WIDTH - len("  share") - sum(2 + max(map(len, cells)) for cells in zip(headers, *rows, strict=True))
    )
    for path, label, cells in zip(paths, labels(paths, room), rows, strict=True):
        share = _share(FLOPS.of(path[-1]), FLOPS.of(root))
        table.add_row(label, *cells[:3], share, *cells[3:])
    notes = []
    if any(path[-1].repeats > 1 for path in paths):
        notes.append("A range of layers, and each row under it, shows the sum over the range.")
    if any(len(path) > shown and path[-1].children for path in paths):
        notes.append(f"Modules below depth {shown} are included in their parents.")
    return Group(table, *(Text(note, style="dim") for note in notes))


def top_modules(profile: ProfileRecord) -> RenderableType | None:
    """The modules that cost most themselves, without their children."""
    if "" not in profile.modules or len(profile.modules) < 3:
        return None
    root = fold(profile.modules)
    paths = list(root.walk(MAX_DEPTH + 1))
    measures = [measure for measure in (TIME if TIME.of(root) else FLOPS, SAVED) if measure.of(root)]
    if not measures:
        return None
    table = columns("", "", "")
    for measure in measures:
        table.add_row(Text(f"Top modules by {_TOP_TITLES[measure]}, children apart", style="bold"))
        for path in sorted(paths, key=lambda path: -measure.own(path[-1]))[:_TOP_ROWS]:
            if own := measure.own(path[-1]):
                name = ".".join(node.label for node in path[1:]) or f"{root.costs[0].kind} itself"
                table.add_row(plain(f"  {name}"), measure.write(own), format_share(own, measure.of(root)))
    return table


_TOP_TITLES = {FLOPS: "FLOPs", TIME: "time", SAVED: "saved bytes"}


def _depth_that_fits(root: Node) -> int:
    levels = sorted(len(path) - 1 for path in root.walk(MAX_DEPTH + 1))
    return levels[-1] if len(levels) <= _PAGE_ROWS else max(levels[_PAGE_ROWS] - 1, 1)


def _cell(measure: Measure, amount: float) -> str:
    return measure.write(amount) if amount else "-"


def _share(part: float, whole: float) -> str:
    return format_share(part, whole) if part else "-"


def labels(paths: Sequence[Sequence[Node]], room: int) -> list[Text]:
    """Levels are two columns apart, or one where that keeps a name from breaking."""
    is_roomy = all(2 * len(path) - 2 + len(path[-1].label) <= room for path in paths)
    return [_label(path, room, 2 if is_roomy else 1) for path in paths]


def _label(path: Sequence[Node], room: int, indent: int) -> Text:
    """The node's name, and its class where there is room."""
    node = path[-1]
    kind = node.costs[0].kind
    if len(path) == 1:
        return plain(kind)
    label = plain(" " * min(indent * (len(path) - 1), room // 2) + node.label)
    count = f"{node.repeats} x " if node.repeats > 1 else ""
    for note in (plain(f" ({count}{kind})", "dim"), plain(count and f" (x{node.repeats})", "dim")):
        if label.cell_len + note.cell_len <= room:
            return label + note
    return label
