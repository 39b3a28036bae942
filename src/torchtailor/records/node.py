"""What one op, or one node of a graph, costs."""

from dataclasses import dataclass
from typing import Generic

from torchtailor.records.profile import Amount


@dataclass(frozen=True, slots=True)
class Directions(Generic[Amount]):
    """A count or a time, forward and backward."""

    forward: Amount
    backward: Amount

    @property
    def total(self) -> Amount:
        return self.forward + self.backward


@dataclass(frozen=True, slots=True)
class NodeMemory:
    """Bytes, in one direction."""

    activation: int
    """New storages for the outputs, or in backward for the gradients of the inputs. A view needs none."""
    parameter: int
    """The weights that it computes with, or in backward their gradients."""
    temporary: int
    """What else it holds at its highest, and frees before it ends."""
    buffer: int


@dataclass(frozen=True, slots=True)
class NodeCost:
    """The `saved_` fields are bytes kept for backward, parameters and buffers apart.

    In a graph, a storage that several nodes save belongs to the first.
    """

    macs: Directions[int]
    flops: Directions[int]
    seconds: Directions[float]
    forward_memory: NodeMemory
    backward_memory: NodeMemory
    saved_inputs: int
    saved_intermediates: int
    saved_outputs: int
    uncounted: tuple[str, ...] = ()
    """Ops inside it that have no rule."""
