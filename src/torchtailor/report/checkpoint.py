"""A checkpoint plan in words: what is recomputed, and what other budgets would cost."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType

from torchtailor.records.budget import Terms
from torchtailor.records.checkpoint import CheckpointRecord, Kept, Recomputation, TradeOff
from torchtailor.records.plan import PlanRecord
from torchtailor.report.plan import SLOW, before_and_after, plan_heading, plan_lead, slowdown
from torchtailor.report.terminal import Dotted, bullets, columns, plain, stack
from torchtailor.units import format_bytes, format_seconds

_INDEX = re.compile(r"(?:(?<=\.)|^)\d{1,9}(?=\.|$)", re.ASCII)
_BAR = 24
_MOST_SPELT_OUT = 4
_WORTH_NAMING = 0.05
# Ops that are all there is to their module, so that its name says enough.
_WHOLE_LAYERS = {"mm", "addmm", "convolution"}


def checkpoint_view(plan: CheckpointRecord) -> RenderableType:
    nothing = plain(f"Nothing is recomputed: {why_unchanged(plan)}.")
    return stack(
        [
            plan_lead(plan, plan.terms),
            plan_heading(plan, "checkpoint plan"),
            budget_summary(plan, plan.terms),
            recomputation_view(plan.recomputation) or nothing,
            trade_off_view(plan.trade_offs),
        ]
    )


def why_unchanged(plan: CheckpointRecord) -> str:
    return "it would not lower the peak" if plan.terms.lowest else "the step fits as it is"


def budget_summary(plan: PlanRecord, terms: Terms) -> RenderableType:
    least = ", the least that a plan reaches" if terms.lowest else ""
    if terms.lowest and slowdown(plan) >= SLOW:
        least += f", at {slowdown(plan):.1f} times the time. A larger one may be much faster"
    return Group(plain(f"Budget  {format_bytes(terms.budget)}{least}"), before_and_after(plan))


def recomputation_view(recomputation: Recomputation) -> RenderableType | None:
    table = columns("Recomputed in backward", "keeps, besides its inputs", "bytes", left=2)
    alike: dict[tuple[str, int], list[str]] = defaultdict(list)
    for block in recomputation.blocks:
        how = [_describe(block.keep)]
        how += [f"in {len(block.cuts) + 1} pieces"] if block.cuts else []
        how += ["also for the second derivative"] if block.second_order else []
        alike["; ".join(how), sum(kept.nbytes for kept in block.keep)].append(block.module)
    for (kept, size), modules in alike.items():
        for names in fold_names(modules):
            table.add_row(Dotted(names or "the whole model"), plain(kept), format_bytes(size) if size else "")
    runs = (", ".join(fold_names(segment)) for segment in recomputation.segments)
    segments = bullets("Recomputed as one segment, which keeps only its first input", runs)
    off = (
        plain("The model's own gradient checkpointing is switched off.")
        if recomputation.replaces_own
        else None
    )
    return stack([table if table.row_count else None, segments, off]) if alike or segments or off else None


def _describe(keep: Sequence[Kept]) -> str:
    """Statistics and other small results go unnamed, beside large ones."""
    names, largest = [], max((kept.nbytes for kept in keep), default=0)
    for kept in (kept for kept in keep if kept.nbytes > _WORTH_NAMING * largest):
        op = kept.label.partition("#")[0]
        is_whole = kept.module and op in _WHOLE_LAYERS
        names.append(kept.module if is_whole else f"{op} in {kept.module}" if kept.module else op)
    return ", ".join(dict.fromkeys(names)) or "nothing"


def fold_names(names: Iterable[str]) -> list[str]:
    """`layers.0.mlp`, `layers.1.mlp` and `layers.2.mlp` as `layers.0-2.mlp`."""
    indices: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in names:
        if match := _INDEX.search(name):
            indices[name[: match.start()], name[match.end() :]].append(int(match[0]))
        else:
            indices[name, ""] = []
    return [f"{start}{_ranges(numbers)}{end}" for (start, end), numbers in indices.items()]


def _ranges(numbers: list[int]) -> str:
    numbers = sorted(numbers)
    strides = {second - first for first, second in itertools.pairwise(numbers)}
    if len(numbers) > _MOST_SPELT_OUT and len(strides) == 1 and strides != {1}:
        return f"{numbers[0]},{numbers[1]},..,{numbers[-1]}"
    runs = itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def trade_off_points(trade_offs: Sequence[TradeOff]) -> list[tuple[TradeOff, bool]]:
    """From the most memory to the least, each with whether it is this plan, which is the first given."""
    points = [(point, index == 0) for index, point in enumerate(trade_offs)]
    return sorted(points, key=lambda pair: -pair[0].peak)


def trade_off_view(trade_offs: Sequence[TradeOff]) -> RenderableType | None:
    points = trade_off_points(trade_offs)
    if len(points) < 2:
        return None
    whole = points[0][0]
    table = columns("Other budgets, as forecast", "peak", "time", "ratio", "")
    for point, is_chosen in points:
        bar = "#" * max(round(_BAR * point.peak / max(whole.peak, 1)), 1)
        ratio = f"{point.seconds / whole.seconds:.2f}x" if whole.seconds else ""
        figures = format_bytes(point.peak), format_seconds(point.seconds), ratio
        table.add_row(bar, *figures, "this plan" if is_chosen else "", style="bold" if is_chosen else "")
    return table
