"""The least recomputation that keeps a budget. The solver proposes, and an estimate of the result decides."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchtailor.errors import TraceError
from torchtailor.passes.blocks import Outline
from torchtailor.passes.checkpoint.block import Spoiled
from torchtailor.passes.checkpoint.module_calls import ModuleCalls, handed_bytes
from torchtailor.passes.checkpoint.options import Calls, Link, Pricer, pairs_among, segments, step_seconds
from torchtailor.passes.checkpoint.solver import Chain, seconds_of
from torchtailor.passes.checkpoint.transform import Checkpointing
from torchtailor.passes.search import Base
from torchtailor.passes.stages import Option, one_block_too_many, peak_of, stages_of
from torchtailor.passes.transform import Candidate
from torchtailor.profiling.summary import Trace
from torchtailor.records.checkpoint import Recomputation, Recomputed, TradeOff


class _Depth(NamedTuple):
    levels: tuple[int, ...]
    """Which modules are checkpointed: 0 is the blocks, 1 their parts, and -1 their repeated callers."""
    only_light: bool = False
    """Below the first level. That lowers the peak of a block's second run a little, for almost no time."""
    pieces: float = 0
    """If it is not 0, a flat `nn.Sequential` of n layers runs in pieces of this many times the root of n."""
    second_order: bool = False


_BLOCKS, _PARTS = _Depth((0,)), _Depth((1,))
_DEEPER = (_PARTS, _Depth((0, 1), only_light=True), _Depth((0, 1)), _Depth((0, 1, 2)), _Depth((-1, 0)))
# For blocks that a step calls several times, or differentiates twice.
_REPEATED = (
    _Depth((-1,)),
    _Depth((0,), pieces=1),
    _Depth((0,), second_order=True),
    _Depth((0,), pieces=1, second_order=True),
    _Depth((0,), pieces=0.5, second_order=True),
)
# They each cost a trace, and pay only in this lowest share of what the blocks alone can span.
_TIGHT = 0.15
_FREED_BY_DEPTH, _WORTH_THE_TRACES = 0.3, 0.02
_MOST_PROPOSALS = 6
_NEGLIGIBLE = 0.005
_AT_ONE_TRY = 0.02  # of the limit, how far below it to aim
_DOUBT = 0.02  # of what a plan must save, by how much a forecast may be too high
_TRADE_OFFS = (0.75, 0.5, 0.3, 0.15, 0.0)


