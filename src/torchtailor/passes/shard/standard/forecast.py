"""The peak and time of a whole model's rank, from a trace in which one layer stands in for its equals."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from torchtailor.ops.timing import overlapped
from torchtailor.passes.budget import required_bytes, room_at
from torchtailor.profiling.summary import Trace
from torchtailor.trace.attribution import Scope
from torchtailor.trace.ledger import Block


class Figures(NamedTuple):
    peak: int
    needed: int
    """The smallest budget that it keeps."""
    seconds: float
    exposed: float
    activations: int
    """The most that are alive at once, at least."""


class Scale(NamedTuple):
    """How a whole model exceeds its sample."""

    copies: Mapping[str, int]
    """For each layer of the sample's stacks, how many of the whole model's it stands for."""
    weights: float = 1.0
    trained: float = 1.0

    @classmethod
    def between(cls, sample: nn.Module, whole: nn.Module, stand_ins: Mapping[str, str]) -> "Scale":
        def ratio(trained_only: bool) -> float:
            sizes = [
                sum(w.nbytes for w in m.parameters() if w.requires_grad or not trained_only)
                for m in (whole, sample)
            ]
            return sizes[0] / max(sizes[1], 1)

        more, stacks = Counter(stand_ins.values()), {name.rpartition(".")[0] for name in stand_ins}
        layers = (
            f"{stack}.{key}".removeprefix(".")
            for stack in stacks
            for key, _ in sample.get_submodule(stack).named_children()
        )
        return cls({name: 1 + more[name] for name in layers}, ratio(False), ratio(True))


class _Visit(NamedTuple):
    """The ops from the first of one layer to the first of the next."""

    ops: range
    copies: int


def forecast(trace: Trace, scale: Scale, calls: int = 1) -> Figures:
    """Without `copies`, these are the trace's own figures. Its micro-batch stands for `calls` equal ones."""
    visits = _visits(trace, scale.copies)
    counts = [scale.trained if op.phase == "optimizer" else 1.0 for op in trace.ops]
    for visit in visits:
        counts[visit.ops.start : visit.ops.stop] = [visit.copies] * len(visit.ops)
    counts = [
        count * (1 if op.phase == "optimizer" else calls) for count, op in zip(counts, trace.ops, strict=True)
    ]
    peak, activations = _memory(trace, visits, scale, calls > 1)
    own_peak = max(trace.ledger.levels())
    needed = required_bytes(trace) + peak - own_peak + room_at(peak, trace) - room_at(own_peak, trace)
    return Figures(peak, needed, *_time(trace, counts), activations)


def _visits(trace: Trace, copies: Mapping[str, int]) -> list[_Visit]:
    @functools.cache
    def layer_of(scope: Scope) -> str | None:
        return next((name for name in scope.owners if name in copies), None)

    inside = [(at, (layer, op.phase)) for at, op in enumerate(trace.ops) if (layer := layer_of(op.scope))]
    runs = [(key[0], [at for at, _ in run]) for key, run in itertools.groupby(inside, lambda each: each[1])]
    ends = [ops[0] for _, ops in runs[1:]] + [len(trace.ops)]
    return [
        _Visit(range(ops[0], end if copies[layer] > 1 else ops[-1] + 1), copies[layer])
        for (layer, ops), end in zip(runs, ends, strict=False)
    ]


def _memory(trace: Trace, visits: list[_Visit], scale: Scale, accumulates: bool) -> tuple[int, int]:
    """What a layer allocates and the next one does not free is there once for each of its copies."""
    ops, events = trace.ops, trace.ledger.events
    freed = {block: at for at, (block, change) in enumerate(events) if change < 0}
    makers = {at: (visit, after) for visit, after in itertools.pairwise(visits) for at in visit.ops}

    def count(block: Block) -> float:
        if block.op is None:  # of the buffers, only DDP's buckets are large
            return {"parameters": scale.weights, "inputs": 1, "temporary": 1}.get(block.kind, scale.trained)
        if block.op in makers:
            visit, after = makers[block.op]
            if block.kind == "temporary" and ops[block.op].phase == "backward":
                return 1  # FSDP's buffers, which the first layer may free late
            return visit.copies if freed.get(block, len(events)) >= ops[after.ops[-1]].events else 1
        is_listed = block.op < len(ops) and "._foreach_" in ops[block.op].facts.name
        return scale.trained if is_listed and ops[block.op].phase == "optimizer" else 1

    changes = [(block, count(block) * change) for block, change in events]
    start = sum(count(block) * block.nbytes for block in trace.ledger.residents)
    if accumulates:  # the gradients are there already
        start += sum(change for block, change in changes if block.kind == "gradients" and block not in freed)
        changes = [
            (block, change * (block.kind != "gradients" or block in freed)) for block, change in changes
        ]
    levels = list(itertools.accumulate((change for _, change in changes), initial=start))
    held = list(
        itertools.accumulate((change * (b.kind == "activations") for b, change in changes), initial=0.0)
    )
    # Inside a stand-in, its copies' blocks come and go all at once. So follow the first and the last.
    own = trace.ledger.levels()
    for visit in (visit for visit in visits if visit.copies > 1):
        first, last = ops[visit.ops.start - 1].events, ops[visit.ops[-1]].events
        below = max(levels[first] - own[first], levels[last] - own[last])
        levels[first:last], held[first + 1 : last] = (
            [below + each for each in own[first:last]],
            [0] * (last - first - 1),
        )
    return int(max(levels)), int(max(held))


def _time(trace: Trace, counts: list[float]) -> tuple[float, float]:
    times = [
        time._replace(seconds=time.seconds * count, waiting=time.waiting * count, slack=time.slack * count)
        for time, count in zip((op.facts.time for op in trace.ops), counts, strict=True)
    ]
    total = sum(time.seconds for time in overlapped(times))
    exposed = sum(time.seconds for time in times if time.bound == "communication")
    # Collectives that fall behind show only in the last wait, which does not grow with the sample's layers.
    ends: dict[tuple[int, int, bool], float] = defaultdict(float)
    now = update = 0.0
    for op, time, count in zip(trace.ops, times, counts, strict=True):
        if traffic := op.facts.traffic:
            group = traffic.ranks, traffic.nodes, traffic.kind == "all-reduce"
            ends[group] = (ends[group] or now) + count * traffic.seconds
        now, update = now + time.busy, update + time.busy * (op.phase == "optimizer")
    backlog = max(max(ends.values(), default=0) + update - total, 0) if max(counts, default=1) > 1 else 0
    return total + backlog, exposed + backlog
