"""Running a user's model for real: leaving no trace, and reading the allocator's own peak."""

import contextlib
import gc
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from torchtailor._torch.live import keeping_versions
from torchtailor._torch.storage import dense_parts, is_wrapper, storage_key, version
from torchtailor.errors import InputError
from torchtailor.trace.generators import Generators
from torchtailor.trace.irregular import is_regular
from torchtailor.trace.layout import Layout
from torchtailor.trace.ledger import Kind
from torchtailor.trace.standins import StandIns


class _Contents(NamedTuple):
    tensor: Tensor
    alias: Tensor
    """Keeps the storage and the shape, which `.data =` and `resize_` change."""
    values: Tensor
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Contents":
        return cls(tensor, tensor.data, tensor.detach().to("cpu", copy=True), _version(tensor))

    def put_back(self) -> None:
        tensor, alias, values, _ = self
        with torch.inference_mode(tensor.is_inference()):
            if is_regular(tensor) and _position(tensor) != _position(alias):
                tensor.data = alias
            if not (is_regular(tensor) and torch.equal(alias.cpu(), values)):
                tensor.data.copy_(values)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


def _position(tensor: Tensor) -> tuple[int, Layout]:
    return storage_key(tensor.untyped_storage()), Layout.of(tensor)


class Snapshot(StandIns):
    """All that can be reached from some objects: containers, attributes, values, versions and gradients."""

    def __init__(self, *roots: Any) -> None:
        super().__init__(None)  # type: ignore[arg-type]
        self.tensors: list[Tensor] = []
        self.roots = self._replace_all(roots, "buffers", "")
        """To use in place of those given. Only a tensor with a history differs: it is detached."""
        parts = [part for t in self.tensors for part in (dense_parts(t) if is_wrapper(t) else [t])]
        self._contents = [_Contents.of(part) for part in parts if not (part.is_meta or part.is_nested)]
        self._gradients = [(tensor, tensor.grad) for tensor in self.tensors]

    def _stand_in(self, tensor: Tensor, kind: Kind, name: str) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            lazy: Any = type(tensor)
            blank: Tensor = lazy(tensor.requires_grad, tensor.device, tensor.dtype)
            return blank
        kept = tensor if tensor.is_leaf else tensor.detach().requires_grad_()
        self._seen[id(tensor)] = tensor, kept
        self.tensors.append(kept)
        return kept

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Gradients start absent, and all is put back at the end."""
        with keeping_versions(tuple(tensor for tensor in self.tensors if not tensor.is_inference())):
            try:
                self.rewind_tensors()
                yield
            finally:
                self.restore()
                for contents in self._contents:
                    contents.put_back()
                for tensor, gradient in self._gradients:
                    tensor.grad = gradient

    def rewind_tensors(self) -> None:
        """Between runs: drop gradients, and undo writes without waiting for a GPU to compare values."""
        for tensor in self.tensors:
            tensor.grad = None
        for contents in self._contents:
            if _version(contents.tensor) != contents.version:
                contents.put_back()

    def rewind_containers(self) -> None:
        """Such as a cache that a call extends. It also takes out any detached tensor."""
        for undo in reversed(self._undo):
            undo()


class Swap(StandIns):
    """Puts `convert(tensor)` in place of each tensor in some containers. A `Snapshot` undoes it."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__(None)  # type: ignore[arg-type]
        self._convert = convert
        self._found: set[int] = set()

    def apply(self, roots: Any) -> set[int]:
        """Returns the ids of the tensors that it met."""
        self._replace_all(roots, "inputs", "")
        self.let_go()
        return self._found

    def _stand_in(self, tensor: Tensor, kind: Kind, name: str) -> Tensor:
        self._found.add(id(tensor))
        self._seen[id(tensor)] = tensor, (converted := self._convert(tensor))
        return converted


@contextlib.contextmanager
def restored(*models: nn.Module) -> Iterator[None]:
    """Put back attributes, values, gradients and random generators. Gradients start absent."""
    if any(parameter.is_meta for model in models for parameter in model.parameters()):
        raise InputError(
            "Really running a model needs real weights, not `meta` ones. Load them, or use estimate."
        )
    with same_draws(), Snapshot(*models).kept():
        try:
            yield
        finally:
            for module in (module for model in models for module in fully_sharded(model)):
                module.reshard()  # FSDP2 leaves its root gathered after a forward pass


def fully_sharded(model: nn.Module) -> list[Any]:
    """The modules that FSDP2 manages. It keeps their tensors to itself, where no ghost can stand in."""
    return [module for module in model.modules() if hasattr(module, "unshard") and hasattr(module, "reshard")]


@contextlib.contextmanager
def same_draws() -> Iterator[None]:
    """Rewind torch's, NumPy's and Python's generators afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    generators = Generators()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        generators.restore()


def allocator_peak(step: Callable[[], object], resident: Iterable[Tensor]) -> int:
    """The bytes of `resident` plus the most that `step` adds, on their GPU if any is on one."""
    sizes = _storage_sizes(resident)
    device = next((device for device, _ in sizes if device.type == "cuda"), torch.device("cpu"))
    added = _gpu_rise(step, device) if device.type == "cuda" else _cpu_rise(step)
    return added + sum(size for (place, _), size in sizes.items() if place == device)


def held_by_libraries(device: torch.device) -> int:
    """The bytes that a GPU's allocator has handed out to no tensor: cuBLAS's workspaces, and rounding."""
    tensors = [item for item in gc.get_objects() if type(item) in (Tensor, nn.Parameter) and item.is_cuda]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    sizes = [size for (place, _), size in _storage_sizes(tensors).items() if place == device]
    return max(torch.cuda.memory_allocated(device) - sum(sizes), 0)


def _storage_sizes(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, int], int]:
    storages = (part.untyped_storage() for tensor in tensors for part in dense_parts(tensor))
    return {(storage.device, storage_key(storage)): storage.nbytes() for storage in storages}


def _gpu_rise(step: Callable[[], object], device: torch.device) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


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


def _cpu_rise(step: Callable[[], object]) -> int:
    with _quiet_profiler(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        step()
    results = recording.profiler.kineto_results
    events = [e for e in results.events() if e.name() == "[memory]" and e.device_type().name == "CPU"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(itertools.accumulate(changes, initial=0)))
