"""Offloading as a `Pass`, for `fit`: first the inputs of blocks, and then all that they save."""

import dataclasses
from collections.abc import Iterator

from torchtailor.errors import InputError
from torchtailor.passes.blocks import Outline
from torchtailor.passes.ladder import Ladder, Level
from torchtailor.passes.offload.activations import Offloading
from torchtailor.passes.sample import Unrepresentative
from torchtailor.passes.search import Base, Pass
from torchtailor.passes.stages import one_block_too_many, stages_of
from torchtailor.profiling.step import Step
from torchtailor.records.offload import OffloadedState
from torchtailor.units import parse_bytes


def requested(place: object, budget: object, step: Step) -> OffloadedState | None:
    """Check `fit`'s arguments, and return a record in which nothing is offloaded yet."""
    if place is None and budget is not None:
        raise InputError('offload_budget needs offload="host" or offload="disk" (--offload).')
    if place is None:
        return None
    if place not in ("host", "disk"):
        raise InputError(f'offload must be "host", "disk" or None, not {place!r}.')
    if place == "host" and step.device.backend == "cpu":
        raise InputError('offload="host" needs an accelerator. Name one as device=, or use offload="disk".')
    return OffloadedState(place, None if budget is None else parse_bytes(budget, "offload budget"))


def offload_pass(base: Base) -> Pass:
    allowed, sample, trace = base.stack[Offloading].record, base.sample, base.sampled.trace
    if allowed is None or allowed.budget == 0 or not sample.step.train:
        return base.next_pass()
    stages = stages_of(trace, Outline(sample.step.model, trace).blocks())
    blocks = tuple(name for stage in stages for name in stage if name)

    def levels(limit: int | None) -> Iterator[Level]:
        if limit and one_block_too_many(trace, stages, sample.measure(trace, stages), limit):
            return
        for only_inputs in (True, False) if len(blocks) > 1 else ():
            sampled = dataclasses.replace(allowed, blocks=blocks, only_inputs=only_inputs)
            every = (*(name for name in sample.alike(blocks) if name != blocks[-1]), blocks[-1])
            level = Level(Offloading(sampled), Offloading(dataclasses.replace(sampled, blocks=every)))
            if allowed.budget and sample.stand_ins:  # the whole model may fill a place that a sample does not
                tried = base.replacing(level.sampled, level.whole).sampled
                sent = tried.trace.ledger.most_off_device - trace.ledger.most_off_device
                if sent * len(every) / len(blocks) > allowed.budget:
                    if only_inputs:
                        raise Unrepresentative
                    return
            yield level

    return Ladder(base, levels)
