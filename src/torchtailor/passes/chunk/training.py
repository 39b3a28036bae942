"""Which modules to rewrite for training: those around the largest tensors, and then around smaller ones."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torchtailor.errors import TraceError
from torchtailor.graph.costs.meter import scratch_of
from torchtailor.passes.budget import required_bytes
from torchtailor.passes.chunk.capture import ModuleGraph
from torchtailor.passes.chunk.fitting import remedies
from torchtailor.passes.chunk.listing import listing
from torchtailor.passes.chunk.module_calls import CallTree, TracedCall, trace_calls
from torchtailor.passes.chunk.owners import Owners, is_block, recipe_for
from torchtailor.passes.chunk.runtime import Chunking
from torchtailor.passes.chunk.savings import Savings
from torchtailor.passes.chunk.tiles.owners import TILES_SUFFICE
from torchtailor.passes.chunk.tiles.training import TrainingTiles
from torchtailor.passes.progress import Progress
from torchtailor.passes.transform import Candidate, Stack
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.step import Step
from torchtailor.records.chunk import Recipe, Rewrite

# Shares of what the step adds to its weights and inputs.
_WORTH_A_LEVEL = 0.02
_SMALLEST_PIECE = 0.005
_LARGE_PIECE = 1 << 29  # in bytes: it keeps any device busy, however large the step is
_MOST_LEVELS = 6
_ONE_LEVEL_SPANS = 1.4
_GROWTH_TRIES = 4
_SLACK_AT_THE_MINIMUM = 0.04


class _Need(NamedTuple):
    """A large tensor, and the calls from the one that keeps it to itself down to the one that makes it."""

    nbytes: int
    calls: tuple[TracedCall, ...]


Selection = tuple[_Need, ...]


class Chunker:
    """`step` should be padded."""

    def __init__(
        self,
        step: Step,
        loss_only: tuple[str, ...],
        progress: Progress,
        transient: int | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        """`transient` is what the step adds to its weights, if this is a sample of a larger one."""
        self._only = only
        self._step, self._loss_only, self._progress = step, loss_only, progress
        traced = trace_calls(step, loss_only=loss_only)
        self._owners = Owners(traced, self._progress, loss_only=loss_only)
        self._transient = max(traced.levels) - traced.levels[0]
        self.smallest_piece = max(min(int((transient or self._transient) * _SMALLEST_PIECE), _LARGE_PIECE), 1)
        self._selections: dict[tuple[Rewrite, ...], Selection] = {(): ()}
        self._estimates: dict[tuple[Rewrite, ...], Candidate] = {}
        self._savings: dict[str, Savings] = {}
        self._tiles = TrainingTiles(self._owners, only)
        self.suits_tiles = self._tiles.come_first
        self.tiled = functools.cache(self._tiled)
        self._details = functools.cache(self._find_details)

    @functools.cached_property
    def before(self) -> Candidate:
        trace = trace_step(self._step) if self._loss_only else self._owners.tree.trace
        return Candidate(Stack(self._step.device, [Chunking(())]), trace, required_bytes(trace))

    def ladder(self) -> Iterator[tuple[Rewrite, ...]]:
        """Ever more of the model in loops, with small pieces. The first level is a language model's head."""
        needs = self._needs()
        known: set[tuple[object, ...]] = set()
        for threshold in _thresholds(needs, self._transient):
            rewrites = self._rewrites(tuple(n for n in needs if n.nbytes >= threshold), self.smallest_piece)
            if (shape := _shape_of(rewrites)) and shape not in known:
                known.add(shape)
                yield rewrites

    def resized(self, rewrites: tuple[Rewrite, ...], piece_bytes: int) -> tuple[Rewrite, ...]:
        """A level with pieces whose tensors take about this much in forward. Backward adds as much again."""
        return self._rewrites(self._selections[rewrites], max(piece_bytes, 1))

    def estimate(self, rewrites: tuple[Rewrite, ...]) -> Candidate:
        if rewrites not in self._estimates:
            self._progress.tell("estimating a plan")
            self._estimates = {rewrites: Candidate.estimate(self._step, Chunking(rewrites, self._loss_only))}
        return self._estimates[rewrites]

    def search(self, limit: int | None) -> Candidate:
        """Return a quick plan within `limit`, or else the smallest."""
        plain = self.estimate(()) if self._loss_only else self.before
        if limit is not None and plain.needed <= limit:
            return plain
        tiled = self.tiled(limit)
        if tiled and self.settles(tiled, limit):
            return tiled
        return min(
            self._by_loops(limit, plain), tiled or plain, key=lambda each: max(each.needed, limit or 0)
        )

    def settles(self, tiled: Candidate, limit: int | None) -> bool:
        """Whether other loops are not worth trying, given this plan with tiles."""
        return tiled.needed <= max(limit or 0, self._owners.tree.levels[0] + self._transient * TILES_SUFFICE)

    def _tiled(self, limit: int | None) -> Candidate | None:
        with contextlib.suppress(TraceError):  # the model writes to a tensor that a sweep keeps
            return self._tiles.search(limit, self.estimate) if self._tiles.come_first else None
        return None

    def _by_loops(self, limit: int | None, plain: Candidate) -> Candidate:
        best = plain
        for rewrites in self.ladder():
            with contextlib.suppress(TraceError):  # the model writes to a tensor that a loop keeps
                found = self.estimate(rewrites)
                if limit is not None and found.needed <= limit:
                    return self._enlarged(self._fewer(found, best, limit), limit)
                if found.needed < best.needed - self.smallest_piece:
                    best = found
        # The smallest pieces cost much time for the little that they save.
        slack = int((best.needed - self._owners.tree.levels[0]) * _SLACK_AT_THE_MINIMUM)
        return self._enlarged(best, min(best.needed + slack, plain.needed))

    def remedies(self) -> list[str]:
        found = ["tt.fit, which also checkpoints", "a smaller batch with accumulate", *remedies(self._owners)]
        return found if self._loss_only else ["loss_only=True", *found]

    def _fewer(self, found: Candidate, previous: Candidate, limit: int) -> Candidate:
        """Every loop is computed twice, so the last level takes only as many modules as it must."""
        kept, selection = set(self._selections[_loops(previous)]), self._selections[_loops(found)]
        added = list(dict.fromkeys(need.calls[0] for need in selection if need not in kept))
        low, high = 1, len(added)
        while low < high:
            chosen = added[: (middle := (low + high) // 2)]
            fewer = tuple(need for need in selection if need in kept or need.calls[0] in chosen)
            trial = self.estimate(self._rewrites(fewer, self.smallest_piece))
            if trial.needed <= limit - 2 * self.smallest_piece:
                found, high = trial, middle
            else:
                low = middle + 1
        return found

    def _enlarged(self, found: Candidate, limit: int) -> Candidate:
        low, high = self.smallest_piece, None
        piece = max(low + limit - found.needed, 4 * low)
        for _ in range(_GROWTH_TRIES):
            rewrites = self.resized(_loops(found), piece)
            trial = found if _steps(rewrites) == _steps(_loops(found)) else self.estimate(rewrites)
            if trial.needed <= limit:
                found, low = trial, piece
            else:
                high = piece
            piece = (low + high) // 2 if high else 3 * low
        return found

    def _needs(self) -> list[_Need]:
        """Largest first."""
        traced = self._owners.tree
        twice = traced.trace.differentiated_twice  # a loop has no second derivative
        made = {
            (block.op, block.nbytes)
            for block, change in traced.trace.ledger.events
            if change > 0 and block.kind == "activations"
        }
        needs = (
            _Need(nbytes, _keeper(traced, op, nbytes, self._only))
            for op, nbytes in made
            if op is not None and op in traced.root.ops
        )
        return sorted(
            (need for need in needs if need.calls and need.calls[0].path not in twice),
            key=lambda n: (-n.nbytes, n.calls[-1].ops.start, len(n.calls)),
        )

    def _rewrites(self, selection: Selection, piece_bytes: int) -> tuple[Rewrite, ...]:
        thresholds: dict[TracedCall, int] = {}
        inlined: dict[TracedCall, TracedCall] = {}
        for nbytes, calls in sorted(
            selection, key=lambda need: (need.calls[0].ops.start, -need.calls[0].height)
        ):
            owner = inlined.get(calls[0], calls[0])
            inlined |= dict.fromkeys(calls, owner)
            thresholds[owner] = min(nbytes, thresholds.get(owner, nbytes))
        recipes: dict[TracedCall, Recipe] = {}
        for owner, threshold in thresholds.items():
            captured = self._owners.graph(owner, _opaque(owner, owner, inlined))
            if captured and (details := self._details(self._savings_of(captured), threshold, piece_bytes)):
                recipes[owner] = recipe_for(owner, captured, piece_bytes, threshold=threshold, **details)
        rewrites = self._owners.rewrites(recipes)
        self._selections.setdefault(rewrites, selection)
        return rewrites

    def _savings_of(self, captured: ModuleGraph) -> Savings:
        device = self._step.device
        if captured.digest not in self._savings:
            scratch = scratch_of(captured, device, captured.key.modes.autocast)
            self._savings[captured.digest] = Savings(captured, scratch, device)
        return self._savings[captured.digest]

    @staticmethod
    def _find_details(savings: Savings, threshold: int, piece_bytes: int) -> dict[str, object]:
        regions, items, uncut, piece = savings.loops(threshold, piece_bytes)
        return (
            {"regions": regions, "listing": listing(items), "uncut": uncut, "piece": piece} if regions else {}
        )


def _loops(found: Candidate) -> tuple[Rewrite, ...]:
    return found.stack[Chunking].rewrites


def _keeper(tree: CallTree, op: int, nbytes: int, only: Collection[str] | None) -> tuple[TracedCall, ...]:
    """Return the calls around an op, from the innermost that passes no tensor of this size.

    There is none for the stream that runs from block to block.
    """
    calls = [tree.root]
    while child := next((child for child in calls[-1].children if op in child.ops), None):
        calls.append(child)
    del calls[: tree.is_function]  # which no plan can rewrite
    if only is not None:
        return tuple(itertools.dropwhile(lambda call: call.path not in only, calls))
    for depth in reversed(range(len(calls))):
        call = calls[depth]
        is_frozen = not (call.result and any(spec.requires_grad for spec in call.result.specs))  # a teacher
        takes, gives = (
            side is None
            or any(
                (spec.requires_grad or (is_frozen and spec.dtype.is_floating_point)) and spec.nbytes >= nbytes
                for spec in side.specs
            )
            for side in (call.arguments, call.result)
        )
        if takes and gives and is_block(call):
            return ()
        if not call.around_hooks and (depth <= calls[0].around_hooks or not (takes or gives)):
            return tuple(calls[depth:])
    return ()


def _opaque(
    owner: TracedCall, traced: TracedCall, inlined: dict[TracedCall, TracedCall]
) -> Iterator[TracedCall]:
    for child in traced.children:
        if inlined.get(child) is not owner and (
            is_block(child) or any(each in inlined for each in child.walk())
        ):
            yield child
        else:
            yield from _opaque(owner, child, inlined)


def _thresholds(needs: Sequence[_Need], transient: int) -> list[int]:
    totals: Counter[int] = Counter()
    for need in needs:
        totals[need.nbytes] += need.nbytes
    groups: list[list[int]] = []
    for size in (size for size, total in totals.items() if total >= transient * _WORTH_A_LEVEL):
        if not groups or size * _ONE_LEVEL_SPANS < groups[-1][0]:
            groups.append([])
        groups[-1].append(size)
    return [group[-1] for group in groups[:_MOST_LEVELS]]


def _shape_of(rewrites: tuple[Rewrite, ...]) -> tuple[object, ...]:
    return tuple((each.modules, tuple(region.place for region in each.recipe.regions)) for each in rewrites)


def _steps(rewrites: tuple[Rewrite, ...]) -> list[object]:
    return [each.recipe.regions for each in rewrites]
