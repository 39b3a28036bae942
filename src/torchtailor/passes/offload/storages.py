"""Storages that last, and that rest off the device between their uses.

Only a storage's pointer changes, so its tensors, their views and autograd's graphs stay what they were. At
rest it points to the offloaded bytes themselves: a CPU reads a mapped file, and a GPU reads pinned memory
over its bus. So a use that no schedule foresaw is slow, and never wrong. Only a GPU's file raises.
"""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor, UntypedStorage

from torchtailor._torch import checks
from torchtailor._torch.autograd import has_gradient_hooks, running_node
from torchtailor._torch.dispatch import past_modes, unintercepted
from torchtailor._torch.live import after_backward, current_watcher, is_profiling
from torchtailor._torch.recompute import version_of
from torchtailor._torch.storage import OFFLOADED, owns_memory, seal, storage_at, swap_data
from torchtailor.errors import PlanError
from torchtailor.passes import mapped_files
from torchtailor.passes.offload.heap import note_freed
from torchtailor.passes.offload.places import (
    FEWEST_BYTES,
    DiskSlot,
    PinnedSlot,
    Place,
    TracedSlot,
    bytes_of,
    recorder_now,
)
from torchtailor.trace.layout import Layout
from torchtailor.trace.ledger import Kind
from torchtailor.trace.values import is_ghost

_MOVABLE, _FORMER_SLOT = "_torchtailor_movable", "_torchtailor_former_slot"
_ON_DISK = (
    "this tensor is offloaded to disk, where a GPU cannot read it. Use it through the fitted model, its "
    "state_dict or plan.wrap's optimizer, or take the plan off with plan.remove"
)
_lock = threading.RLock()


class Movable:
    """A storage with a slot off the device. It is on the device while any `Lease` holds it."""

    slot: TracedSlot | PinnedSlot | DiskSlot
    weights_sent: ClassVar[int] = 0
    """Counts up whenever any plan offloads a weight, which another plan may want to keep."""

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage: Callable[[], UntypedStorage | None] = weakref.ref(storage)
        self.nbytes, self.leases, self.is_here = storage.nbytes(), 0, True
        self.successor: weakref.ref[Movable] | None = None
        """Of a gradient: the one that backward made next."""
        setattr(storage, _MOVABLE, self)

    def fetch(self, *, to_write: bool = False) -> None:
        """Start to bring it, unless it is here."""
        raise NotImplementedError

    def wait(self) -> None:
        """Make it ready for use."""
        raise NotImplementedError

    def send(self) -> None:
        """Start to save what has been written to it."""
        raise NotImplementedError

    def leave(self) -> None:
        """Free its memory on the device. If its bytes cannot be saved, raise and keep them."""
        raise NotImplementedError

    def restore(self) -> None:
        """Make it a plain storage again."""
        raise NotImplementedError


class _Traced(Movable):
    slot: TracedSlot

    def __init__(self, storage: UntypedStorage, slot: TracedSlot, kind: Kind) -> None:
        super().__init__(storage)
        self.slot, self._kind, self._ledger = slot, kind, slot.recorder.ledger
        block = self._ledger.use(storage)
        block.kind = kind
        if block.scope is None:  # in a steady state, an earlier step has sent it
            slot.backdate()
            self._ledger.start_off_device(storage)
            self.is_here = False

    def fetch(self, *, to_write: bool = False) -> None:
        if not self.is_here and (storage := self.storage()) is not None:
            recorder, self.is_here = self.slot.recorder, True
            self._ledger.arrive(storage, recorder.attribution.locate(running_node())[0], len(recorder.ops))
            self.slot.read()

    def wait(self) -> None:
        self.slot.wait()

    def send(self) -> None:
        if self.is_here:
            self.slot.write()

    def leave(self) -> None:
        self.slot.wait()
        if self.is_here and (storage := self.storage()) is not None:
            self._ledger.leave(storage, self._kind)
            self.is_here = False

    def restore(self) -> None:
        self.fetch()
        self.wait()
        delattr(self.storage(), _MOVABLE)


