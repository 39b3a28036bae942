"""Puts a model's weights where its plan wants them, from memory or from a checkpoint, if there is room."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from torchtailor._torch.module_tables import own_tensors
from torchtailor._torch.storage import become, with_class_of
from torchtailor.errors import InputError, PlanError
from torchtailor.graph.state import model_tensors
from torchtailor.hardware.host_memory import free_ram
from torchtailor.passes.offload.gradients import OffloadedGradient
from torchtailor.passes.offload.optimizer import set_policies
from torchtailor.passes.offload.places import FEWEST_BYTES, DiskSlot, Place
from torchtailor.passes.offload.state import StateOffloading
from torchtailor.passes.offload.storages import (
    Lease,
    movable_of,
    offload,
    readable,
    resting_on,
    restore,
    rests_readable,
)
from torchtailor.passes.weight_files import (
    StoredWeight,
    materialise_buffers,
    reading,
    stored_names,
    stored_tensors,
)
from torchtailor.runtime import coverage
from torchtailor.state.quantized import own_weights, packed_in
from torchtailor.state.replicas import replicate
from torchtailor.trace.layout import Layout
from torchtailor.units import format_bytes


def placed(
    model: nn.Module,
    offloading: StateOffloading,
    most_offloaded: int,
    checkpoint: Any,
    *,
    inplace: bool,
    is_for_gpu: bool,
) -> nn.Module:
    """Return the model or a replica, with the plan's weights off the device.

    One that is in the CPU's memory or in a checkpoint, because it cannot fit, goes to this machine's GPU.
    """
    record, leaving = offloading.record, list(offloading.weights_in(model))
    gpu = (
        torch.device("cuda", torch.cuda.current_device())
        if is_for_gpu and torch.cuda.is_available()
        else None
    )
    is_meta = any(weight.is_meta for weight in leaving)
    if record and most_offloaded and not (is_meta and checkpoint is None):
        # Those in a checkpoint stay there until they are trained, and others may have gone already.
        stays = checkpoint is not None and record.place == "disk"
        there = {w.untyped_storage() for w in leaving if movable_of(w) or (stays and not record.optimizer)}
        require_room(offloading.place, most_offloaded - sum(storage.nbytes() for storage in there))
    if checkpoint is not None:
        loaded = _loaded(model, offloading, checkpoint, gpu or torch.device("cpu"))
        result = _given_to(model, loaded) if inplace else loaded
    elif gpu and leaving and all(weight.is_cpu for weight in leaving):
        result = _on_gpu(model if inplace else replicate(model, _alias), offloading, gpu)
    else:
        result = model if inplace else replicate(model)
    if record:
        offload(offloading.weights_in(result), offloading.place, "parameters")
        offloading.mark(result, "")
        if not all(map(rests_readable, offloading.weights_in(result))):
            for name in {owner for fetch in record.weights for owner in fetch.owners}:
                _StateDictHooks().register(result.get_submodule(name))
    return result


class _StateDictHooks:
    """Lets a module save and load those weights of its own that a GPU cannot reach where they rest."""

    def register(self, module: nn.Module) -> None:
        module.register_state_dict_post_hook(functools.partial(self._after_saving))  # torch marks the hook
        module.register_load_state_dict_pre_hook(self._before_loading)
        module.register_load_state_dict_post_hook(self._after_loading)

    def _after_saving(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        keys = (prefix + name for name in own_tensors(module))
        state.update({key: readable(state[key]) for key in keys if type(state.get(key)) is Tensor})

    def _before_loading(self, module: nn.Module, *_: object) -> None:
        self._lease = Lease()
        self._lease.hold(list(filter(None, map(movable_of, own_weights(module)))), to_write=True)

    def _after_loading(self, *_: object) -> None:
        vars(self).pop("_lease", Lease()).hold()


def require_room(place: Place, nbytes: int) -> None:
    if place.name == "host":
        where, free = "host memory", free_ram()
    else:
        where = place.folder or tempfile.gettempdir()
        try:
            Path(where).mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=where).close()
        except OSError as error:
            raise InputError(f"Cannot offload to {where}: {error.strerror}.") from None
        free, path = shutil.disk_usage(where).free, Path(where).resolve()
        mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
        if (
            nbytes
            and mounts
            and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype == "tmpfs"
        ):
            coverage.warn(
                f"{where} is in memory (tmpfs), so offloading there frees none. Give apply a folder=."
            )
    if nbytes > free:
        raise PlanError(
            f"The plan offloads {format_bytes(nbytes)} to {where}, which has {format_bytes(free)} free. "
            "Make room, or plan with a lower offload_budget."
        )


def _alias(tensor: Tensor) -> Tensor:
    return with_class_of(tensor, tensor.detach())


def _on_gpu(model: nn.Module, offloading: StateOffloading, gpu: torch.device) -> nn.Module:
    if any(map(packed_in, model.modules())):
        raise PlanError(
            "Quantised layers repack their weights for a GPU. Load the model there, and then apply."
        )
    offload(offloading.weights_in(model), offloading.place, "parameters", gpu)
    return model.to(gpu)


def _loaded(
    model: nn.Module, offloading: StateOffloading, checkpoint: Any, device: torch.device
) -> nn.Module:
    """Return a replica with a checkpoint's weights. It need not have a part that has values, like LoRA."""
    tensors = stored_names(model)
    if odd := [name for name, tensor in tensors.items() if type(tensor) not in (Tensor, nn.Parameter)]:
        raise PlanError(
            f"{odd[0]!r} is a {type(tensors[odd[0]]).__name__}, which only its own library can load. "
            "Load the model with that, and apply the plan without checkpoint=."
        )
    with_values = [name for name, tensor in tensors.items() if not tensor.is_meta]
    is_blank = any(weight.is_meta for weight in model.parameters())
    leaving, values = set(map(id, offloading.weights_in(model))), {}
    with reading(checkpoint) as path, torch.inference_mode(False):
        for name, stored in stored_tensors(model, tensors, path, with_values if is_blank else ()):
            old = tensors[name]
            place = offloading.place if id(old) in leaving and old.nbytes >= FEWEST_BYTES else None
            values[id(old)] = with_class_of(old, _value(stored, old, place, device))
    result = replicate(model, lambda old: values[id(old)] if id(old) in values else _moved(old, device))
    materialise_buffers(result, device)
    return result


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return (
        tensor
        if tensor.is_meta or tensor.device == device
        else with_class_of(tensor, tensor.detach().to(device))
    )


