"""Helpers for dimension rules, which label an op's tensors as einsum does to say how it can be cut."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtailor._torch.schema import parameters
from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.axis import Axis, Combiner
from torchtailor.ops.dimensions.halo import Stencil
from torchtailor.ops.dimensions.statistics import Statistics

Label = str | int
Labels = Sequence[Label | tuple[Label, ...] | None]
"""For each dimension: its factor, its factors from major to minor, or `None` to keep it whole.

They broadcast as shapes do: they line up from the right, and a dimension of size 1 ignores its label.
"""


class Piece(NamedTuple):
    """The part of a factor that one run covers. It need not be contiguous."""

    axis: Axis
    start: int
    stop: int
    shape: tuple[int, ...]
    """Of the first output."""

    @property
    def length(self) -> int:
        return self.axis.length(self.start, self.stop)

    @property
    def whole_length(self) -> int:
        return self.axis.length(0, self.axis.extent)

    @property
    def end(self) -> int:
        """One past the last position."""
        return self.whole_length - (self.axis.extent - self.axis.before - self.stop) * self.axis.inner

    def of(self, tensor: Tensor, dim: int) -> Tensor:
        return self.axis._replace(dim=dim).take(tensor, self.start, self.stop)

    def positions(self, device: torch.device) -> Tensor:
        return self.of(torch.arange(self.whole_length, device=device), 0)


Runner = Callable[[Call, Piece], Any]
"""Computes a piece of the result, from a call that holds pieces of the inputs."""


@dataclass(frozen=True)
class Dimensions:
    """A factor can be cut if every output has it or it is `reduced`, and no tensor has it twice."""

    inputs: Mapping[str | int, Any] = field(default_factory=dict)
    """`Labels` by parameter name or position, or a list of them for a list of tensors. Others stay whole."""
    outputs: Sequence[Labels] = ()
    reduced: Mapping[Label, Combiner] = field(default_factory=dict)
    run: Mapping[Any, Runner] = field(default_factory=dict)
    """For factors whose pieces the op itself would get wrong."""
    sizes: Mapping[Any, int] = field(default_factory=dict)
    """For factors that are nowhere a dimension by themselves."""
    margins: Mapping[Label, tuple[int, int]] = field(default_factory=dict)
    """How many entries the inputs have before and after those that reach the output."""
    whole: Collection[Label] = ()
    """Factors that are there only to give the others their place in a product."""
    unread: tuple[str | int, ...] = ()
    """Parameters that lend only their dtype, device or shape."""
    copying: Collection[Label] = ()
    """Factors whose `run` works on a copy of a whole input, which the op itself would write to or add to."""
    stencil: Callable[[int], Stencil | None] | None = None
    """For a dimension that has no factor, counted from the end: how tiles with halos can cut it."""
    mask: tuple[int, ...] | None = None
    """For dropout, the shape of its mask. Tiles can cut it once that is drawn."""
    statistics: Statistics | None = None
    """For a norm over space, which tiles can cut once its statistics are known."""


def every(tensor: Tensor, but: Iterable[int] = ()) -> list[int | None]:
    """Each dimension labelled by its number, except those kept whole."""
    whole = {dim % max(tensor.ndim, 1) for dim in but}
    return [None if dim in whole else dim for dim in range(tensor.ndim)]


def alike(call: Call, labels: Labels, **details: Any) -> Dimensions:
    """The same labels on all inputs and outputs."""
    arguments = enumerate(call[position] for position in range(len(parameters(call.op))))
    inputs: dict[str | int, Any] = {
        position: [labels] * len(value) if isinstance(value, (list, tuple)) else labels
        for position, value in arguments
    }
    return Dimensions(inputs, [labels] * len(call.outputs), **details)


def elementwise(call: Call) -> Dimensions:
    """The rule of an op that treats each element by itself, so that any dimension can be cut."""
    return alike(call, every(call.outputs[0]))


def along_dim(call: Call) -> Dimensions:
    """The rule of an op that works along its `dim` argument, as softmax does. The others can be cut."""
    return alike(call, every(call[0], but=[call["dim"]]))


def keep_whole(call: Call) -> Dimensions:
    """The rule of an op that is known to have no cut. An op without a rule is kept whole too."""
    return Dimensions()


def invoke(call: Call, **changes: Any) -> Any:
    """Run the call with some of its arguments replaced."""
    names = [parameter.name for parameter in parameters(call.op)]
    args = [changes.pop(name, value) for name, value in zip(names, call.args, strict=False)]
    return call.op(*args, **{**call.kwargs, **changes})


def added_once(name: str) -> Runner:
    """Partial sums get the bias in the first piece. The others get zeros that still depend on it, so that
    every piece has the same backward graph."""

    def run(call: Call, piece: Piece) -> Any:
        bias = call[name]
        if bias is None or piece.start == 0:
            return invoke(call)
        return invoke(call, **{name: bias.masked_fill(bias.new_ones((), dtype=torch.bool), 0)})

    return run