class _Real(Movable):
    slot: PinnedSlot | DiskSlot

    def __init__(
        self, tensor: Tensor, slot: PinnedSlot | DiskSlot, place: Place, *, is_resting: bool
    ) -> None:
        super().__init__(storage := tensor.untyped_storage())
        self.slot, self._place, self._device = slot, place, storage.device
        self.is_here, self._is_saved = not is_resting, is_resting
        self._has_memory = not is_resting
        """Whether the storage points to memory of the device's own."""
        self._is_updated = False
        """Whether it has come for an update, whose temporary tensors are about as large."""
        self._buffer: Tensor | None = None
        self._tensor, self._version = weakref.ref(tensor), version_of(tensor)
        if is_resting:
            setattr(storage, OFFLOADED, True)

    @property
    def _is_mapped(self) -> bool:
        """Whether to compute on the file's own pages, which spares a CPU the copy."""
        return mapped_files.PAGES_ON_DEMAND and self._device.type == "cpu" and not self._has_memory

    def _was_written(self) -> bool:
        """Return whether its tensor has changed since the last call, as in a user's hook."""
        before, tensor = self._version, self._tensor()
        self._version = before if tensor is None else version_of(tensor)
        return self._version != before

    def fetch(self, *, to_write: bool = False) -> None:
        if self.is_here or self.storage() is None:
            return
        self._was_written()
        if isinstance(self.slot, DiskSlot) and (file := self.slot.extent.file).has_changed():
            raise PlanError(
                f"{file.name} has been overwritten, and the model reads its weights from there. Apply the "
                "plan again, and save to another file while a model uses this one."
            )
        if self._is_mapped and isinstance(self.slot, DiskSlot):
            # No allocator sees mapped pages, so a profiler is shown as many bytes, which nothing touches.
            buffer = self._new_buffer() if is_profiling() or current_watcher() else None
            self.slot.populate(to_write=to_write)
        else:
            self._keep_writes_to_checkpoint()
            self.slot.read(buffer := self._new_buffer())
        self._buffer, self.is_here, self._is_updated = buffer, True, to_write

    def _new_buffer(self) -> Tensor:
        with past_modes():
            return torch.empty(self.nbytes, dtype=torch.uint8, device=self._device)

    def wait(self) -> None:
        self.fetch()
        self._finish_copy()
        if not (self._has_memory or self._is_mapped) and (storage := self.storage()) is not None:
            if self._was_written():  # while it was on its way
                self._buffer, self.is_here = None, False
                return self.wait()
            assert self._buffer is not None
            swap_data(storage, self._buffer.untyped_storage())
            self._has_memory = True
        return None

    def _finish_copy(self) -> None:
        try:
            self.slot.wait()
        except PlanError:
            if self._has_memory:
                self._is_saved = False
            else:
                self._buffer, self.is_here = None, False
            raise

    def send(self) -> None:
        if self._has_memory and (storage := self.storage()) is not None:
            self._finish_copy()
            self._is_saved = False
            self._was_written()
            if isinstance(self.slot, DiskSlot) and self.slot.extent.file.is_private:
                self.slot = self._new_slot()
            self.slot.write(bytes_of(storage))
            self._is_saved = True

    def leave(self) -> None:
        if (storage := self.storage()) is None:
            return
        # A hook that steps in backward may write through `data`, which no version shows.
        is_hooked = (tensor := self._tensor()) is not None and has_gradient_hooks(tensor)
        if self._was_written() or not self._is_saved or is_hooked:
            self.send()
        self._finish_copy()
        has_freed, self._is_updated = self._has_memory or self._is_updated, False
        if self._has_memory:
            swap_data(storage, resting_storage(self.slot, self._device, self.nbytes))
            if not is_readable(self.slot, self._device):
                seal(storage, _ON_DISK)
            self._has_memory = False
            _mark(storage, is_offloaded=True)
        elif self._is_mapped and isinstance(self.slot, DiskSlot):
            self._keep_writes_to_checkpoint()
            self.slot.extent.unmap()
        self._buffer, self.is_here = None, False
        if has_freed and self._device.type == "cpu":
            note_freed(self.nbytes)

    def restore(self) -> None:
        storage = self.storage()
        assert storage is not None
        if self._is_mapped:
            with unintercepted():
                swap_data(storage, bytes_of(storage).clone().untyped_storage())
        else:
            self.wait()
        delattr(storage, _MOVABLE)
        _mark(storage, is_offloaded=False)
        if self._device.type == "cpu":  # an array that was taken meanwhile still views the file
            setattr(storage, _FORMER_SLOT, self.slot)
        self.storage, self._buffer = lambda: None, None  # a graph's schedule may still list it

    def _keep_writes_to_checkpoint(self) -> None:
        """Move to a file of our own if the bytes are a user's file's, and somebody has changed them."""
        storage, old = self.storage(), self.slot
        if isinstance(old, DiskSlot) and old.extent.differs_from_file() and storage is not None:
            slot = self._new_slot()
            slot.write(old.extent.tensor())
            slot.wait()
            self.slot = slot
            swap_data(storage, resting_storage(slot, self._device, self.nbytes))
            old.extent.unmap()

    def _new_slot(self) -> PinnedSlot | DiskSlot:
        slot = self._place.slot(self.nbytes, self._device)
        assert not isinstance(slot, TracedSlot)
        return slot


