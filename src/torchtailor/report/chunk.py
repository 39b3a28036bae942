"""A chunk plan, in the user's module names."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from rich.console import RenderableType

from torchtailor.records.chunk import ChunkRecord, Recipe, Region, Rewrite
from torchtailor.report.checkpoint import budget_summary, fold_names
from torchtailor.report.plan import plan_heading, plan_lead
from torchtailor.report.terminal import columns, plain, printable, stack
from torchtailor.units import format_bytes, format_shape

Shown = TypeVar("Shown", bound=Hashable)


def chunk_view(plan: ChunkRecord) -> RenderableType:
    return stack(
        [
            plan_lead(plan, plan.terms),
            plan_heading(plan, "chunk plan"),
            budget_summary(plan, plan.terms),
            regions_view(plan.rewrites, plan.before.step.model) or plain(_why_none(plan)),
            plain("Training calls return only the loss.") if plan.loss_only else None,
        ]
    )


def _why_none(plan: ChunkRecord) -> str:
    return "Nothing is chunked: " + ("no loop lowers the peak." if plan.terms.lowest else "it fits already.")


def regions_view(rewrites: Sequence[Rewrite], model: str) -> RenderableType | None:
    """A table with a row for each rewritten module, and below it one for each of its loops."""
    table = columns("region", "largest tensor", "dim", "pieces", "saves", left=2)
    for rows, modules in _alike(rewrites, _recipe_rows).items():
        table.add_row(plain(_names(modules, model), "bold"))
        for row in rows:
            table.add_row(*map(plain, row))
    return table if table.row_count else None


def _alike(rewrites: Sequence[Rewrite], show: Callable[[Recipe], Shown]) -> dict[Shown, list[str]]:
    """The modules whose recipes read the same."""
    groups: dict[Shown, dict[str, None]] = {}
    for rewrite in rewrites:
        if rewrite.recipe.graph is not None:
            groups.setdefault(show(rewrite.recipe), {}).update(dict.fromkeys(rewrite.modules))
    return {shown: list(modules) for shown, modules in groups.items()}


def _recipe_rows(recipe: Recipe) -> tuple[tuple[str, ...], ...]:
    regions = sorted(recipe.regions, key=lambda region: region.place.first)
    sweeps = (
        (row for region in recipe.tiles.regions for row in _rows(region, 1, "tiles of "))
        if recipe.tiles
        else ()
    )
    return (*sweeps, *(row for region in regions for row in _rows(region, 1))) or (("  frees values early",),)


def _rows(region: Region, depth: int, kind: str = "") -> Iterator[tuple[str, ...]]:
    named = [module for module in region.modules if module] or ["its own code"]
    span = named[0] if len(named) == 1 else f"{named[0]} .. {named[-1]}"
    label = "  " * depth + (kind + span if depth == 1 else "and in each piece")
    pieces = f"{region.pieces} x {region.step}"
    yield label, format_shape(region.shape), str(region.dimension), pieces, format_bytes(region.saving)
    for inner in region.inner:
        yield from _rows(inner, depth + 1)


def _names(modules: Sequence[str], model: str) -> str:
    return ", ".join(name or model for name in fold_names(modules))


def chunk_code(plan: ChunkRecord) -> str:
    listings = _alike(plan.rewrites, lambda recipe: recipe.listing)
    blocks = (
        (f"# {_names(modules, plan.before.step.model)}", *lines)
        for lines, modules in listings.items()
        if lines
    )
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)
