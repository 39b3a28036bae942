"""Memory over a step, and what holds it at the peak."""

import bisect
import math
from collections import defaultdict
from typing import get_args

import numpy as np
import torch

from torchtailor.records.profile import Holding, Shape, Timeline
from torchtailor.report.tree import any_layer
from torchtailor.trace.ledger import Block, Kind, Ledger
from torchtailor.trace.recorder import TracedOp

_MOST_SAMPLES = 600
_MOST_HOLDINGS = 25


def timeline(ledger: Ledger, ops: list[TracedOp]) -> Timeline:
    """A long step is cut into stretches, each shown by its highest op, so that no peak is lost."""
    rows = {kind: row for row, kind in enumerate(get_args(Kind))}
    changes = np.zeros((len(rows), len(ledger.events) + 1), dtype=np.int64)
    for block in ledger.residents:
        changes[rows[block.kind], 0] += block.nbytes
    kinds = [rows[block.kind] for block, _ in ledger.events]
    changes[kinds, range(1, len(kinds) + 1)] = [change for _, change in ledger.events]
    levels = changes.cumsum(axis=1)[:, [op.events for op in ops]]
    totals, stride = levels.sum(axis=0), math.ceil(len(ops) / _MOST_SAMPLES) or 1
    chosen = [start + int(totals[start : start + stride].argmax()) for start in range(0, len(ops), stride)]
    by_kind = {kind: tuple(levels[row, chosen].tolist()) for kind, row in rows.items() if levels[row].any()}
    return Timeline(tuple(chosen), by_kind, _off_device(ledger, chosen))


def _off_device(ledger: Ledger, ops: list[int]) -> tuple[int, ...]:
    levels = [(0, 0), *ledger.off_device_levels()]
    found = tuple(levels[bisect.bisect(levels, op, key=lambda level: level[0]) - 1][1] for op in ops)
    return found if any(found) else ()


def holdings(alive: list[Block], ops: list[TracedOp]) -> tuple[Holding, ...]:
    """The largest groups of like storages."""
    groups: dict[tuple[str, str, str, Shape | None], list[Block]] = defaultdict(list)
    makers: dict[tuple[int | None, int, bool], tuple[str, Shape | None]] = {}
    for block in alive:
        if (key := (block.op, block.nbytes, block.is_scratch)) not in makers:
            makers[key] = _maker(block, ops)
        groups[block.kind, any_layer(block.scope.name) if block.scope else "", *makers[key]].append(block)
    found = []
    for (kind, layer, op, shape), blocks in groups.items():
        names = {block.scope.name for block in blocks if block.scope}
        module = names.pop() if len(names) == 1 else layer
        found.append(Holding(kind, module, op, shape, len(blocks), sum(block.nbytes for block in blocks)))
    return tuple(sorted(found, key=lambda holding: -holding.nbytes)[:_MOST_HOLDINGS])


def _maker(block: Block, ops: list[TracedOp]) -> tuple[str, Shape | None]:
    """The op that allocated a block, and which of its outputs that was. Scratch has no shape."""
    if block.op is None or block.op >= len(ops) or ops[block.op].scope is not block.scope:
        return "", None
    facts = ops[block.op].facts
    if block.is_scratch or not facts.output_shapes:
        return facts.name, None
    elements = block.nbytes / getattr(torch, facts.dtype).itemsize
    return facts.name, min(facts.output_shapes, key=lambda shape: abs(math.prod(shape) - elements))
