"""Loops in training for a call that is smaller than the planned one, as batches of text often are."""

from collections.abc import Sequence

from torchtailor.passes.chunk.savings import Loops, Savings, saved_by
from torchtailor.records.chunk import Recipe, Region, Rewrite

_SHRUNK_FURTHER = 0.9  # as logits do, which lose their last position


def serves_smaller_calls(rewrites: Sequence[Rewrite]) -> bool:
    """A lone loop, as over a language model's head, is found again with pieces that are no larger."""
    counts = [(len(each.modules), len(each.recipe.regions)) for each in rewrites]
    return not rewrites or (counts == [(1, 1)] and rewrites[0].recipe.piece > 0)


def shrunk_regions(savings: Savings, recipe: Recipe, share: float) -> tuple[tuple[Region, ...], int]:
    """For inputs of this share of the planned bytes. With by how much the regions miss the plan's memory."""
    for power in (1, 2, 3):  # what was worth cutting has shrunk with the inputs, or faster
        loops = savings.loops(max(int(recipe.threshold * _SHRUNK_FURTHER * share**power), 1), recipe.piece)
        if loops.regions:
            break
    return loops.regions, max(left_over(loops, recipe, share) - recipe.piece, 0)


def left_over(loops: Loops, recipe: Recipe, share: float = 1) -> int:
    """Saving less than was planned does no harm if there is less to save, as when dropout is off."""
    lost = int(share * saved_by(recipe.regions)) - saved_by(loops.regions)
    return max(min(lost, loops.uncut - recipe.uncut), 0)
