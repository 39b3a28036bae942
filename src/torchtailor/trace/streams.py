"""The clock of a trace's streams. Ops run on the compute stream; work on another costs only the waits."""

from collections import defaultdict
from collections.abc import Callable

Stream = str
"""A direction of offloading, or the name of a process group. What is on one runs in order."""


class Streams:
    def __init__(self, seconds_from: Callable[[int], list[float]]) -> None:
        """`seconds_from(n)` gives the times of the ops that have been traced, less the first n."""
        self._seconds_from, self._ops, self._now = seconds_from, 0, 0.0
        self._free_at: dict[Stream, float] = defaultdict(float)

    @property
    def are_used(self) -> bool:
        return bool(self._free_at)

    @property
    def now(self) -> float:
        """How far the compute stream has come."""
        later = self._seconds_from(self._ops)
        self._ops, self._now = self._ops + len(later), self._now + sum(later)
        return self._now

    def enqueue(self, stream: Stream, seconds: float, after: float | None = None) -> float:
        """Start work once the ops so far and the stream's earlier work are done, and return when it ends.

        Work that waits for the time `after` in place of those ops was queued by a host that runs ahead.
        """
        self._free_at[stream] = max(self._free_at[stream], self.now if after is None else after) + seconds
        return self._free_at[stream]

    def restart(self) -> None:
        """Call it when the ops so far have been dropped."""
        self._ops, self._now = 0, 0.0
        self._free_at.clear()
