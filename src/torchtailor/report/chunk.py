"""A chunk plan, in the user's module names."""

import re
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from torchtailor.records.chunk import ChunkRecord, Region, Rewrite
from torchtailor.report.plan import before_and_after, plan_heading
from torchtailor.report.terminal import bullets, columns, plain, printable, stack
from torchtailor.units import format_bytes, format_shape

_NAMES_SHOWN = 3


def chunk_view(plan: ChunkRecord) -> RenderableType:
    budget = f"Budget  {format_bytes(plan.terms.budget)}{' (the minimum)' if plan.terms.lowest else ''}"
    notes = [*plan.terms.conditions, *plan.after.assumptions]
    if plan.loss_only:
        notes.append("Training calls return only the loss.")
    return stack(
        [
            plan_heading(plan, "chunk plan"),
            plain(budget),
            before_and_after(plan),
            regions_view(plan.rewrites, plan.before.step.model) or plain(_why_none(plan)),
            bullets("Conditions", notes),
        ]
    )


def _why_none(plan: ChunkRecord) -> str:
    return "Nothing is chunked: " + ("no loop lowers the peak." if plan.terms.lowest else "it fits already.")


def regions_view(rewrites: Sequence[Rewrite], model: str) -> RenderableType | None:
    """A table with a row for each rewritten module, and below it one for each of its loops."""
    table = columns("region", "largest tensor", "dim", "pieces", "saves", left=2)
    for rewrite in rewrites:
        if rewrite.recipe.graph is None:
            continue
        table.add_row(plain(_names(rewrite.modules, model), "bold"))
        regions = sorted(rewrite.recipe.regions, key=lambda region: region.place.first)
        for row in (row for region in regions for row in _rows(region, 1)):
            table.add_row(*map(plain, row))
        if not regions:
            table.add_row("  frees values early")
    return table if table.row_count else None


def _rows(region: Region, depth: int) -> Iterator[tuple[str, ...]]:
    named = [module for module in region.modules if module] or ["its own code"]
    span = named[0] if len(named) == 1 else f"{named[0]} .. {named[-1]}"
    label = "  " * depth + (span if depth == 1 else "and in each piece")
    pieces = f"{region.pieces} x {region.step}"
    yield label, format_shape(region.shape), str(region.dimension), pieces, format_bytes(region.saving)
    for inner in region.inner:
        yield from _rows(inner, depth + 1)


def _names(modules: Sequence[str], model: str) -> str:
    """Like `layers.*.attention (12)`."""
    patterns = dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in modules)
    names = [name or model for name in (patterns if len(modules) > len(patterns) + 1 else modules)]
    shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    return shown if len(modules) == len(names) <= _NAMES_SHOWN else f"{shown} ({len(modules)})"


def chunk_code(plan: ChunkRecord) -> str:
    blocks = (
        "\n".join(
            map(printable, (f"# {_names(rewrite.modules, plan.before.step.model)}", *rewrite.recipe.listing))
        )
        for rewrite in plan.rewrites
        if rewrite.recipe.listing
    )
    return "\n\n".join(blocks)
