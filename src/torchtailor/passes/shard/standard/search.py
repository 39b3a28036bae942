"""Ranks every standard layout of some devices, each with the checkpointing and micro-batch that suit it."""

import contextlib
import dataclasses
import functools
import gc
import math
from collections.abc import Iterator
from typing import NamedTuple

from torchtailor.errors import BudgetError, InputError, TailorError
from torchtailor.hardware.fabrics import fabric_of
from torchtailor.hardware.links import Network
from torchtailor.passes.budget import out_of_reach, padded
from torchtailor.passes.sample import FEWEST_LEFT_OUT, stand_ins_of, without_layers
from torchtailor.passes.shard.copies import batch_of
from torchtailor.passes.shard.standard.forecast import Figures, Scale, forecast
from torchtailor.passes.shard.standard.recomputing import kinds_for, recompute
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.parallel.engines import blocks_of, uses_ddp
from torchtailor.profiling.parallel.rank_step import trace_rank, trace_under
from torchtailor.profiling.step import Call, Step
from torchtailor.profiling.summary import Trace
from torchtailor.records.parallel import CheckpointingKind, Degrees, Job, Ranked
from torchtailor.state.replicas import replicate
from torchtailor.state.structure import build, flatten

# A forecast may be off by this much, in memory and in time.
_TOLERANCE = 0.01
_WORTH_SUGGESTING = 0.95
_RECOMPUTING = 0.15  # the least share of a step that it takes


class Costed(NamedTuple):
    job: Job
    figures: Figures
    is_forecast: bool

    def ranked(self) -> Ranked:
        return Ranked(
            self.job, self.figures.peak, self.figures.seconds, self.figures.exposed, self.is_forecast
        )


class Found(NamedTuple):
    ranking: list[Costed]
    rejected: dict[str, str]
    trace: Trace
    styles: dict[str, str]
    budget: int | None


