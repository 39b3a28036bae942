"""Filling a sharded model from a checkpoint. Each rank reads only its own pieces."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from torchtailor.errors import InputError
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.problem import Dims
from torchtailor.passes.shard.weights import slices_of
from torchtailor.passes.weight_files import (
    keys_for,
    materialise_buffers,
    reading,
    stored_names,
    stored_tensors,
)


def load_checkpoint(
    model: nn.Module, checkpoint: Any, dims: Mapping[str, Dims], comm: GroupCollectives
) -> None:
    """Load a rank's shards from `torch.distributed.checkpoint`, safetensors or `torch.save`."""
    with reading(checkpoint) as path:
        materialise_buffers(model, comm.device)
        if (path / ".metadata").is_file():
            _load_distributed(model, path)
            return
        tensors: dict[str, Any] = stored_names(model)
        for name, stored in stored_tensors(model, tensors, path):
            if name in dims:
                pieces = slices_of(dims[name], tuple(stored.tensor.shape), comm.rank)
                tensors[name].to_local().copy_(stored.tensor[pieces])
            else:
                tensors[name].copy_(stored.tensor)
            stored.unmap()


def _load_distributed(model: nn.Module, path: Path) -> None:
    from torch.distributed.checkpoint import CheckpointException, FileSystemReader, load

    reader = FileSystemReader(path)
    entries = reader.read_metadata().state_dict_metadata
    shapes = {key: tuple(entry.size) for key, entry in entries.items() if hasattr(entry, "size")}
    tensors = stored_names(model)
    wanted = {key: tensors[name].detach() for name, key in keys_for(model, tensors, shapes, path).items()}
    try:
        with warnings.catch_warnings(action="ignore"):  # that this process reads alone
            load(wanted, storage_reader=reader, no_dist=True)
    except CheckpointException as error:  # It is no `Exception`.
        raise InputError(f"Cannot read the checkpoint {path}: {error}") from error
