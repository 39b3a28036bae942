"""Sends what a block saves for backward off the device, and fetches it one block ahead of its use.

Memory follows a fixed schedule, whatever the copies' speed. A block's input is sent while the block runs, and
all else that it saves while the next one does. Each is let go when that block returns.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchtailor._torch.autograd import open_checkpoint, own_saving_hooks, running_node
from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.frames import as_compiled
from torchtailor._torch.recompute import saving_hooks, version_of, version_witness, views_a_weight
from torchtailor._torch.storage import dense_parts, storage_key
from torchtailor.errors import PlanError
from torchtailor.hardware.devices import Device
from torchtailor.passes.offload.heap import note_freed
from torchtailor.passes.offload.places import (
    FEWEST_BYTES,
    Place,
    Slot,
    TracedSlot,
    bytes_of,
    footprint,
    recorder_now,
    run_locals,
)
from torchtailor.records.offload import Offloaded
from torchtailor.runtime.forward_overrides import Wrappers
from torchtailor.runtime.overrides import Forward
from torchtailor.trace.folding import forget_values
from torchtailor.trace.layout import Layout
from torchtailor.trace.nesting import tensors_inside


@dataclass(frozen=True)
class Offloading:
    """The `Transform` that offloads saved activations."""

    record: Offloaded | None = None
    folder: str | None = None

    def wrappers(self, device: Device) -> Wrappers:
        blocks = self.record.blocks if self.record else ()
        return {name: [_Offload(self, name == blocks[0], name == blocks[-1])] for name in blocks}

    def send(self, source: Tensor) -> Slot:
        assert self.record is not None
        slot = Place(self.record.place, self.folder).slot(len(source), source.device)
        slot.write(source)
        if (
            (recorder := recorder_now())
            and (block := recorder.ledger.find(source.untyped_storage()))
            and block.scope
        ):
            recorder.offloaded[block] = block.scope
        return slot


class _Stored:
    """One storage that autograd needs, wherever it is now."""

    def __init__(self, tensor: Tensor, group: "_Group") -> None:
        self.slot: Slot | None = None
        self.group, self._data = group, bytes_of(tensor.untyped_storage())
        self.nbytes, self._device = len(self._data), tensor.device
        self.is_here, self._is_moving, self._original = True, False, weakref.ref(tensor.untyped_storage())

    def send(self, offloading: Offloading) -> None:
        assert offloading.record is not None
        place, budget, away = offloading.record.place, offloading.record.budget, _sent()
        if self.slot or self.group.is_needed:
            return
        if budget is None or sum(footprint(place, each.nbytes) for each in (self, *away)) <= budget:
            self.slot, self._is_moving = offloading.send(self._data), True
            away.add(self)

    def let_go(self) -> None:
        if self.slot and self.is_here and not self.group.is_needed:
            self._wait()
            del self._data
            self.is_here = False
            if self._device.type == "cpu" and not isinstance(self.slot, TracedSlot):
                note_freed(self.nbytes)

    def prefetch(self) -> None:
        if not self.is_here and (storage := self._original()) is not None:  # somebody else has kept it
            self._data, self.is_here = bytes_of(storage), True
        elif self.slot and not self.is_here:
            self._data = torch.empty(self.nbytes, dtype=torch.uint8, device=self._device)
            self.is_here = self._is_moving = True
            if recorder_now():
                forget_values([self._data])
            self.slot.read(self._data)

    def view(self, layout: Layout) -> Tensor:
        self.group.need()
        self._wait()
        with unintercepted():
            return layout.on(self._data.untyped_storage())

    def _wait(self) -> None:
        if self.slot and self._is_moving:
            self.slot.wait()
            self._is_moving = False

    def __del__(self) -> None:
        if not isinstance(self.slot, TracedSlot):
            with contextlib.suppress(PlanError):
                self._wait()  # a copy may still be using our bytes


def _sent() -> weakref.WeakSet[_Stored]:
    """Return this thread's storages that have a copy off the device."""
    return run_locals().setdefault(_Stored, weakref.WeakSet())  # type: ignore[no-any-return]


