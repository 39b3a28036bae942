"""From a record of what to recompute to the wrappers that do it."""

import dataclasses

from torchtailor.passes.checkpoint.block import Observer, Recompute
from torchtailor.passes.switchboard import Wrappers
from torchtailor.passes.twin import Wrapper
from torchtailor.records.checkpoint import Recomputation


def wrappers_of(recomputation: Recomputation, observer: Observer | None = None) -> Wrappers:
    def wrapper(name: str, keep: dict[str, int]) -> Recompute:
        return Recompute(name, keep, copies_inputs=name in recomputation.copies_inputs, observer=observer)

    found = {
        block.module: [wrapper(block.module, {kept.label: kept.nbytes for kept in block.keep})]
        for block in recomputation.blocks
    }
    for segment in recomputation.segments:
        for position, name in enumerate(segment):
            own, is_last = found.setdefault(name, []), position == len(segment) - 1
            # Nothing waits for the last one's output, so it needs no second checkpoint around its own.
            outer = own.pop() if is_last and own else wrapper(name, {})
            own.append(dataclasses.replace(outer, takes_over=position > 0, hands_over=not is_last))
    return found


def stacked(inner: Wrappers, outer: Wrappers) -> dict[str, list[Wrapper]]:
    return {name: [*inner.get(name, ()), *outer.get(name, ())] for name in (*inner, *outer)}
