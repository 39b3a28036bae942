"""What plans for a memory budget have in common."""

from dataclasses import dataclass

from torchtailor.records.profile import Shape


@dataclass(frozen=True, slots=True)
class Entry:
    """A module that a function calls itself, in one grad mode."""

    module: str
    gradients: bool
    calls: int
    shapes: tuple[Shape, ...]
    """Of its largest inputs."""
    trainable: int = 0
    """The most weights that required a gradient in a call, as tensors."""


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
    """The model's settings that were on, by name; or a trainer's arguments."""
    dropouts: int = 0
    """How many of its dropout rates were above zero."""
    floats: tuple[str, ...] | None = None
    """The call's arguments that are floats. `None` in a file of the first release."""
    entries: tuple[Entry, ...] | None = None
    """For a function or a trainer, these take the place of `call` and `sizes`."""
    has_second_order: bool = False
    """Whether the function takes a gradient with `create_graph`."""
    unpadded: bool = False
    """Whether the planned call is one long sequence, and must have no padding."""


def entry_names(entries: tuple[Entry, ...] | None) -> tuple[str, ...]:
    """Return the names of the outermost modules of a step. Without entries, that is the model itself."""
    return ("",) if entries is None else tuple(dict.fromkeys(entry.module for entry in entries))
