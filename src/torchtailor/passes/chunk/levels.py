"""Chunking as a `Pass`, for `fit`."""

import functools
import itertools
from collections.abc import Collection, Iterator

from torchtailor.passes.chunk.fitting import Inference
from torchtailor.passes.chunk.runtime import Chunking
from torchtailor.passes.chunk.savings import saved_by
from torchtailor.passes.chunk.training import Chunker
from torchtailor.passes.ladder import Ladder, Level
from torchtailor.passes.sample import Unrepresentative
from torchtailor.passes.search import Base, Pass
from torchtailor.passes.transform import Candidate
from torchtailor.records.chunk import Rewrite

Rewrites = tuple[Rewrite, ...]

# Of the memory that the budget leaves beside the weights, what one piece of a loop takes at first.
_FIRST_PIECE = 0.12
_PIECE_GROWTH, _MOST_GROWTHS = 3, 3


def chunk_pass(base: Base, only: Collection[str] | None) -> Pass:
    step = base.sample.step
    if only is not None and not only:
        return base.next_pass()
    if not step.train:
        return Inference(step, base.progress, base.stack)
    levels = _Levels(base, only)
    # Tiles compute at least as much again as checkpoints do, so they are for what those cannot reach.
    ladder: Ladder = Ladder(base, lambda limit: levels(limit, may_tile=ladder.is_needed(limit)))
    return ladder


class _Levels:
    """Tiles or the loss come first. Deeper loops cost more, so they follow only if that is not enough."""

    def __init__(self, base: Base, only: Collection[str] | None) -> None:
        self._sample, self._progress, self._only = base.sample, base.progress, only
        self._loss_only = base.stack[Chunking].loss_only
        self._memory = base.sample.whole.trace.ledger.levels()
        self._known: list[Rewrites] = []
        self._pieces: set[int] = set()

    def __call__(self, limit: int | None, *, may_tile: bool) -> Iterator[Level]:
        if may_tile and (tiled := self._tiled(limit)):
            yield Level(tiled.stack[Chunking], tiled.stack[Chunking])
            if self._chunker.settles(tiled, limit):
                return
        wanted = 0 if limit is None else int(_FIRST_PIECE * (limit - self._memory[0]))
        piece_bytes, saved = self._piece_near(max(wanted, self._chunker.smallest_piece)), 0
        for index in itertools.count():
            if index == len(self._known):
                self._known += itertools.islice(self._ladder, 1)
            if index == len(self._known):
                return
            rewrites = self._resized(self._known[index], piece_bytes)
            saving = sum(len(each.modules) * saved_by(each.recipe.regions) for each in rewrites)
            # Without the loops that a sample cannot stand for, it may do less than the level before.
            if rewrites and (saving >= saved or not self._sample.stand_ins):
                saved = saving
                larger = functools.partial(self._larger, self._known[index], piece_bytes)
                yield Level(Chunking(rewrites, self._loss_only), self._widened(rewrites), larger)

    def _piece_near(self, wanted: int) -> int:
        """Return a size that has been tried if it is not much smaller, since its levels are traced."""
        found = max((size for size in self._pieces if wanted / 2 < size <= wanted), default=wanted)
        self._pieces.add(found)
        return found

    def _tiled(self, limit: int | None) -> Candidate | None:
        if self._sample.stand_ins and self._chunker.suits_tiles:  # a sweep spans layers
            raise Unrepresentative
        return self._chunker.tiled(limit)

    def _larger(self, level: Rewrites, piece_bytes: int) -> Iterator[Chunking]:
        for growths in range(1, _MOST_GROWTHS + 1):
            yield self._widened(self._resized(level, piece_bytes * _PIECE_GROWTH**growths))

    @functools.cached_property
    def _chunker(self) -> Chunker:
        transient = max(self._memory) - self._memory[0]
        return Chunker(self._sample.step, self._loss_only, self._progress, transient, self._only)

    @functools.cached_property
    def _ladder(self) -> Iterator[Rewrites]:
        return self._chunker.ladder()

    def _resized(self, level: Rewrites, piece_bytes: int) -> Rewrites:
        """Return a level's rewrites, less those of a module whose graph shows how many layers there are."""
        rewrites = self._chunker.resized(level, piece_bytes)
        usable = tuple(
            each
            for each in rewrites
            if all(self._sample.has_same_graph(m, each.recipe.opaque) for m in each.modules)
        )
        if usable != rewrites and level == self._known[0]:  # it has the largest tensors
            raise Unrepresentative
        return usable

    def _widened(self, rewrites: Rewrites) -> Chunking:
        """Extend the sample's rewrites to the layers that it leaves out."""
        whole = (Rewrite(tuple(self._sample.alike(each.modules)), each.recipe) for each in rewrites)
        return Chunking(tuple(whole), self._loss_only)
