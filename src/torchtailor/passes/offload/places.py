"""Where offloaded bytes go. A copy runs beside the computation, until somebody waits for it."""

import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchtailor._torch.dispatch import current_handler, unintercepted
from torchtailor.errors import PlanError
from torchtailor.hardware.devices import Device
from torchtailor.passes.mapped_files import Extent, scratch_in
from torchtailor.records.offload import PlaceName
from torchtailor.trace.layout import Layout
from torchtailor.trace.recorder import Recorder
from torchtailor.trace.streams import Stream

FEWEST_BYTES = 1 << 14
"""A smaller tensor is not worth a copy."""

_DISK_BANDWIDTH = 1e9  # a solid-state drive's, in long writes
_OF_THE_BUS = 0.8
_PCIE = {(9, 0): 63e9, (8, 0): 31.5e9, (0, 0): 15.75e9}  # 16 lanes, by the GPU's compute capability
_thread = threading.local()


def bandwidth(place: PlaceName, device: Device) -> float:
    """Return the bytes a second that go to this place, or come back."""
    if place == "disk":
        return _DISK_BANDWIDTH
    bus = next(rate for capability, rate in _PCIE.items() if device.capability >= capability)
    return _OF_THE_BUS * min(bus, device.link_bandwidth)


def footprint(place: PlaceName, nbytes: int) -> int:
    """Return what so many bytes take there. torch rounds pinned memory up to a power of two."""
    return nbytes if place == "disk" else 1 << max(nbytes - 1, 0).bit_length()


def recorder_now() -> Recorder | None:
    """Return the recorder of the estimate that this thread is making, if any."""
    handler = current_handler()
    return handler if type(handler) is Recorder else None


def run_locals() -> dict[Hashable, Any]:
    """Return this thread's variables. A trace has its own."""
    return recorder.locals if (recorder := recorder_now()) else vars(_thread)  # type: ignore[return-value]


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    with unintercepted():
        return Layout(torch.uint8, 0, (storage.nbytes(),), (1,)).on(storage)


class Slot(Protocol):
    """Room for some bytes off the device. It has one copy under way at most, from or to a flat tensor."""

    def write(self, source: Tensor) -> None: ...

    def read(self, into: Tensor) -> None: ...

    def wait(self) -> None:
        """Order the computation after the copy. Only then may its tensor be changed or freed."""


class Place(NamedTuple):
    name: PlaceName
    folder: str | None = None

    def slot(self, nbytes: int, device: torch.device) -> "TracedSlot | PinnedSlot | DiskSlot":
        if recorder := recorder_now():
            return TracedSlot(nbytes, self.name, recorder)
        if self.name == "disk":
            try:
                return DiskSlot(scratch_in(self.folder, os.getpid()).reserve(nbytes))
            except OSError as error:
                raise _failure(self.folder or tempfile.gettempdir(), error) from None
        if device.type == "cpu":
            raise PlanError("This plan offloads to the host, so the model must be on an accelerator.")
        return PinnedSlot(nbytes, device)


class TracedSlot:
    """Books its bytes and its copies' time in a trace."""

    def __init__(self, nbytes: int, place: PlaceName, recorder: Recorder) -> None:
        self.recorder, self._nbytes, self._place = recorder, nbytes, place
        self._done: float | None = None
        size, changes, ops = footprint(place, nbytes), recorder.ledger.off_device, recorder.ops
        changes.append((len(ops), size))
        weakref.finalize(self, lambda: changes.append((len(ops), -size)))

    def backdate(self) -> None:
        """Book this slot, the newest, as older than the step."""
        ledger = self.recorder.ledger
        ledger.settle_off_device(len(ledger.off_device) - 1)

    def write(self, source: Tensor | None = None) -> None:
        self._enqueue("send")

    def read(self, into: Tensor | None = None) -> None:
        self._enqueue("fetch")

    def wait(self) -> None:
        if self._done is not None:
            self.recorder.wait(f"offload.wait_for_{self._place}", self._nbytes, until=self._done)
            self._done = None

    def _enqueue(self, direction: Stream) -> None:
        seconds = self._nbytes / bandwidth(self._place, self.recorder.device)
        self._done = self.recorder.streams.enqueue("disk" if self._place == "disk" else direction, seconds)


