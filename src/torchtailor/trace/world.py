"""The other ranks that a traced step has, if any."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchtailor.hardware.links import Network


@dataclass(frozen=True)
class World:
    """With one, a trace runs the DDP and FSDP2 that it finds on a model."""

    network: Network
    parallel: str | None = None
    replicated: Mapping[str, Any] = field(default_factory=dict)
    """The modules that the trace is to put under DDP itself, each with its process group."""
    defers_gradients: bool = False
    """Whether FSDP too sends gradients only after the last micro-batch."""


class Alone:
    """A process without a process group. `Rank` overrides what a trace does differently in one."""

    has_ddp = False
    defers_gradients = False
    """Whether only the last micro-batch sends its gradients."""
    has_hooks = False
    """Whether backward runs code that no graph shows, so that no layer's record can stand for another's."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def start(self) -> None:
        """Make what lasts between steps, once the weights are ghosts."""

    def settle(self) -> None:
        """Reach the steady state, after a first step whose gradients are still there."""

    def unsynchronised(self) -> contextlib.AbstractContextManager[None]:
        """Return the context of the micro-batches before the last."""
        return contextlib.nullcontext()

    @property
    def communicators(self) -> int:
        """How many process groups the step has used."""
        return 0
