"""Fetches a module's weights shortly before its forward and its backward, and lets them go after each."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchtailor._torch.autograd import next_node_number, node_number, running_node
from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.frames import as_compiled
from torchtailor._torch.storage import base_of
from torchtailor.passes.blocks import is_within
from torchtailor.passes.offload.places import Place, recorder_now, run_locals
from torchtailor.passes.offload.storages import Lease, Movable, leased, offload
from torchtailor.records.offload import Fetch
from torchtailor.runtime.overrides import Forward
from torchtailor.state.quantized import own_weights
from torchtailor.trace.nesting import tensors_inside


def below(module: nn.Module, path: str, name: str) -> nn.Module | None:
    """Return the module of this name, if it is within `module`, whose own name is `path`."""
    if not is_within(name, path):
        return None
    try:
        return module.get_submodule(name.removeprefix(path).removeprefix("."))
    except AttributeError:
        return None


def weights_for(fetch: Fetch, module: nn.Module, path: str) -> list[Tensor]:
    """Return those of a fetch's weights that are within `module`, whose name is `path`."""
    owners = (below(module, path, name) for name in fetch.owners)
    with unintercepted():
        return [weight for owner in owners if owner is not None for weight in own_weights(owner)]


@dataclass(eq=False)
class _Progress:
    """How far one thread, or one trace, has come."""

    storages: dict[int, list[Movable]] = field(default_factory=dict)
    """Of each fetch, as they were last seen."""
    running: list[int] = field(default_factory=list)
    ahead: Lease | None = None
    """What is fetched early. Nothing is outside the model's call, since nobody would let go of it."""
    backward: Lease = field(default_factory=Lease)


class Schedule:
    """The order in which modules need their weights, and how far to look ahead in it."""

    def __init__(self, fetches: Sequence[Fetch], ahead: int, place: Place) -> None:
        self.fetches, self._ahead, self._place = fetches, ahead, place

    @property
    def _progress(self) -> _Progress:
        by_schedule = run_locals().setdefault(Schedule, weakref.WeakKeyDictionary())
        return by_schedule.get(self) or by_schedule.setdefault(self, _Progress())  # type: ignore[no-any-return]

    def _settled(self, index: int, module: nn.Module, path: str) -> list[Movable]:
        """Return a fetch's storages. Any that are new, as after a cast, leave the device first."""
        found = offload(weights_for(self.fetches[index], module, path), self._place, "parameters")
        if found:
            self._progress.storages[index] = found
        return found

    def settle(self, module: nn.Module, path: str) -> None:
        """Find the weights within a module of this name, and offload any that are still on the device."""
        for index in range(len(self.fetches)):
            self._settled(index, module, path)

    @contextlib.contextmanager
    def prefetching(self, path: str) -> Iterator[None]:
        """Look ahead while this outermost module runs."""
        progress = self._progress
        within = (index for index, fetch in enumerate(self.fetches) if is_within(fetch.module, path))
        if progress.ahead or running_node() is not None:
            yield
            return
        with leased() as progress.ahead:
            try:
                progress.ahead.hold(soon=self._upcoming(progress, within))
                yield
            finally:
                progress.ahead = None

    def run(self, index: int, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        progress, fetch = self._progress, self.fetches[index]
        own, first_node = self._settled(index, module, fetch.module), next_node_number()
        # Autocast's cache would keep a copy of each weight.
        was_caching = torch.is_autocast_cache_enabled()
        with leased() as lease:
            if progress.ahead and running_node() is None:
                later = self._upcoming(progress, range(index + 1, len(self.fetches)))
                progress.ahead.hold(soon=(*own, *later))
                lease.hold(own)
                progress.ahead.hold(soon=later)
            else:
                lease.hold(own)
            progress.running.append(index)
            torch.set_autocast_cache_enabled(False)
            try:
                output = as_compiled(forward, *args, **kwargs)
            finally:
                torch.set_autocast_cache_enabled(was_caching)
                progress.running.pop()
        if torch.is_grad_enabled():
            hook = _BeforeBackward(
                functools.partial(self._before_backward, progress, (*progress.running, index))
            )
            for node in _nodes_of(output, first_node):
                if id(self) not in node.metadata:  # an inner call's hook holds ours too
                    node.metadata[id(self)] = node.register_prehook(hook)
        return output

    def _before_backward(self, progress: _Progress, running: Sequence[int]) -> None:
        """Autograd runs the latest node first, so one call's backward is in one piece, as its forward was."""
        needed = (index for index in running if self.fetches[index].in_backward)
        now = [each for index in needed for each in progress.storages.get(index, ())]
        earlier = (index for index in reversed(range(running[-1])) if self.fetches[index].in_backward)
        lease = self._progress.backward
        lease.end_with_backward()
        lease.hold(now, self._upcoming(progress, earlier))

    def _upcoming(self, progress: _Progress, indices: Iterable[int]) -> list[Movable]:
        found: list[Movable] = []
        room = self._ahead
        for index in indices:
            storages = progress.storages.get(index, ())
            room -= sum(each.nbytes for each in storages)
            if room < 0 or not self.fetches[index].is_used:
                break
            found += storages
        return found


class _BeforeBackward:
    """A hook on a call's outputs, which lives as long as their graph."""

    waiting: ClassVar["weakref.WeakSet[_BeforeBackward]"] = weakref.WeakSet()

    def __init__(self, fetch: Callable[[], None]) -> None:
        self._fetch = fetch
        if running_node() is None and not recorder_now():
            self.waiting.add(self)

    def __call__(self, gradients: Any) -> None:
        self.waiting.discard(self)
        self._fetch()


def awaits_backward() -> bool:
    """Return whether some graph will still fetch offloaded weights."""
    return bool(_BeforeBackward.waiting)


def _nodes_of(output: Any, first: int) -> set[Any]:
    """Return the outputs' nodes that a call made. A write to a view leaves only its base's in the graph."""
    tensors = (each for tensor in tensors_inside(output) for each in (tensor, base_of(tensor)))
    nodes = {tensor.grad_fn for tensor in tensors if tensor is not None}
    return {node for node in nodes if node is not None and node_number(node) >= first}


@dataclass(frozen=True)
class FetchWeights:
    """The wrapper of a module that computes with offloaded weights."""

    schedule: Schedule
    index: int
    ignores_sizes = True

    def __call__(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        return self.schedule.run(self.index, module, forward, args, kwargs)
