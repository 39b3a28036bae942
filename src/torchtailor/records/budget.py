"""What plans for a memory budget have in common."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Terms:
    """A budget, and the call for which a plan keeps it."""

    budget: int
    """In bytes. For `"min"`, the minimum that was found."""
    lowest: bool
    """Whether `"min"` was asked for, so that a larger call gets its own minimum."""
    call: str
    """A digest of the inputs' structure and dtypes, the other arguments, the training flags and the modes."""
    sizes: tuple[tuple[int, ...], ...]
    """The shape of each input."""
    conditions: tuple[str, ...]
    """What else the promise rests on."""
    switches: tuple[str, ...] = ()
    """The model's settings that were on, by name."""
    dropouts: int = 0
    """How many of its dropout rates were above zero."""
