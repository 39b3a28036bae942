"""Which modules compute with a weight."""

from dataclasses import dataclass, field

from torchtailor.records.profile import Phase
from torchtailor.trace.attribution import Scope


@dataclass(eq=False, slots=True)
class WeightUse:
    """Of one storage, in one trace."""

    nbytes: int = 0
    users: dict[str, int] = field(default_factory=dict)
    """The innermost modules whose ops read it, each with its first such op."""
    users_in_backward: set[str] = field(default_factory=set)
    is_written: bool = False
    """By anything but an optimizer."""
    is_missed: bool = False
    """Whether an op used it while it was off the device."""

    def note(self, scope: Scope, phase: Phase, op: int, *, is_written: bool, is_here: bool) -> None:
        self.is_missed |= not is_here
        if phase != "optimizer":
            self.is_written |= is_written
            self.users.setdefault(scope.name, op)
        if phase == "backward":
            self.users_in_backward.add(scope.name)