def _mark(storage: UntypedStorage, *, is_offloaded: bool) -> None:
    if is_offloaded != hasattr(storage, OFFLOADED):
        setattr(storage, OFFLOADED, True) if is_offloaded else delattr(storage, OFFLOADED)
        if watcher := current_watcher():
            watcher.resized(storage)


def is_readable(slot: object, device: torch.device) -> bool:
    """Return whether the device's kernels can read a slot where it is."""
    return not isinstance(slot, DiskSlot) or device.type == "cpu"


def resting_storage(slot: PinnedSlot | DiskSlot, device: torch.device, nbytes: int) -> UntypedStorage:
    checks.storage_swaps()
    if isinstance(slot, PinnedSlot):
        slot.lend()
    return storage_at(slot.address if is_readable(slot, device) else None, device, nbytes, _ON_DISK)


def movable_of(tensor: Tensor) -> Movable | None:
    return getattr(tensor.untyped_storage(), _MOVABLE, None) if _is_dense(tensor) else None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def can_move(tensor: Tensor) -> bool:
    """Return whether a tensor is large enough, and in memory that no other process or allocator manages."""
    if not (_is_dense(tensor) and owns_memory(tensor)) or tensor.untyped_storage().nbytes() < FEWEST_BYTES:
        return False
    if recorder_now():
        return is_ghost(tensor)
    return not (getattr(tensor, "is_paged", False) or (tensor.is_cpu and tensor.is_shared()))


def enrol(tensor: Tensor, place: Place, kind: Kind) -> Movable:
    """Give a tensor's storage a slot. It leaves once a lease has held it, and let it go."""
    slot = place.slot(tensor.untyped_storage().nbytes(), tensor.device)
    if isinstance(slot, TracedSlot):
        return _Traced(tensor.untyped_storage(), slot, kind)
    return _Real(tensor, slot, place, is_resting=False)


def resting_on(
    slot: PinnedSlot | DiskSlot, place: Place, layout: Layout, device: torch.device, nbytes: int
) -> Tensor:
    """Return a tensor of this device whose bytes are those that the slot has."""
    tensor = layout.on(resting_storage(slot, device, nbytes))
    _Real(tensor, slot, place, is_resting=True)
    return tensor