def _value(stored: StoredWeight, like: Tensor, place: Place | None, device: torch.device) -> Tensor:
    is_as_stored = stored.tensor.dtype == like.dtype and like.is_contiguous()
    if place and place.name == "disk" and stored.extent and is_as_stored:
        layout = Layout.of(stored.tensor)
        return resting_on(DiskSlot(stored.extent), place, layout, device, like.nbytes)
    value = torch.empty_like(like, device="cpu" if place else device, requires_grad=False).copy_(
        stored.tensor
    )
    stored.unmap()
    if place:
        offload([value], place, "parameters", device)
    return value.detach()


def _given_to(model: nn.Module, loaded: nn.Module) -> nn.Module:
    """Give a model its replica's tensors. Parameters stay the same objects, for an optimizer's sake."""
    new, swapped = model_tensors(loaded), set[int]()
    for slot, old in model_tensors(model).items():
        if slot.kind != "parameter":
            slot.table(model)[slot.attribute] = new[slot]
        elif id(old) not in swapped and new[slot] is not old:
            swapped.add(id(old))
            become(old, new[slot])
    return model


def _weights(model: nn.Module) -> list[Tensor]:
    return [weight for module in model.modules() for weight in own_weights(module)]


def bring_back(model: nn.Module, except_for: Collection[object] = ()) -> None:
    """Undo `placed`, and all that the model's calls have moved. A CPU goes on reading a checkpoint."""
    pairs = ((weight, movable_of(weight)) for weight in _weights(model))
    restore(
        weight for weight, movable in pairs if movable not in except_for and not _is_in_checkpoint(weight)
    )
    for weight in model.parameters():
        if type(weight.grad) is OffloadedGradient:
            weight.grad = weight.grad.clone()
    set_policies(() if except_for else model.parameters(), None)


def _is_in_checkpoint(weight: Tensor) -> bool:
    slot = getattr(movable_of(weight), "slot", None)
    return isinstance(slot, DiskSlot) and slot.extent.file.is_private and weight.is_cpu


@contextlib.contextmanager
def weights_kept_in_place(model: nn.Module) -> Iterator[None]:
    """Bring back afterwards those weights that the block offloads."""
    before = set(filter(None, map(movable_of, _weights(model))))
    try:
        yield
    finally:
        bring_back(model, before)