@functools.cache
def _copy_stream(device: torch.device, to_host: bool) -> Any:
    """One for each direction, since the bus carries both at once."""
    return torch.Stream(device)


class PinnedSlot:
    """Pinned host memory, copied on streams of its own. The host never waits.

    A tensor is allocated and freed on the compute stream, which waits for the copy in between. So the caching
    allocator cannot hand it out too early, and needs no `record_stream`, whose frees come at no fixed time.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        with unintercepted():
            try:
                self.host = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError as error:
                raise PlanError(
                    'The host has no more memory to pin. Plan with an offload_budget, or with offload="disk".'
                ) from error
        self.address, self._device = self.host.data_ptr(), device
        self._done: Any = None
        self._in_flight: tuple[Tensor, ...] = ()
        self._is_lent = False

    def lend(self) -> None:
        """Have torch keep the memory, once it is freed, until the compute stream is done with it."""
        if not self._is_lent:
            self._is_lent = True
            with unintercepted():
                self.host[:1].to(self._device, non_blocking=True)  # a copy notes its stream on the block

    def write(self, source: Tensor) -> None:
        self._copy(self.host, source, to_host=True)

    def read(self, into: Tensor) -> None:
        self._copy(into, self.host, to_host=False)

    def wait(self) -> None:
        if self._done is not None:
            torch.accelerator.current_stream(self._device).wait_event(self._done)
            self._done, self._in_flight = None, ()

    def __del__(self) -> None:
        if vars(self).get("_in_flight"):
            self.wait()

    def _copy(self, target: Tensor, source: Tensor, *, to_host: bool) -> None:
        stream = _copy_stream(self._device, to_host)
        stream.wait_stream(torch.accelerator.current_stream(self._device))
        with stream, unintercepted(), torch.inference_mode():
            target.copy_(source, non_blocking=True)
        self._done, self._in_flight = stream.record_event(), (target, source)


@functools.cache
def _disk_thread(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "torchtailor-offload")


class DiskSlot:
    """Part of a file, written and read by a thread. A GPU's bytes pass through the host, which waits."""

    def __init__(self, extent: Extent) -> None:
        self.extent, self.address = extent, extent.address
        self._future: Future[None] | None = None
        self._data: Tensor | None = None
        self._target: Tensor | None = None

    def write(self, source: Tensor) -> None:
        with unintercepted():
            self._transfer("write", source.cpu())

    def read(self, into: Tensor) -> None:
        self._target = None if into.is_cpu else into
        with unintercepted():
            self._transfer("readinto", into if into.is_cpu else torch.empty_like(into, device="cpu"))

    def populate(self, *, to_write: bool) -> None:
        """Start to bring the bytes into the file's own mapping, where a CPU can compute on them."""
        self._start(functools.partial(self.extent.populate, to_write=to_write))

    def wait(self) -> None:
        future, data, target = self._future, self._data, self._target
        if future is None:
            return
        error = future.exception()
        self._future = self._data = self._target = None
        if error is not None:
            raise _failure(self.extent.file.name, error) from None
        if target is not None and data is not None:
            with unintercepted(), torch.inference_mode():
                target.copy_(data)

    def _transfer(self, method: str, data: Tensor) -> None:
        # By address, or the thread would be the one to free the tensor, at no fixed time.
        self._data = data
        self._start(functools.partial(self.extent.transfer, method, data.data_ptr()))

    def _start(self, work: Callable[[], None]) -> None:
        self._future = _disk_thread(os.getpid()).submit(work)

    def __del__(self) -> None:
        if self._future is not None and self._data is not None:
            self._future.exception()  # the thread may still be using those bytes


def _failure(where: str, error: BaseException) -> PlanError:
    return PlanError(
        f"Offloading to {where} failed: {getattr(error, 'strerror', None) or error}."
        " No tensor is lost. Make room there, or give plan.apply another folder=."
    )
