"""Collectives on contiguous buffers: over process groups, or on ghosts, where they are only written down."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtailor._torch.autograd import running_node
from torchtailor._torch.sharding import collective, group_named, unwatched, without_ownership
from torchtailor.graph.costs.program import recorder
from torchtailor.hardware.links import collective_seconds
from torchtailor.ops.registry import rule
from torchtailor.passes.shard.layout import Rank
from torchtailor.records.shard import Collective, CollectiveKind, Link

_STILL_IN_USE: list[Tensor] = []
_GENERATOR_STATE_BYTES = 5056


class Collectives(ABC):
    """One rank's collectives. `slabs` have an entry in their first dimension for each rank of `mesh_dim`."""

    def __init__(self, rank: Rank, on_cpu: bool) -> None:
        self.rank, self.on_cpu = rank, on_cpu

    def all_reduce(self, tensor: Tensor, mesh_dim: int, subject: str) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        self._send("all-reduce", mesh_dim, subject, total)
        return total

    def all_gather(self, piece: Tensor, mesh_dim: int, subject: str) -> Tensor:
        slabs = piece.new_empty((self.rank.mesh[mesh_dim], *piece.shape))
        self._send("all-gather", mesh_dim, subject, slabs, piece.contiguous())
        return slabs

    def all_to_all(self, slabs: Tensor, mesh_dim: int, subject: str) -> Tensor:
        received = slabs.new_empty(slabs.shape)
        self._send("all-to-all", mesh_dim, subject, received, slabs.contiguous())
        return received

    def reduce_scatter(self, slabs: Tensor, mesh_dim: int, subject: str) -> Tensor:
        # gloo's own is an all-reduce of a copy: twice the traffic, and memory that another thread frees.
        received = slabs.new_empty(slabs.shape if self.on_cpu else slabs.shape[1:])
        self._send("reduce-scatter", mesh_dim, subject, received, slabs.contiguous())
        return received.sum(0, dtype=received.dtype) if self.on_cpu else received

    @abstractmethod
    def _send(self, kind: CollectiveKind, mesh_dim: int, subject: str, *buffers: Tensor) -> None:
        """Run or note one collective, whose first buffer receives."""

    @abstractmethod
    def local(self, parameter: Tensor) -> Tensor:
        """The rank's piece of a stored weight, as a plain tensor."""

    @abstractmethod
    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        """Random ops inside draw from this seed, and leave the user's generator as it was."""


class GroupCollectives(Collectives):
    def __init__(self, device_mesh: DeviceMesh) -> None:
        rank = Rank(tuple(device_mesh.shape), tuple(device_mesh.get_coordinate() or ()))
        super().__init__(rank, device_mesh.device_type == "cpu")
        self.device_mesh = device_mesh
        self.groups = device_mesh.get_all_groups()
        self.device = device_of(device_mesh)

    def _send(self, kind: CollectiveKind, mesh_dim: int, subject: str, *buffers: Tensor) -> None:
        _collective()(buffers[0], buffers[1:], kind, self.groups[mesh_dim].group_name)

    def local(self, parameter: Any) -> Tensor:
        with unwatched():  # to a checkpoint it is then a plain weight
            piece: Tensor = parameter.to_local()
        return piece if torch.is_grad_enabled() else piece.detach()

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        backend = torch.get_device_module(self.device)
        generator = torch.default_generator if self.on_cpu else backend.default_generators[self.device.index]
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("torchtailor", "FRAGMENT")
    library.define("collective(Tensor(a!) received, Tensor[] sent, str kind, str group) -> ()")
    library.impl("collective", _exchange, "CompositeExplicitAutograd")
    rule("collective", "view", library="torchtailor")  # its time is the link's, and is listed apart
    return library


def _collective() -> Any:
    """Return the op for any collective. As one op, it shows a checkpoint what it reads and writes."""
    _library()
    return torch.ops.torchtailor.collective.default


def _exchange(received: Tensor, sent: list[Tensor], kind: CollectiveKind, group: str) -> None:
    if not group:  # a dry run
        return
    buffers, on_cpu = (received, *sent), received.is_cpu
    flat = [buffer.detach().view(-1) for buffer in buffers]
    if on_cpu:
        # gloo's threads let go of their tensors some time after they finish, which would blur the peak.
        flat = [without_ownership(buffer) for buffer in flat]
    is_exchange = kind == "all-to-all" or (kind == "reduce-scatter" and on_cpu)
    if is_exchange or kind == "all-gather":
        flat = [buffer.view(torch.uint8) for buffer in flat]  # backends lack some dtypes
    elif received.is_complex():  # NCCL has no such dtype, and a sum needs none
        flat = [buffer.view(buffer.dtype.to_real()) for buffer in flat]
    try:
        _function("all-to-all" if is_exchange else kind)(*flat, group=group_named(group))
    except BaseException:
        _STILL_IN_USE.extend(buffers if on_cpu else ())  # after a timeout, data may yet arrive
        raise


def _function(kind: CollectiveKind) -> Callable[..., Any]:
    functions: dict[CollectiveKind, Callable[..., Any]] = {
        "all-reduce": dist.all_reduce,
        "all-gather": collective("all_gather_single", "all_gather_into_tensor"),
        "reduce-scatter": collective("reduce_scatter_single", "reduce_scatter_tensor"),
        "all-to-all": dist.all_to_all_single,
    }
    return functions[kind]


def device_of(device_mesh: DeviceMesh) -> torch.device:
    kind = device_mesh.device_type
    return torch.device(kind if kind == "cpu" else f"{kind}:{torch.get_device_module(kind).current_device()}")


class Sent(NamedTuple):
    collective: Collective
    modules: tuple[str, ...]
    """Those whose time includes it."""


class GhostCollectives(Collectives):
    """Collectives for a dry run, which allocate what real ones would and list what is sent."""

    def __init__(self, rank: Rank, on_cpu: bool, links: tuple[Link, ...]) -> None:
        super().__init__(rank, on_cpu)
        self.links = links
        self.sent: list[Sent] = []

    def note(self, kind: CollectiveKind, mesh_dim: int, subject: str, nbytes: int) -> None:
        seconds = collective_seconds(kind, nbytes, self.rank.mesh[mesh_dim], self.links[mesh_dim])
        node = running_node()
        noted = Collective(
            kind, mesh_dim, "forward" if node is None else "backward", subject, nbytes, seconds
        )
        self.sent.append(Sent(noted, recorder().attribution.locate(node)[0].owners))

    def _send(self, kind: CollectiveKind, mesh_dim: int, subject: str, *buffers: Tensor) -> None:
        self.note(kind, mesh_dim, subject, max(buffer.nbytes for buffer in buffers))
        _collective()(buffers[0], buffers[1:], kind, "")
        if kind == "all-gather" and self.on_cpu:
            torch.empty_like(buffers[0])  # gloo gathers into a buffer of its own

    def local(self, parameter: Tensor) -> Tensor:
        # Like a DTensor's piece it is no leaf, so autocast does not cache it.
        return parameter.view_as(parameter) if torch.is_grad_enabled() else parameter.detach()

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        state = torch.empty(_GENERATOR_STATE_BYTES * self.on_cpu, dtype=torch.uint8)
        yield
        del state
