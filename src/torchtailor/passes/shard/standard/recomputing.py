"""Gradient checkpointing of every block, as trainers offer it."""

import warnings
from collections.abc import Iterable

from torch import nn

from torchtailor.hardware.devices import Device
from torchtailor.passes.checkpoint.transform import Checkpointing
from torchtailor.passes.own_checkpointing import checkpointed_layers, switch_on
from torchtailor.profiling.parallel.engines import blocks_of
from torchtailor.records.checkpoint import Recomputation, Recomputed
from torchtailor.records.parallel import CheckpointingKind
from torchtailor.runtime.forward_overrides import wrap
from torchtailor.state.replicas import replicate


def kinds_for(model: nn.Module) -> list[CheckpointingKind]:
    """Return the ways to train this model, the faster first."""
    if checkpointed_layers(model):
        return ["already"]
    with warnings.catch_warnings(action="ignore"):
        if switch_on(replicate(model)):
            return ["none", "own"]
    return ["none", "blocks"] if blocks_of(model) else ["none"]


def recompute(model: nn.Module, kind: CheckpointingKind, blocks: Iterable[str], device: Device) -> None:
    if kind == "own" or (kind == "already" and not checkpointed_layers(model)):
        switch_on(model)
    elif kind == "blocks":
        wrap(model, Checkpointing(Recomputation(tuple(map(Recomputed, blocks)))).wrappers(device))