class _Group:
    """All that one call of a block has saved."""

    def __init__(self, previous: "_Group | None") -> None:
        self.members: weakref.WeakValueDictionary[tuple[int, int], _Stored] = weakref.WeakValueDictionary()
        self.is_needed = False
        self._previous = previous and weakref.ref(previous)

    def need(self) -> None:
        """Fetch this block's storages, and then those of the one whose backward comes next."""
        if not self.is_needed:
            self.is_needed, previous = True, self._previous and self._previous()
            own, next_up = self.members.values(), previous.members.values() if previous else ()
            for stored in (*reversed(list(own)), *reversed(list(next_up))):
                stored.prefetch()


class _VersionChecked:
    """A saved tensor. With hooks, autograd leaves it to us to see that it has not been changed."""

    def __init__(self, tensor: Tensor, get: Callable[[], Tensor]) -> None:
        self._get, self._version = get, version_of(tensor)
        with unintercepted():  # one that stays needs no witness, and may be of a kind that has none
            self._witness = version_witness(tensor) if _key(tensor) else tensor.detach()

    def unpack(self) -> Tensor:
        if version_of(self._witness) != self._version:
            raise RuntimeError("a tensor that backward needs has been modified by an inplace operation")
        return self._get()


@dataclass(frozen=True)
class _Offload:
    offloading: Offloading
    is_first: bool
    is_last: bool

    def __call__(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        # An enclosing checkpoint keeps nothing anyway.
        if not torch.is_grad_enabled() or open_checkpoint() is not None or running_node() is not None:
            return as_compiled(forward, *args, **kwargs)
        previous: _Group | None = run_locals().get(_Group, lambda: None)()
        group, earlier = _Group(previous), previous.members if previous else {}
        for stored in list(earlier.values()):
            stored.send(self.offloading)
        with self._hooks(group, module, tensors_inside((args, kwargs))):
            output = as_compiled(forward, *args, **kwargs)
        for stored in (*earlier.values(), *group.members.values()):
            stored.let_go()
        if group.members:
            run_locals()[_Group] = weakref.ref(group)
        return output

    def _hooks(self, group: _Group, module: nn.Module, arguments: list[Tensor]) -> Any:
        assert self.offloading.record is not None
        only_inputs, (outer_pack, outer_unpack) = self.offloading.record.only_inputs, saving_hooks()
        inputs = {_key(t) for t in arguments if t.requires_grad and t.grad_fn is not None}
        if arguments and not self.is_first:  # it takes no gradient if all before it is frozen
            inputs.add(_key(arguments[0]))
        # Somebody else keeps these.
        with unintercepted():
            parts = (
                part for t in (*arguments, *module.parameters(), *module.buffers()) for part in dense_parts(t)
            )
            lasting = {storage_key(part.untyped_storage()) for part in parts} - inputs

        def pack(tensor: Tensor) -> Any:
            key = _key(tensor)
            if key in lasting or not key or (only_inputs and key not in inputs):
                return _VersionChecked(tensor, functools.partial(outer_unpack, outer_pack(tensor.detach())))
            if (stored := group.members.get((key, version_of(tensor)))) is None:
                stored = group.members[key, version_of(tensor)] = _Stored(tensor, group)
            if key in inputs and not self.is_last:
                stored.send(self.offloading)
            return _VersionChecked(tensor, functools.partial(stored.view, Layout.of(tensor)))

        return own_saving_hooks(pack, _VersionChecked.unpack)


def _key(tensor: Tensor) -> int:
    """Return the identity of a tensor's storage, or 0 if it is not one to offload."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    # FSDP frees a weight's storage, even while a copy is reading it.
    if not (is_plain and tensor.is_floating_point()) or tensor.is_neg() or views_a_weight(tensor):
        return 0
    storage = tensor.untyped_storage()
    return storage_key(storage) if storage.nbytes() >= FEWEST_BYTES else 0
