"""Where the time of a real run goes, less the time spent watching it."""

import itertools
from collections import defaultdict
from collections.abc import Hashable
from time import perf_counter
from typing import Any, NamedTuple

import torch


class Clock:
    """The host's."""

    is_host = True

    def stamp(self) -> Any:
        return perf_counter()

    def intervals(self, stamps: list[Any]) -> list[float]:
        """The seconds from each stamp to the next."""
        return [later - earlier for earlier, later in itertools.pairwise(stamps)]

    def recycle(self, stamps: list[Any]) -> None:
        pass


class _GpuClock(Clock):
    """Events in the GPU's queue, so that the host waits only when they are read."""

    is_host = False

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._spare: list[torch.cuda.Event] = []

    def stamp(self) -> Any:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._place))
        return event

    def intervals(self, stamps: list[Any]) -> list[float]:
        torch.cuda.synchronize(self._place)
        return [earlier.elapsed_time(later) / 1000 for earlier, later in itertools.pairwise(stamps)]

    def recycle(self, stamps: list[Any]) -> None:
        self._spare += stamps


class _WaitingClock(Clock):
    """For an accelerator that is not CUDA's."""

    def stamp(self) -> Any:
        torch.accelerator.synchronize()
        return perf_counter()


def clock_of(place: torch.device) -> Clock:
    if place.type == "cuda":
        return _GpuClock(place)
    return Clock() if place.type == "cpu" else _WaitingClock()


class Times(NamedTuple):
    by_account: dict[Any, float]
    by_op: dict[int, float]


class Timeline:
    """Every moment is charged to one account, so a module's time includes its Python and its own kernels."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.account: Hashable = None
        self._stamps: list[Any] = []
        self._entries: list[tuple[Hashable, int | None, float]] = []
        self._paused_for = 0.0
        self._paused_at: float | None = None

    def pause(self) -> None:
        """What the host does from here to `resume` is our own work."""
        if self._paused_at is None:
            self._paused_at = perf_counter()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._paused_for += perf_counter() - self._paused_at
            self._paused_at = None

    def charge(self, account: Hashable, op: int | None = None) -> None:
        """From now on, time goes to this account and to the op of this index. It resumes."""
        self.resume()
        self.account = account
        self._entries.append((account, op, self._paused_for))
        self._stamps.append(self.clock.stamp())

    def switch(self, account: Hashable) -> None:
        if account != self.account:
            self.charge(account)
        self.resume()

    def __len__(self) -> int:
        return len(self._entries)

    def read(self) -> Times:
        self.charge(self.account)
        times = Times(defaultdict(float), {})
        spans = zip(itertools.pairwise(self._entries), self.clock.intervals(self._stamps), strict=True)
        for ((account, op, before), (_, _, after)), interval in spans:
            # A GPU with work in its queue does not notice a pause; an idle one waits it out.
            seconds = max(interval - (after - before), 0.0)
            times.by_account[account] += seconds
            if op is not None:
                times.by_op[op] = seconds
        return times

    def clear(self) -> None:
        """No time passes until the next `charge`."""
        self.clock.recycle(self._stamps)
        self._stamps, self._entries, self._paused_for = [], [], 0.0
