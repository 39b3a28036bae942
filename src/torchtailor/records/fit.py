"""A mix of chunking and recomputation."""

from dataclasses import dataclass

from torchtailor.records.checkpoint import CheckpointRecord
from torchtailor.records.chunk import Rewrite


@dataclass(frozen=True, repr=False)
class FitRecord(CheckpointRecord):
    loss_only: bool
    rewrites: tuple[Rewrite, ...]
    """Where a module is both chunked and recomputed, its loops lie inside the checkpoint."""
