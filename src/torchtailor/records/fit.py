"""A mix of chunking and recomputation."""

from dataclasses import dataclass

from torchtailor.records.checkpoint import CheckpointRecord
from torchtailor.records.chunk import Rewrite
from torchtailor.records.offload import Offloaded, OffloadedState


@dataclass(frozen=True, repr=False)
class FitRecord(CheckpointRecord):
    loss_only: bool
    rewrites: tuple[Rewrite, ...]
    """Where a module is both chunked and recomputed, its loops lie inside the checkpoint."""
    loss_tile: int = 0
    """How many words of the vocabulary TRL's loss takes at a time, or 0 for as many as it would."""
    offloaded: Offloaded | None = None
    """Of activations. `None` if offloading was not allowed."""
    offloaded_state: OffloadedState | None = None
    skips_cache: bool = False
    """Whether training calls fill no cache of keys and values."""
