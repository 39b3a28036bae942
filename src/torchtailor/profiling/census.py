"""Which storages a real step uses and leaves behind, and its peak by the allocator."""

import contextlib
import gc
import itertools
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.profiler import ProfilerActivity, profile, record_function

from torchtailor._torch import checks, live
from torchtailor._torch.dispatch import op_interceptor
from torchtailor._torch.schema import Op
from torchtailor._torch.storage import bytes_held, dense_parts, owns_memory, storage_key
from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.traits import traits_of
from torchtailor.trace.adoption import covered
from torchtailor.trace.layout import Layout

Sizes = dict[tuple[torch.device, int], int]
"""The bytes of storages, by device and key."""
_Meter = tuple[Callable[[], None], Callable[[], int]]
"""Starts measuring, and afterwards gives the most bytes added since."""
_START = "torchtailor: the measured step"


class Census:
    """Sees every op of one step, and so finds its tensors wherever they are held. It keeps none alive."""

    def __init__(self, before_use: Callable[[Op, Tensor, bool], None] = lambda *_: None) -> None:
        """`before_use(op, tensor, is_written)` is called for tensors that are older than the step."""
        self.has_compiled = False
        """Whether the step has compiled code. That was run eagerly, to see its ops."""
        self._before_use = before_use
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._spans = weakref.WeakKeyDictionary[UntypedStorage, set[tuple[int, int]]]()
        self._has_resized = False
        self._eager = contextlib.ExitStack()
        self._held: Sizes = {}
        self._left: Sizes | None = None

    def take(self, step: Callable[[], object], held: Sizes) -> None:
        """Run the step. `held` counts whether the step uses it or not."""
        checks.op_interceptor()
        checks.live_run()
        with live.watching, op_interceptor(self), self._eager:
            step()
        self._held, self._left = held, None if self._made or self._has_resized else self.sizes()

    def sizes(self) -> Sizes:
        """Of the storages that are alive. A batch sliced from a data set costs the bytes that it spans."""
        older = {_key(each): min(covered(spans), bytes_held(each)) for each, spans in self._spans.items()}
        return older | {_key(each): bytes_held(each) for each in self._made}

    def is_current(self, held: Sizes) -> bool:
        """Whether steps leave the very storages that they find, and so free none of them."""
        return (self._held, self._left) == (held, self.sizes())

    def is_older(self, tensor: Tensor) -> bool:
        return any(storage not in self._made for storage in storages_of([tensor]))

    def __call__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.lift_fresh.default:  # its input was just made from Python data
            self._made.update(storages_of(args))
        call = Call(op, args, kwargs)
        written = [t for position in traits_of(op).written for t in tensors_in(call[position])]
        for tensor in filter(self.is_older, call.inputs):
            self._before_use(op, tensor, id(tensor) in map(id, written))
            for part in _stored_parts([tensor]):
                storage = part.untyped_storage()
                span = (0, storage.nbytes()) if part.is_nested else Layout.of(part).byte_range
                self._spans.setdefault(storage, set()).add(span)
        sizes = [(storage, storage.nbytes()) for storage in storages_of(written)]
        result = op(*args, **kwargs)
        for storage, size in sizes:
            if storage.nbytes() != size:
                self.resized(storage)
        self._made.update(each for each in storages_of(tensors_in(result)) if each not in self._spans)
        return result

    def resized(self, storage: UntypedStorage) -> None:
        if storage not in self._made:
            self._has_resized = True
            self._spans[storage] = {(0, storage.nbytes())}

    def compiled(self, function: Any, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[None]:
        self.has_compiled = True
        # Until the step ends: `fullgraph=True` looks at the stance again after the call.
        self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        return contextlib.nullcontext()


def allocator_peak(
    step: Callable[[], object],
    prepare: Callable[[], Sizes],
    earlier: Census,
    renew: Callable[[], None] = lambda: None,
) -> int:
    """The bytes that `step` finds in place plus the most that it adds, on its GPU if it uses one.

    Args:
        prepare: readies each run, and returns the storages that count even if the step does not use them.
        earlier: the census of an earlier run.
        renew: copies what the step will free only some runs after making it.
    """
    held, census = prepare(), earlier
    places = (place for place, _ in held | earlier.sizes())
    device = next((place for place in places if place.type == "cuda"), torch.device("cpu"))
    with _gpu_rise(device) if device.type == "cuda" else _cpu_rise() as (start, rise):
        if not earlier.is_current(held):
            # A CPU's allocator reports a release only if it reported the allocation, so it sees two steps.
            renew()
            census = Census()
            census.take(step, held)
            held = prepare()
        resident = sum(size for (place, _), size in (census.sizes() | held).items() if place == device)
        start()
        step()
    return resident + rise()


def held_by_libraries(device: torch.device) -> int:
    """The bytes that a GPU's allocator has handed out to no tensor: cuBLAS's workspaces, and rounding."""
    tensors = [item for item in gc.get_objects() if type(item) in (Tensor, nn.Parameter) and item.is_cuda]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    sizes = [size for (place, _), size in storage_sizes(tensors).items() if place == device]
    return max(torch.cuda.memory_allocated(device) - sum(sizes), 0)


def storage_sizes(tensors: Iterable[Tensor]) -> Sizes:
    return {_key(storage): bytes_held(storage) for storage in storages_of(tensors)}


def storages_of(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return [part.untyped_storage() for part in _stored_parts(tensors)]


def _stored_parts(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    parts = (part for tensor in tensors if not nn.parameter.is_lazy(tensor) for part in dense_parts(tensor))
    return (part for part in parts if owns_memory(part))


def _key(storage: UntypedStorage) -> tuple[torch.device, int]:
    return storage.device, storage_key(storage)


@contextlib.contextmanager
def _gpu_rise(device: torch.device) -> Iterator[_Meter]:
    before = 0

    def start() -> None:
        nonlocal before
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)

    yield start, lambda: torch.cuda.max_memory_allocated(device) - before


@contextlib.contextmanager
def _quiet_profiler() -> Iterator[None]:
    """It logs each start and stop to stderr, unless this variable is set when it first runs."""
    is_ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            yield
    finally:
        if is_ours:
            del os.environ["KINETO_LOG_LEVEL"]


@contextlib.contextmanager
def _cpu_rise() -> Iterator[_Meter]:
    def start() -> None:
        with record_function(_START):
            pass

    def rise() -> int:
        events = recording.profiler.kineto_results.events()
        begin = next(event.start_ns() for event in events if event.name() == _START)
        events = [e for e in events if e.name() == "[memory]" and e.device_type().name == "CPU"]
        changes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()) if e.start_ns() >= begin)
        return int(max(itertools.accumulate(changes, initial=0)))

    with _quiet_profiler(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        yield start, rise
