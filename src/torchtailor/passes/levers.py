"""The levers of `fit`, and their order."""

import functools
from collections.abc import Collection, Iterable

from torchtailor.passes.checkpoint.search import Checkpointer
from torchtailor.passes.checkpoint.transform import Checkpointing
from torchtailor.passes.chunk.levels import chunk_pass
from torchtailor.passes.chunk.runtime import Chunking
from torchtailor.passes.loss_tiles import LossTiles, loss_tiles_pass
from torchtailor.passes.offload.activations import Offloading
from torchtailor.passes.offload.planner import StatePlanner
from torchtailor.passes.offload.search import offload_pass
from torchtailor.passes.offload.state import StateOffloading
from torchtailor.passes.progress import Progress
from torchtailor.passes.search import Planner, PlanSearch
from torchtailor.passes.transform import Transform
from torchtailor.passes.unread_cache import CacheOff
from torchtailor.profiling.step import Step
from torchtailor.records.checkpoint import Recomputation
from torchtailor.records.chunk import Rewrite
from torchtailor.records.offload import Offloaded, OffloadedState


def in_order(
    rewrites: tuple[Rewrite, ...], again: Recomputation, *, loss_only: tuple[str, ...] = ()
) -> tuple[Transform, ...]:
    """Return the transforms, innermost first: a module's loops lie inside its checkpoint."""
    return Chunking(rewrites, loss_only), Checkpointing(again)


def planner_for(
    step: Step,
    progress: Progress,
    outermost: Iterable[Transform] = (),
    *,
    loss_only: bool,
    offload: OffloadedState | None = None,
    chunkable: Collection[str] | None = None,
) -> PlanSearch:
    """Return the search for a step whose batch is padded. `chunkable` names the only modules to chunk."""
    # In the order in which they choose. Checkpointing has the finest steps, so it comes last.
    passes = loss_tiles_pass, functools.partial(chunk_pass, only=chunkable), offload_pass, Checkpointer
    idle, last = (
        in_order((), Recomputation(), loss_only=step.entry_names if loss_only else ()),
        tuple(outermost),
    )

    cache = CacheOff.for_step(step, loss_only=loss_only)

    def beside(state: StateOffloading, room: int | None) -> Planner:
        activations = Offloading(Offloaded(offload.place, room) if offload else None)
        return Planner(step, (*idle, activations, state, LossTiles(), cache, *last), passes, progress)

    return StatePlanner(step, offload, beside, progress) if offload else beside(StateOffloading(), None)
