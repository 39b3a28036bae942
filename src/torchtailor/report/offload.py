"""What a plan offloads, in words."""

import math
from collections.abc import Iterator, Sequence
from typing import get_args

from rich.console import RenderableType

from torchtailor.records.offload import Offloaded, OffloadedState
from torchtailor.records.profile import Phase, ProfileRecord
from torchtailor.report.checkpoint import fold_names
from torchtailor.report.terminal import bullets
from torchtailor.units import format_bytes, format_seconds

_NAMES_SHOWN = 6


def offload_view(
    activations: Offloaded | None, state: OffloadedState | None, after: ProfileRecord
) -> RenderableType | None:
    lines = [*_activations(activations), *_state(state)]
    if not lines or not (place := activations or state):
        return None
    waits = [op for op in after.ops if op.name.startswith("offload.")]
    moved = sum(math.prod(op.input_shapes[0]) for op in waits)
    by_phase = {phase: sum(op.seconds or 0 for op in waits if op.phase == phase) for phase in get_args(Phase)}
    where = ", ".join(
        f"{format_seconds(seconds)} in {phase}" for phase, seconds in by_phase.items() if seconds
    )
    waiting = f"waits for that: {where}" if where else "hides all of that behind its work"
    lines.append(f"At most {format_bytes(after.memory.offloaded)} are there at once.")
    lines.append(f"A step moves {format_bytes(moved)}, and {waiting}.")
    return bullets(f"Offloaded to {place.place}", lines)


def _names(names: Sequence[str]) -> str:
    folded = [name or "the model itself" for name in fold_names(names)]
    return (
        ", ".join(folded) if len(folded) <= _NAMES_SHOWN else f"{len(names):,} modules throughout the model"
    )


def _activations(record: Offloaded | None) -> Iterator[str]:
    if record and record.blocks:
        what = "The inputs of" if record.only_inputs else "All that is saved by"
        yield f"From forward until backward: {what.lower()} {_names(record.blocks[:-1])}."


def _state(record: OffloadedState | None) -> Iterator[str]:
    if record and record.weights:
        owners = list(dict.fromkeys(name for fetch in record.weights for name in fetch.owners))
        early = f"Up to {format_bytes(record.ahead)} come early" if record.ahead else "None come early"
        size = format_bytes(record.weight_bytes)
        yield f"Except while their modules run: {size} of weights, those of {_names(owners)}. {early}."
    if record and record.optimizer:
        but = f", but for those of {len(record.kept):,} parameters" if record.kept else ""
        yield (
            f"Except in their turn of the optimizer's step: gradients and optimizer state{but}. "
            "Train with plan.wrap(optimizer)."
        )
