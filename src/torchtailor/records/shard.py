"""A plan that spreads a model over a mesh of ranks."""

from dataclasses import dataclass, field
from typing import Any

from torchtailor.records.budget import Terms
from torchtailor.records.checkpoint import Recomputation
from torchtailor.records.chunk import Rewrite
from torchtailor.records.plan import PlanRecord
from torchtailor.records.profile import CollectiveKind, Phase, Shape


@dataclass(frozen=True, slots=True)
class Link:
    """What connects the ranks along one dimension of a mesh."""

    latency: float
    """Seconds for each hop."""
    bandwidth: float
    """Bytes per second that a rank sends."""
    startup: float = 0.0
    """Seconds for each collective, however small."""
    switch_gain: float = 1.0
    """How much faster an all-reduce is than on a ring, because a switch does the sums."""
    node_ranks: int = 0
    """If the ranks are on several nodes, how many share one. The fields above then hold inside a node."""
    network_latency: float = 0.0
    network_bandwidth: float = 0.0
    """Bytes per second that a rank sends to other nodes."""
    is_loopback: bool = False
    """The ranks' own cores copy the data, as under gloo within a machine."""


@dataclass(frozen=True, slots=True)
class Weight:
    """How a parameter is stored."""

    shape: Shape
    dims: tuple[int | None, ...]
    """For each dimension of the mesh, the dimension that it shards; `None` replicates."""
    bytes_per_rank: int
    """On the first rank, which holds the most."""
    gathered: bool
    """Whether ops use more of it than a rank stores."""

    @property
    def placements(self) -> tuple[str, ...]:
        return tuple("Replicate()" if dim is None else f"Shard({dim})" for dim in self.dims)


@dataclass(frozen=True, slots=True)
class Collective:
    kind: CollectiveKind
    mesh_dim: int
    phase: Phase
    subject: str
    """The weight, or the module and op, whose value or gradient it carries."""
    nbytes: int
    """Of the largest buffer on the first rank, whose pieces are the largest."""
    seconds: float


@dataclass(frozen=True, slots=True)
class Schedule:
    """What a rank needs, beside the model, to run one kind of call."""

    graph: str
    """A digest of the call, and of the exported graph that the rest refers to."""
    cuts: tuple[str, ...]
    """For each op, where each dimension of the mesh cuts it."""
    recomputation: Recomputation = field(default_factory=Recomputation)
    rewrites: tuple[Rewrite, ...] = ()
    """Loops in the regions of a rank's program."""
    bucket_bytes: int = 0
    """About how many bytes of weights or gradients travel together, beside computation. At 0 each goes alone,
    when it is needed, which takes the least memory."""

    @property
    def recomputed(self) -> tuple[str, ...]:
        """The modules that run again during backward."""
        blocks, segments = self.recomputation.blocks, self.recomputation.segments
        return tuple(
            sorted({*(block.module for block in blocks), *(name for run in segments for name in run)})
        )


def from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 recomputed whole modules, and listed their names. What is damaged is left to the decoder."""
    schedule = document.get("schedule")
    if not (isinstance(schedule, dict) and isinstance(names := schedule.get("recomputed"), list)):
        return document
    others = {key: value for key, value in schedule.items() if key != "recomputed"}
    return document | {"schedule": others | {"recomputation": {"blocks": [{"module": n} for n in names]}}}


@dataclass(frozen=True, slots=True)
class Setting:
    """What the user asked for. A model that plans again asks for the same."""

    mesh: tuple[int, ...]
    links: tuple[Link, ...]
    budget: int | None
    """For each rank. `None` asks for the least memory."""
    loss_only: bool
    per_rank_batch: bool
    may_recompute: bool
    time_limit: float
    cuts_cache: bool = False
    """Whether a KV cache stays cut between calls. In plans of version 1 it is whole."""


@dataclass(frozen=True, repr=False)
class ShardRecord(PlanRecord):
    """The saved form of a sharding plan.

    `before` is the step on one device. `after` is that of the fullest rank, its collectives included.
    """

    setting: Setting
    weights: dict[str, Weight]
    collectives: tuple[Collective, ...]
    """Those of one step, in order."""
    peaks: tuple[int, ...]
    """For each rank, in the mesh's row-major order."""
    gap: float
    """How much better than this plan, as a share, the solver could not rule out."""
    terms: Terms
    schedule: Schedule

    @property
    def mesh(self) -> tuple[int, ...]:
        return self.setting.mesh

    @property
    def parallel(self) -> None:
        """A free-form plan has no standard layout."""
