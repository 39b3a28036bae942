"""What leaves the device, and where it goes."""

from dataclasses import dataclass
from typing import Literal

PlaceName = Literal["host", "disk"]


@dataclass(frozen=True, slots=True)
class Offloaded:
    place: PlaceName
    budget: int | None = None
    """The most bytes that may be there at once."""
    blocks: tuple[str, ...] = ()
    """The modules whose saved tensors go there, in the order in which they run."""
    only_inputs: bool = True
    """Whether just the blocks' inputs go, which is all that a recomputed block saves."""


@dataclass(frozen=True, slots=True)
class Fetch:
    """The weights that come to the device for each call of one module."""

    module: str
    owners: tuple[str, ...]
    """The modules within it, or itself, whose own weights these are."""
    is_used: bool = True
    """Whether the planned step calls it. If not, nothing is fetched for it in advance."""
    in_backward: bool = False


@dataclass(frozen=True, slots=True)
class OffloadedState:
    """What leaves the device of all that lasts between steps."""

    place: PlaceName
    budget: int | None = None
    """The most bytes that may be there at once, with any activations."""
    ahead: int = 0
    """The most bytes of weights that are fetched before their turn. With 0, no copy overlaps with work."""
    weights: tuple[Fetch, ...] = ()
    """In the order in which they run."""
    weight_bytes: int = 0
    optimizer: bool = False
    """Whether gradients and optimizer state leave."""
    kept: tuple[str, ...] = ()
    """The parameters whose gradients and optimizer state stay all the same."""