def layouts(mesh: tuple[int, ...], node_size: int, train: bool) -> Iterator[Degrees]:
    """Yield the layouts of a mesh, or of any mesh of that many ranks if it has one dimension."""
    world = math.prod(mesh)
    for tp in _divisors(world):
        for shards in _divisors(world // tp):
            for kind in ("fsdp", "zero2")[: 1 + (train and shards > 1)]:
                degrees = Degrees(ddp=world // tp // shards, tp=tp, **{kind: shards})
                sizes = tuple(degrees.sizes.values())
                if tp <= node_size if len(mesh) == 1 else sizes == tuple(size for size in mesh if size > 1):
                    yield degrees


def rows_of(call: Call) -> int:
    size = next((len(tensor) for tensor in flatten(call).tensors if tensor.ndim), 0)
    if not size:
        raise InputError(
            "standard=True shares the batch out, so an input's first dimension must be the batch."
        )
    return size


def some_rows(call: Call, start: int, count: int) -> Call:
    flat = flatten(call)
    tensors = [
        tensor.detach()[start : start + count].requires_grad_(tensor.requires_grad) if is_batch else tensor
        for tensor, is_batch in zip(flat.tensors, batch_of(call), strict=True)
    ]
    part: Call = build(flat.structure, tensors)[0]
    return part


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


class LayoutSearch:
    """`limit` is each rank's budget, or `None` for the least. Unless the user gave it, NCCL takes from it."""

    def __init__(self, step: Step, network: Network, limit: int | None, *, is_device_limit: bool) -> None:
        self._step, self._network, self._limit = step, network, limit
        self._leaves_nccl_room = is_device_limit and step.device.backend == "cuda"
        self._rows = rows_of((step.args, step.kwargs))
        self._kinds: list[CheckpointingKind] = kinds_for(step.model) if step.train else ["none"]
        self.before = trace_step(padded(step))
        stand_ins = stand_ins_of(step.model, self.before) if step.train else {}
        self._sample, self._scale = step.model, Scale({})
        if len(stand_ins) >= FEWEST_LEFT_OUT:
            with contextlib.suppress(TailorError):  # the model counts on all its layers
                self._take_sample(stand_ins)
        self._styles: dict[tuple[int, bool], dict[str, str]] = {}
        self._seen: list[Costed] = []
        residents = self.before.ledger.residents
        self._state = sum(block.nbytes for block in residents if block.kind in ("parameters", "optimizer"))
        weights = list(step.model.parameters())
        self._gradients = sum(weight.nbytes for weight in weights if weight.requires_grad) * step.train
        self._gathered = sum(
            w.numel() * min(w.itemsize, (step.autocast or w.dtype).itemsize) for w in weights
        )
        self._cost = functools.cache(self._costed)
        self._whole_traces: dict[Job, Trace] = {}

    def _take_sample(self, stand_ins: dict[str, str]) -> None:
        """Use it only if it forecasts the step on one device."""
        sample = without_layers(self._step.model, stand_ins)
        scale = Scale.between(sample, self._step.model, stand_ins)
        found = forecast(trace_step(padded(dataclasses.replace(self._step, model=sample))), scale)
        ratios = found.peak / max(self.before.ledger.levels()), found.seconds / self.before.seconds
        if all(abs(ratio - 1) < 2 * _TOLERANCE for ratio in ratios):
            self._sample, self._scale = sample, scale

    def run(self, mesh: tuple[int, ...]) -> Found:
        ranking: list[Costed] = []
        rejected, runs = {}, False
        for degrees in sorted(
            layouts(mesh, self._network.node_size, self._step.train), key=self._least_bytes
        ):
            if self._limit is None and any(
                each.figures.needed < self._least_bytes(degrees) for each in ranking
            ):
                rejected[str(degrees)] = "Its weights and optimizer state alone take more."
                continue
            try:
                best = self._best_for(degrees)
            except TailorError as error:
                rejected[str(degrees)] = str(error).partition("\n")[0]
                continue
            runs = True
            if best is None:
                rejected[str(degrees)] = "It does not fit."
            else:
                ranking.append(best)
        if not runs:
            reasons = " ".join(list(dict.fromkeys(rejected.values()))[:3])
            raise InputError(f"No standard layout runs on {math.prod(mesh)} devices. {reasons}")
        while ranking:
            ranking.sort(key=self._order)
            first = ranking[0]
            if not first.is_forecast:
                return self._found(ranking, rejected)
            degrees = Degrees.parse(first.job.parallel)
            ranking[0] = exact = self._cost(first.job, whole=True)
            if not self._fits(degrees, exact.figures.needed):
                ranking[:1] = filter(None, [self._best_for(degrees, after=first.job)])
                if all(each.job.parallel != first.job.parallel for each in ranking):
                    rejected[first.job.parallel] = "It does not fit."
        raise self._out_of_reach(mesh)

    def _order(self, costed: Costed) -> tuple[float, ...]:
        """Micro-batches change the user's loop, so they come last. A forecast must win clearly."""
        figures, doubt = costed.figures, 1 + _TOLERANCE * costed.is_forecast
        if self._limit is None:
            return figures.needed * doubt, figures.seconds
        return costed.job.splits > 1, figures.seconds * doubt

    def _found(self, ranking: list[Costed], rejected: dict[str, str]) -> Found:
        job, degrees = ranking[0].job, Degrees.parse(ranking[0].job.parallel)
        if self._limit is not None and job.splits == 1 and job.checkpointing in ("own", "blocks"):
            other = self._first_that_fits(degrees, self._split_jobs(degrees, "none"))
            if other and other.figures.seconds < _WORTH_SUGGESTING * ranking[0].figures.seconds:
                ranking = [ranking[0], *sorted([*ranking[1:], other], key=self._order)]
        styles = self._styles.get((degrees.tp, True), {})
        return Found(ranking, rejected, self._whole_traces[job], styles, self._limit_for(degrees))

    def _best_for(self, degrees: Degrees, after: Job | None = None) -> Costed | None:
        """`after` has turned out not to fit, and so none before it will."""
        if self._rows % degrees.replicas:
            raise InputError(f"A batch of {self._rows} cannot be shared by {degrees.replicas} replicas.")
        if self._limit is None:
            return self._leanest(degrees)
        if not self._fits(degrees, self._least_bytes(degrees)):
            return None

        def remaining(jobs: list[Job]) -> list[Job]:
            return jobs[jobs.index(after) + 1 :] if after in jobs else jobs

        share = self._rows // degrees.replicas
        whole = remaining([Job(str(degrees), kind, share, 1) for kind in self._kinds])
        if not (after and after.splits > 1) and (found := self._first_that_fits(degrees, whole)):
            return found
        best = None
        for kind in self._kinds:
            # Recomputing makes room for a larger micro-batch, which pays only if the smaller one waits much.
            if best is None or best.figures.exposed > _RECOMPUTING * best.figures.seconds:
                found = self._first_that_fits(degrees, remaining(self._split_jobs(degrees, kind)))
                best = min(filter(None, (best, found)), key=self._order, default=None)
        return best

    def _split_jobs(self, degrees: Degrees, kind: CheckpointingKind) -> list[Job]:
        share = self._rows // degrees.replicas
        counts = _divisors(share)[1:] if self._step.train else []
        return [Job(str(degrees), kind, share // splits, splits) for splits in counts]

    def _leanest(self, degrees: Degrees) -> Costed:
        """Accumulating keeps the gradients during forward, so the smallest micro-batch may need more."""
        kind = self._kinds[-1]
        tried = [self._cost(Job(str(degrees), kind, self._rows // degrees.replicas, 1))]
        for job in self._split_jobs(degrees, kind)[-1:]:
            with contextlib.suppress(TailorError):
                tried.append(self._cost(job))
        return min(tried, key=self._order)

    def _first_that_fits(self, degrees: Degrees, jobs: list[Job]) -> Costed | None:
        for job in jobs:
            if not self._fits(degrees, self._lower_bound(job)):
                continue
            try:
                costed = self._cost(job, whole=True) if job in self._whole_traces else self._cost(job)
            except TailorError:
                if job.splits == 1 and job.checkpointing == self._kinds[0]:
                    raise
                continue  # batch norm on one row, or a block that cannot run twice
            self._seen.append(costed)
            if self._fits(degrees, costed.figures.needed * (1 - _TOLERANCE * costed.is_forecast)):
                return costed
        return None

    def _least_bytes(self, degrees: Degrees) -> float:
        """Return a bound on what a rank holds when backward begins, beside activations."""
        return (self._state / degrees.shards + self._gathered * (degrees.zero2 > 1)) / degrees.tp

    def _lower_bound(self, job: Job) -> float:
        """Return a bound on a job's peak from those that have been traced, so that few more need be."""
        degrees = Degrees.parse(job.parallel)
        pieces, least = degrees.shards * degrees.tp, self._least_bytes(degrees)
        bounds = [(self._state + self._gradients) / pieces, least]
        for seen, figures, _ in self._seen:
            other = Degrees.parse(seen.parallel)
            if (other.tp, uses_ddp(other), seen.checkpointing) != (
                degrees.tp,
                uses_ddp(degrees),
                job.checkpointing,
            ):
                continue
            rest = float(figures.activations)
            if (other.zero2 > 1, other.shards > 1) == (degrees.zero2 > 1, degrees.shards > 1):
                # An optimizer's temporaries may be as large as the gradients.
                sharded = self._least_bytes(other) + 2 * self._gradients / (other.shards * other.tp)
                rest = max(rest, figures.peak - sharded) if seen.splits <= job.splits else rest
            bounds.append(least + rest * min(job.micro_batch / seen.micro_batch, 1))
        return max(bounds)

    def _limit_for(self, degrees: Degrees) -> int | None:
        if self._limit is None or not self._leaves_nccl_room:
            return self._limit
        return self._limit - len(degrees.sizes) * fabric_of(self._step.device).communicator

    def _fits(self, degrees: Degrees, needed: float) -> bool:
        return (limit := self._limit_for(degrees)) is None or needed <= limit

    def _costed(self, job: Job, *, whole: bool = False) -> Costed:
        gc.collect(0)  # or each trace would search all earlier ones' objects for ghosts
        step, degrees = self._step, Degrees.parse(job.parallel)
        whole |= self._sample is step.model
        model = replicate(step.model if whole else self._sample)
        recompute(model, job.checkpointing, blocks_of(model), step.device)
        args, kwargs = some_rows((step.args, step.kwargs), 0, job.micro_batch)
        accumulate = step.accumulate * job.splits
        calls = 1 if whole or uses_ddp(degrees) else accumulate  # DDP's last call differs from the others
        own = padded(
            dataclasses.replace(step, model=model, args=args, kwargs=kwargs, accumulate=accumulate // calls)
        )
        if (styles := self._styles.get((degrees.tp, whole))) is None:
            trace, self._styles[degrees.tp, whole] = trace_rank(own, degrees, self._network)
        else:
            trace = trace_under(own, degrees, self._network, styles)
        if whole:
            self._whole_traces[job] = trace
        return Costed(job, forecast(trace, Scale({}) if whole else self._scale, calls), not whole)

    def _out_of_reach(self, mesh: tuple[int, ...]) -> BudgetError:
        limit, self._limit = self._limit or 0, None
        remedies = "more devices", "a free-form plan from fit(mesh=), which also chunks"
        return out_of_reach(limit, self.run(mesh).trace, remedies)