class Checkpointer:
    """The `Pass` that recomputes activations. It comes last, since it asks no later one."""

    def __init__(self, base: Base) -> None:
        self._base, self._sample, self._sampled = base, base.sample, base.sampled.trace
        self._obstacles: list[str] = []
        self._copying: set[str] = set()
        self._unsuitable: set[str] = set()
        self._first_order: set[str] = set()
        known = base.whole
        self._candidates: dict[Recomputation, Candidate] = {}
        if known:
            idle = known.stack.replacing(Checkpointing(Recomputation()))
            self._candidates[Recomputation()] = known._replace(stack=idle)
        self._seconds = base.seconds
        self._peak = max(known.trace.ledger.levels()) if known else peak_of(self._plain)
        # The room above a peak is taken to be in proportion to it.
        roomy = known or self._sample.whole
        self._room_share = roomy.needed / max(*roomy.trace.ledger.levels(), 1) - 1
        self._pricer = Pricer(self._sample.step.device)
        self._variants: dict[_Depth, list[list[Option]]] = {}
        self._links: list[Link | None] = []
        self._chains: dict[bool, tuple[Chain, int]] = {}

    def search(self, limit: int | None) -> Candidate:
        if not self._sample.step.train or (
            limit and self._may_do_as_it_is(limit) and self._unchanged.needed <= limit
        ):
            return self._unchanged
        return (None if limit is None else self._within(limit)) or self._lowest

    def propose(self, limit: int) -> Candidate:
        if not self._sample.step.train or self._may_do_as_it_is(limit):
            return self._unchanged
        chain, lowest = self._chain(deep=False)
        bound = limit - self._room(limit) - _NEGLIGIBLE * (self._peak - lowest)
        return self._try(chain.fastest(max(int(bound), lowest)) or [])

    def forecast(self, limit: int | None, *, deep: bool = False) -> TradeOff:
        """Return what the solver expects of `search`. Only with `deep` does it nest blocks."""
        if limit is not None and (self._may_do_as_it_is(limit) or limit < self._sure_to_need):
            return TradeOff(self._peak + self._room(self._peak), self._seconds)
        if (
            limit
            and not deep
            and (peak := one_block_too_many(self._sampled, self._stages, self._plain, limit))
        ):
            return TradeOff(peak + self._room(peak), self._seconds)
        chain, lowest = self._deepest_chain() if deep else self._chain(deep=False)
        path = chain.fastest(max((limit or 0) - self._room(limit or 0), lowest)) or []
        return TradeOff(peak_of(path) + self._room(peak_of(path)), self._seconds + self._added_seconds(path))

    def may_keep(self, limit: int) -> bool:
        forecasts = (self.forecast(limit, deep=deep).peak for deep in (False, True))
        doubt = _DOUBT * max(self._peak - limit, 0)
        return limit >= self._sure_to_need and any(peak <= limit + doubt for peak in forecasts)

    def obstacles(self) -> list[str]:
        return self._obstacles

    def _room(self, peak: int) -> int:
        return int(self._room_share * peak)

    def _may_do_as_it_is(self, limit: int) -> bool:
        return self._peak + self._room(self._peak) <= limit

    @property
    def _unchanged(self) -> Candidate:
        return self._traced(Recomputation())

    def trade_offs(self, chosen: Candidate) -> list[TradeOff]:
        if not self._chains:
            return []
        chain, lowest = self._chains[max(self._chains)]
        highest = self._peak
        paths = (chain.fastest(int(lowest + share * (highest - lowest))) for share in _TRADE_OFFS)
        found = (TradeOff(peak_of(path), self._seconds + self._added_seconds(path)) for path in paths if path)
        return list(dict.fromkeys([TradeOff(highest, self._seconds), *found]))

    @functools.cached_property
    def _sure_to_need(self) -> int:
        """The peak outside the blocks, as in the loss, which no recomputation lowers."""
        outside = (self._plain[0], self._plain[-1])
        return max(peak for stage in outside for peak in (stage.forward_peak, stage.backward_peak))

    @functools.cached_property
    def _plain(self) -> list[Option]:
        return self._sample.measure(self._sampled, self._stages)

    def _within(self, limit: int) -> Candidate | None:
        if limit < self._sure_to_need:
            return None
        chain, lowest = self._chain(deep=False)
        if limit < lowest + _TIGHT * (self._peak - lowest) and self._may_gain_by_depth(chain, limit):
            chain, lowest = self._deepest_chain()
        negligible = _NEGLIGIBLE * (self._peak - lowest)
        bound, best, held, misses = limit - self._room(limit), None, 0, 0
        if self._sample.stand_ins:  # traces are slow, and the solver's figures tend to be a little low
            negligible = max(negligible, _AT_ONE_TRY * limit * self._sample.is_slow_to_trace(self._sampled))
            bound = max(int(bound - negligible), min(bound, lowest))
        too_high = sys.maxsize  # the least that the solver promised of a plan that missed
        for _ in range(_MOST_PROPOSALS):
            if (path := chain.fastest(bound)) is None:
                break
            found = self._try(path)
            corrected = peak_of(path) + limit - found.needed
            if found.needed <= limit:
                best, held = found, bound
                bound = min(corrected, (held + too_high) // 2)
            elif best:
                too_high = peak_of(path)
                bound = (held + too_high) // 2
            else:
                too_high, misses = peak_of(path), misses + 1
                bound = max(int(corrected - negligible * (2 ** (misses - 1) - 1)), min(lowest, too_high - 1))
            if best and bound < held + 2 * negligible:
                break
        return best

    def _may_gain_by_depth(self, chain: Chain, limit: int) -> bool:
        """Return whether freeing part of one block's memory, as nesting does, would save much time."""
        bound = limit - self._room(limit)
        freed = _FREED_BY_DEPTH * max((stage.backward_kept for stage in self._plain[1:-1]), default=0)
        tight, roomy = chain.fastest(bound), chain.fastest(int(bound + freed))
        if tight is None or roomy is None:
            return True
        return self._added_seconds(tight) - self._added_seconds(roomy) > _WORTH_THE_TRACES * self._seconds

    @functools.cached_property
    def _lowest(self) -> Candidate:
        """The smallest plan.

        It does not depend on earlier searches, so a `BudgetError`'s minimum succeeds.
        """
        chain, lowest = self._deepest_chain()
        negligible = _NEGLIGIBLE * (self._peak - lowest)
        is_floor = lowest <= self._sample.floor + negligible
        best = self._try(chain.fastest(lowest if is_floor else int(lowest + negligible / 2)) or [])
        if best.needed - self._room(lowest) > lowest + 2 * negligible:  # the model errs here: ask around
            bounds = (lowest, lowest + 4 * negligible, lowest + 12 * negligible)
            paths = [chain.fastest(int(bound)) for bound in bounds]
            paths += [[options[0] for options in variant] for variant in self._variants.values()]
            best = min([best, *(self._try(path) for path in paths if path)], key=lambda found: found.needed)
        return self._unchanged if self._may_do_as_it_is(best.needed) else best

    def _try(self, path: Sequence[Option]) -> Candidate:
        actions: list[Recomputation] = [option.action for option in path if option.action]
        recomputation = Recomputation(
            tuple(block for action in actions for block in action.blocks),
            tuple(segment for action in actions for segment in action.segments),
        )
        try:
            found = self._attempt(recomputation)
        except TraceError as error:
            self._obstacles.append(str(error))
            return self._unchanged
        return found._replace(overhead=self._seconds + self._added_seconds(path) - found.trace.seconds)

    def _added_seconds(self, path: Sequence[Option]) -> float:
        return seconds_of(path) * self._sample.step.accumulate

    @functools.cached_property
    def _outline(self) -> Outline:
        return Outline(self._sample.step.model, self._sampled)

    @functools.cached_property
    def _stages(self) -> list[tuple[str, ...]]:
        return stages_of(self._sampled, self._outline.blocks())

    def _deepest_chain(self) -> tuple[Chain, int]:
        """Return the chain with nested blocks, unless the gradients or the optimizer set the peak anyway."""
        lowest = self._chain(deep=False)[1]
        return self._chain(deep=lowest > self._sample.floor + _NEGLIGIBLE * (self._peak - lowest))

    def _chain(self, *, deep: bool) -> tuple[Chain, int]:
        """Return the solver's chain of options, and the lowest peak that it can reach."""
        if deep not in self._chains:
            plain = self._plain
            variants = [self._variant(depth) for depth in (_BLOCKS, *_REPEATED, *(_DEEPER if deep else ()))]
            inner = [plain, *([options[0] for options in variant] for variant in variants)]
            stages = [
                [
                    option,
                    *(each for variant in variants for each in variant[index] if each.action),
                    *(each for within in inner for each in segments(self._links[index:], within[index:])),
                ]
                for index, option in enumerate(plain)
            ]
            chain = Chain(stages)
            self._chains[deep] = chain, chain.lowest_bound()
        return self._chains[deep]

    def _variant(self, depth: _Depth) -> list[list[Option]]:
        """Return each stage's options at this depth. The first keeps nothing."""
        if depth in self._variants:
            return self._variants[depth]
        found = [[option] for option in self._plain]
        calls: Calls = {}
        tiers = [self._tiers(blocks, depth) for blocks in self._stages]
        wanted = {name: self._block(name, depth) for own in tiers for tier in own for name in tier}
        if any(own[-1] for own in tiers) and self._is_new(blocks := tuple(wanted.values()), depth):
            survey = ModuleCalls()
            trace = self._surveyed(Recomputation(blocks), survey)[1]
            calls = {} if trace is self._sampled else survey.calls_in(trace)
            staged = [
                {name: calls[name] for tier in own for name in tier if calls.get(name)} for own in tiers
            ]
            keepers = [own[0] if len(depth.levels) == 1 or depth.only_light else () for own in tiers]
            priced = self._priced(
                trace, lambda at, memory: self._pricer.options(memory, staged[at], keepers[at], wanted)
            )
            found = [own or plain for own, plain in zip(priced, found, strict=True)]
            if depth == _PARTS:
                found = [own + paired for own, paired in zip(found, self._paired(staged), strict=True)]
        if depth == _BLOCKS:
            stages = zip(self._sample.spread(self._stages), found, strict=True)
            self._links = [self._link(*place, options[0], calls) for place, options in stages]
        self._variants[depth] = found
        return found

    def _priced(self, trace: Trace, price: Callable[[int, Option], list[Option]]) -> list[list[Option]]:
        """Return `price(the sample's stage, its memory)` for each stage of the whole model."""
        sample, found = self._sample, []
        for (at, layer), memory in zip(
            sample.spread(self._stages), sample.measure(trace, self._stages), strict=True
        ):
            options = price(at, memory)
            if layer:
                options = [dataclasses.replace(o, action=sample.renamed(o.action, layer)) for o in options]
            found.append(options)
        return found

    def _tiers(self, blocks: Sequence[str], depth: _Depth) -> list[Sequence[str]]:
        outline = self._outline
        if (depth in _REPEATED or depth.levels[0] < 0) and not any(map(outline.is_repeated, blocks)):
            return [()]
        if depth.pieces:
            blocks = self._regrouped(blocks, outline.sequence)
        first, *lower = (self._level(blocks, level) for level in depth.levels)
        return [
            first,
            *(list(filter(self._outline.is_light, tier)) if depth.only_light else tier for tier in lower),
        ]

    def _regrouped(self, blocks: Sequence[str], group: Callable[[str], str]) -> list[str]:
        """Return the modules that stand for these blocks, less any that has another stage's blocks in it."""
        others = [name for stage in self._stages for name in stage if name not in blocks]
        pairs = ((name, group(name)) for name in blocks)
        found = (old if any(each.startswith(f"{new}.") for each in others) else new for old, new in pairs)
        return list(dict.fromkeys(found))

    def _block(self, name: str, depth: _Depth) -> Recomputed:
        is_twice = depth.second_order and name in self._sampled.differentiated_twice
        return Recomputed(name, (), self._outline.cuts(name, depth.pieces) if depth.pieces else (), is_twice)

    def _is_new(self, blocks: tuple[Recomputed, ...], depth: _Depth) -> bool:
        """Return whether these blocks are worth a trace: most models have nothing to cut or to regroup."""
        if depth.second_order and not any(block.second_order for block in blocks):
            return False
        if depth.pieces:
            return any(block.cuts for block in blocks)
        own = {name for stage in self._stages for name in stage}
        return depth.levels[0] >= 0 or any(block.module not in own for block in blocks)

    def _paired(self, staged: list[Calls]) -> list[list[Option]]:
        """Return for each stage the options in which some parts need not keep their inputs."""
        pairs = list(map(pairs_among, staged))
        runs = tuple(pair for own in pairs for pair in own)
        givers = {giver for giver, _ in runs}
        blocks = tuple(Recomputed(name) for own in staged for name in own if name not in givers)
        tried, trace = (
            self._surveyed(Recomputation(blocks, runs), ModuleCalls()) if runs else (None, self._sampled)
        )
        if not tried or tried.segments != runs:
            return [[] for _ in self._plain]
        return self._priced(
            trace, lambda at, memory: self._pricer.paired(memory, staged[at], pairs[at]) if pairs[at] else []
        )

    def _level(self, blocks: Sequence[str], level: int) -> Sequence[str]:
        if level < 0:
            return self._regrouped(blocks, self._outline.caller)
        for _ in range(level):
            blocks = [part for block in blocks for part in self._outline.parts(block)]
        return blocks

    def _link(self, at: int, layer: str | None, recomputed: Option, calls: Calls) -> Link | None:
        names, previous = self._stages[at], self._stages[at - 1]
        if len(names) != 1 or not recomputed.action:
            return None
        tape = calls[names[0]][0].tape
        handed = handed_bytes(calls, previous[0], names[0]) if len(previous) == 1 else 0
        seconds = sum(step_seconds(tape)) + self._pricer.overhead(tape)
        return Link(layer or names[0], handed, seconds, recomputed)

    def _surveyed(self, wanted: Recomputation, survey: ModuleCalls) -> tuple[Recomputation, Trace]:
        """Trace it on the sample; or return the sample as it is, if the model fails under it."""
        try:
            found = self._attempt(wanted, survey)
        except TraceError as error:
            self._obstacles.append(str(error))
            return Recomputation(), self._sampled
        return found.stack[Checkpointing].recomputation, found.trace

    def _attempt(self, wanted: Recomputation, survey: ModuleCalls | None = None) -> Candidate:
        """Trace it, amended for the modules that turn out to need copies or to be beyond recomputing."""
        while True:
            blocks = tuple(
                dataclasses.replace(block, second_order=False) if block.module in self._first_order else block
                for block in wanted.blocks
                if block.module not in self._unsuitable
            )
            runs = tuple(run for run in wanted.segments if self._unsuitable.isdisjoint(run))
            names = {*(block.module for block in blocks), *(name for run in runs for name in run)}
            amended = Recomputation(blocks, runs, tuple(sorted(names & self._copying)))
            try:
                return self._traced(amended, survey)
            except TraceError as error:
                if not isinstance(error.__cause__, Spoiled) or error.__cause__.name not in names:
                    raise
                self._learn(error.__cause__, names, {b.module for b in blocks if b.second_order})

    def _learn(self, spoiled: Spoiled, names: set[str], second_order: set[str]) -> None:
        """Note that a module needs copies or cannot be recomputed, and assume the same of its class."""
        kinds = self._sample.whole.trace.modules
        alike = {name for name in self._sample.alike(names) if kinds[name].kind == kinds[spoiled.name].kind}
        if spoiled.name in second_order:
            self._first_order |= alike
            self._obstacles.append(f"{spoiled.name!r} cannot be recomputed: {spoiled.reason}.")
        elif spoiled.copying_helps and spoiled.name not in self._copying:
            self._copying |= alike
        else:
            self._unsuitable |= alike
            self._obstacles.append(f"{spoiled.name!r} cannot be recomputed: {spoiled.reason}.")

    def _traced(self, recomputation: Recomputation, survey: ModuleCalls | None = None) -> Candidate:
        """Trace a survey on the sample, and a plan on the whole model."""
        base, own = self._base, Checkpointing(recomputation, survey)
        if survey:
            base.progress.tell("trying recomputation")
            return Candidate.under(self._sample.step, base.sampled.stack.replacing(own).replacing(survey))
        if recomputation not in self._candidates:
            base.progress.tell("estimating a plan")
            self._candidates[recomputation] = Candidate.under(
                self._sample.whole_step, base.stack.replacing(own)
            )
        return self._candidates[recomputation]
