"""One rank's collectives, on torch's functional ones: over process groups, or on ghosts in a dry run."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtailor._torch.autograd import running_node
from torchtailor._torch.sharding import disown, start_collective, wait_for
from torchtailor.hardware.links import collective_seconds
from torchtailor.passes.shard.layout import Rank
from torchtailor.records.shard import Collective, CollectiveKind, Link

_GENERATOR_STATE_BYTES = 5056


class Collectives(ABC):
    def __init__(self, rank: Rank, device: torch.device, groups: Sequence[str], *, on_cpu: bool) -> None:
        self.rank, self.device, self.on_cpu, self._names = rank, device, on_cpu, groups
        self.only_exchanges = on_cpu
        """Gather and scatter by all-to-all. gloo's own would allocate on its threads, outside any plan."""

    def start(self, kind: CollectiveKind, mesh_dim: int, subject: str, rows: Tensor) -> Callable[[], Tensor]:
        """Start a collective, and return the function that waits for its result.

        What is sent and received has a row for each rank, or one row. An all-reduce overwrites `rows`.
        """
        ranks, dtype, length = self.rank.mesh[mesh_dim], rows.dtype, rows.shape[1]
        run = "all-to-all" if self.only_exchanges and kind != "all-reduce" else kind
        count = 1 if run in ("all-reduce", "reduce-scatter") else ranks
        # Backends lack some dtypes: NCCL has no complex one, and a sum needs none.
        wire = torch.uint8 if run in ("all-gather", "all-to-all") else dtype.to_real()
        rows = rows.expand(ranks, length) if run == "all-to-all" else rows
        sent = rows.contiguous().view(-1)
        if sent.stride(0) != 1:  # one element is contiguous at any stride, but has no view as bytes
            sent = sent.clone(memory_format=torch.contiguous_format)
        sent = sent.view(wire).detach()
        received = start_collective(run, sent, ranks, self._names[mesh_dim])

        def wait() -> Tensor:
            result = wait_for(received).view(dtype).view(count, length)
            self._let_go(sent, received)
            return result.sum(0, keepdim=True, dtype=dtype) if kind == "reduce-scatter" != run else result

        return wait

    def all_gather(self, piece: Tensor, mesh_dim: int, subject: str) -> Tensor:
        """Return all ranks' pieces, stacked."""
        rows = self.start("all-gather", mesh_dim, subject, piece.reshape(1, piece.numel()))()
        return rows.view(len(rows), *piece.shape)

    @abstractmethod
    def _let_go(self, *buffers: Tensor) -> None:
        """Make sure that the backend no longer holds a finished collective's memory."""

    @abstractmethod
    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        """Have random ops inside draw from this seed, and leave the user's generator as it was."""


class GroupCollectives(Collectives):
    def __init__(self, device_mesh: DeviceMesh) -> None:
        self.device_mesh, self.groups = device_mesh, device_mesh.get_all_groups()
        rank = Rank(tuple(device_mesh.shape), tuple(device_mesh.get_coordinate() or ()))
        names = [group.group_name for group in self.groups]
        super().__init__(rank, device_of(device_mesh), names, on_cpu=device_mesh.device_type == "cpu")

    def _let_go(self, *buffers: Tensor) -> None:
        if self.on_cpu:  # gloo's threads drop their tensors some time after they finish
            disown(buffers)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        backend: Any = torch.get_device_module(self.device)
        generator = torch.default_generator if self.on_cpu else backend.default_generators[self.device.index]
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)


def device_of(device_mesh: DeviceMesh) -> torch.device:
    kind = device_mesh.device_type
    return torch.device(kind if kind == "cpu" else f"{kind}:{torch.get_device_module(kind).current_device()}")


class GhostCollectives(Collectives):
    """Collectives for a dry run, which lists what is sent. The trace books their time."""

    def __init__(self, rank: Rank, groups: Sequence[str], links: tuple[Link, ...], *, on_cpu: bool) -> None:
        super().__init__(rank, torch.device("cpu"), groups, on_cpu=on_cpu)
        self.links = links
        self.sent: list[Collective] = []

    def start(self, kind: CollectiveKind, mesh_dim: int, subject: str, rows: Tensor) -> Callable[[], Tensor]:
        ranks = self.rank.mesh[mesh_dim]
        nbytes = rows.nbytes * (ranks if kind == "all-gather" else 1)
        seconds = collective_seconds(kind, nbytes, ranks, self.links[mesh_dim])
        self.sent.append(
            Collective(
                kind, mesh_dim, "forward" if running_node() is None else "backward", subject, nbytes, seconds
            )
        )
        return super().start(kind, mesh_dim, subject, rows)

    def _let_go(self, *buffers: Tensor) -> None:
        """No backend has them."""

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        state = torch.empty(_GENERATOR_STATE_BYTES * self.on_cpu, dtype=torch.uint8)
        yield
        del state