def offload(
    tensors: Iterable[Tensor], place: Place, kind: Kind, device: torch.device | None = None
) -> list[Movable]:
    """Send off the device those tensors that can go and have not yet. With `device`, they become its own."""
    by_storage: dict[UntypedStorage, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if movable_of(tensor) or can_move(tensor):
            by_storage[tensor.untyped_storage()].append(tensor)
    found = []
    with _lock:
        while by_storage:  # one at a time, so that each is freed before the next is copied
            sharing = by_storage.pop(next(iter(by_storage)))
            movable = movable_of(sharing[0])
            if movable is None or (device and device != sharing[0].device):
                movable = _offload(sharing, place, kind, device or sharing[0].device)
                Movable.weights_sent += kind == "parameters" and not recorder_now()
            elif isinstance(movable, _Real):
                movable._tensor = weakref.ref(sharing[0])
            found.append(movable)
    return found


def _offload(tensors: Sequence[Tensor], place: Place, kind: Kind, device: torch.device) -> Movable:
    storage = tensors[0].untyped_storage()
    if recorder_now() or (storage.resizable() and storage.device == device):
        (movable := enrol(tensors[0], place, kind)).send()
        movable.leave()
        return movable
    # NumPy or a mapped file may have this memory too, so the tensors get another storage.
    slot = place.slot(storage.nbytes(), device)
    assert not isinstance(slot, TracedSlot)
    slot.write(bytes_of(storage))
    slot.wait()
    resting = resting_storage(slot, device, storage.nbytes())
    for tensor in tensors:
        with unintercepted(), torch.inference_mode(tensor.is_inference()):
            tensor.data = Layout.of(tensor).on(resting)
    return _Real(tensors[0], slot, place, is_resting=True)


def restore(tensors: Iterable[Tensor]) -> None:
    """Bring those tensors that are offloaded back to the device for good, unless they are in use."""
    with _lock:
        for tensor in tensors:
            if (movable := movable_of(tensor)) and not movable.leases:
                movable.restore()


def rests_readable(tensor: Tensor) -> bool:
    movable = movable_of(tensor)
    return movable is None or is_readable(movable.slot, tensor.device)


def readable(tensor: Tensor) -> Tensor:
    """Return the tensor, or else the mapped file's if its own device cannot read it."""
    movable = movable_of(tensor)
    if movable is None or movable.is_here or is_readable(movable.slot, tensor.device):
        return tensor
    assert isinstance(movable.slot, DiskSlot)
    return Layout.of(tensor).on(movable.slot.extent.tensor().untyped_storage())


class Lease:
    """Keeps some storages on the device."""

    def __init__(self) -> None:
        self._held: dict[Movable, None] = {}
        self._ends_with_backward = False

    def hold(
        self, now: Sequence[Movable] = (), soon: Iterable[Movable] = (), *, to_write: bool = False
    ) -> None:
        """Let go of all others, make those for `now` ready, and start to fetch those for `soon`."""
        wanted = dict.fromkeys((*now, *soon))
        with _lock:
            unwanted = [each for each in self._held if each not in wanted]
            for each in unwanted:
                del self._held[each]
                each.leases -= 1
            _leave([each for each in unwanted if not each.leases])
            for each in wanted:
                if each not in self._held:
                    self._held[each] = None
                    each.leases += 1
                    each.fetch(to_write=to_write)
            for each in now:
                each.wait()

    def end_with_backward(self) -> None:
        """Let go when the running backward pass ends, even in an error."""
        if not self._ends_with_backward:
            self._ends_with_backward = True
            after_backward(_EndOfBackward(self))


def _leave(movables: Sequence[Movable]) -> None:
    """Let each one leave, whether or not the others can."""
    with contextlib.ExitStack() as stack:
        for each in reversed(movables):
            stack.callback(each.leave)


class _EndOfBackward:
    def __init__(self, lease: Lease) -> None:
        self._lease: Lease | None = lease

    def __call__(self) -> None:
        lease, self._lease = self._lease, None
        if lease is not None:
            lease._ends_with_backward = False
            lease.hold()

    def __del__(self) -> None:
        with contextlib.suppress(PlanError):  # the pass has failed, and raises its own
            self()


@contextlib.contextmanager
def leased() -> Iterator[Lease]:
    lease = Lease()
    try:
        yield lease
    finally:
        lease.hold()
