"""Redistributes a rank's local tensor from one layout to another, and its gradient back."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchtailor._torch.export import storage_key
from torchtailor._torch.recompute import saving_hooks, unchanged
from torchtailor._torch.storage import version
from torchtailor.passes.shard.collectives import Collectives
from torchtailor.passes.shard.layout import Shape, local_axis
from torchtailor.passes.shard.routes import Route
from torchtailor.passes.shard.transfer import Hop, Transfer


class Gathering(Protocol):
    """Gives an op a whole weight, from the argument that stands for it."""

    def __call__(self, argument: Any, /) -> Tensor: ...

    def again(self, argument: Any, /) -> Callable[[], Tensor]:
        """Return what gathers it once more in backward, and holds nothing of its size until then."""


@dataclass(frozen=True)
class Redistribute:
    forward: tuple[Hop, ...]
    backward: tuple[Hop, ...]
    cast: torch.dtype | None = None
    """What autocast would make of a gathered weight. Its gradient is still summed in full precision."""

    @classmethod
    def along(
        cls, route: Route, shape: Shape, comm: Collectives, subject: str, cast: torch.dtype | None = None
    ) -> "Redistribute":
        forward, backward = [], []
        for move in route.moves:
            old, new = (
                local_axis(layout, move.mesh_dim, shape, comm.rank) for layout in (move.source, move.target)
            )
            forward.append(Hop(move.forward, comm, move.mesh_dim, subject, old, new))
            backward.append(Hop(move.backward, comm, move.mesh_dim, subject, new, old))
        return cls(tuple(forward), tuple(reversed(backward)), cast)

    def __call__(self, tensor: Tensor) -> Tensor:
        converted: Tensor = _Convert.apply(tensor, self)
        return converted

    def value(self, tensor: Tensor) -> Tensor:
        # Detached, or autograd would take the result for a view and forbid writes to it.
        # With gradients on, or a checkpoint would take these ops for a kernel that it cannot see into.
        with torch.enable_grad():
            tensor = tensor.detach()
            return _moved(tensor.to(self.cast) if self.cast else tensor, self.forward).detach()

    def again(self, piece: Tensor) -> Callable[[], Tensor]:
        saved = kept(piece)
        return lambda: self.value(saved())


def _moved(tensor: Tensor, hops: Sequence[Hop]) -> Tensor:
    return Transfer([(tensor, hops)]).results()[0]


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, conversion: Redistribute) -> Tensor:
        context.hops, context.dtype = conversion.backward, tensor.dtype
        return conversion.value(tensor)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _moved(gradient.to(context.dtype), context.hops), None


@contextlib.contextmanager
def gathered_again(gathers: Sequence[tuple[Tensor, Any, Gathering]]) -> Iterator[None]:
    """Have an op inside save no `(whole, argument, gathering)`, but gather it again in backward."""
    # Autograd holds on to the hooks, so they must not refer to the wholes.
    pieces = {storage_key(whole): (argument, gathering) for whole, argument, gathering in gathers}
    outer = saving_hooks()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if found := pieces.get(storage_key(tensor)):
            window = tensor.shape, tensor.stride(), int(tensor.storage_offset())
            return functools.partial(_regathered, found[1].again(found[0]), *window)
        return functools.partial(outer[1], outer[0](tensor)) if outer[0] is not unchanged else kept(tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        yield


def kept(tensor: Tensor) -> Callable[[], Tensor]:
    """Return what gives a tensor back in backward, provided that it has not changed."""
    return functools.partial(_unchanged, tensor.detach(), version(tensor))


def _unchanged(tensor: Tensor, saved_version: int) -> Tensor:
    """Raise if a saved tensor was changed in place. With hooks, autograd leaves this check to us."""
    if version(tensor) != saved_version:
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} that backward needs has been modified by an "
            "inplace operation"
        )
    return tensor


def _regathered(gather: Callable[[], Tensor], shape: Shape, strides: Shape, offset: int) -> Tensor:
    return gather().as_strided(shape, strides, offset)
