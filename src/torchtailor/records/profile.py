"""What one step of a model costs."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Shape = tuple[int, ...]
Phase = Literal["forward", "backward", "optimizer"]
Bound = Literal["compute", "bandwidth", "launch", "communication"]
CollectiveKind = Literal["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast"]
Amount = TypeVar("Amount", int, float)


@dataclass(frozen=True, slots=True)
class Phases(Generic[Amount]):
    """A count or a time, for each phase of a step."""

    forward: Amount
    backward: Amount
    optimizer: Amount

    @property
    def total(self) -> Amount:
        return self.forward + self.backward + self.optimizer


@dataclass(frozen=True, slots=True)
class Memory:
    """Bytes. The seven kinds from `parameters` to `temporary` are alive at the peak, and add up to it."""

    peak: int
    parameters: int
    buffers: int
    inputs: int
    gradients: int
    optimizer: int
    activations: int
    temporary: int
    saved: int
    """Distinct storages that autograd keeps for backward: inputs included, parameters and buffers not."""
    reserved: int | None = None
    """What a GPU's caching allocator would hold."""
    offloaded: int = 0
    """The most that is off the device at once."""


@dataclass(frozen=True, slots=True)
class Capacity:
    """The GPU that was predicted for. The step fits if `Memory.reserved` and `context` are in `total`."""

    total: int
    context: int
    """What CUDA and NCCL take outside the allocator."""
    releases_cache: bool
    """Whether the allocator runs short, and gives back what it has cached."""
    is_expandable: bool
    nccl: int = 0
    """The part of `context` that is NCCL's buffers."""


@dataclass(frozen=True, slots=True)
class Traffic:
    """The collectives of one kind, in process groups of one size."""

    kind: CollectiveKind
    ranks: int
    nodes: int
    count: int
    nbytes: int
    """Of their whole buffers."""
    seconds: float


@dataclass(frozen=True, slots=True)
class Communication:
    """What one rank exchanges with the others in a step."""

    traffic: tuple[Traffic, ...]
    exposed: float
    """The seconds in which the rank only waits. They are part of the step's time."""

    @property
    def hidden(self) -> float:
        """The seconds of collectives that run beside other work."""
        return max(sum(each.seconds for each in self.traffic) - self.exposed, 0.0)


@dataclass(frozen=True, slots=True)
class Timeline:
    """The bytes of each kind that are alive at some of the ops, the highest among them."""

    ops: tuple[int, ...]
    """Indices into `Profile.ops`."""
    by_kind: dict[str, tuple[int, ...]]
    offloaded: tuple[int, ...] = ()
    """The bytes off the device at those ops, if there ever are any."""


@dataclass(frozen=True, slots=True)
class Holding:
    """Storages alike that are alive at the peak. Those older than the step have no module or op."""

    kind: str
    module: str
    """With `*` for the layer's number, if they are from several."""
    op: str
    shape: Shape | None
    count: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class ModuleCost:
    """One module, with all that it calls."""

    kind: str
    """The name of its class."""
    params: int
    calls: int
    macs: Phases[int]
    flops: Phases[int]
    seconds: Phases[float] | None
    saved: int
    """A storage that several modules save belongs to the first."""
    output_shapes: tuple[Shape, ...]
    """Of the tensors that its first call returned."""


@dataclass(frozen=True, slots=True)
class OpCost:
    """One call of one op."""

    name: str
    module: str
    phase: Phase
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    dtype: str
    macs: int
    flops: int
    seconds: float | None
    live: int
    """All the bytes alive during the op, at their highest."""
    bound: Bound | None = None
    """What limits its predicted time."""


@dataclass(frozen=True, slots=True)
class StepSummary:
    """Which step was profiled, in words."""

    model: str
    inputs: tuple[str, ...]
    """Each like `input_ids=8x1024:int64`."""
    train: bool
    optimizer: str | None
    accumulate: int
    autocast: str | None
    device: str
    parallel: str | None = None
    """Like `fsdp=8,tp=2`. The profile is then that of one rank."""


@dataclass(frozen=True, slots=True)
class RankCost:
    """One process's part in a distributed step."""

    rank: int
    params: int
    """Those that it stores."""
    macs: int
    flops: int
    seconds: float
    samples: float | None
    peak: int


@dataclass(frozen=True, slots=True)
class Measurement:
    """How a step that really ran was timed."""

    steps: int
    seconds: float
    """A whole step, waits for data included: `measure`'s median, or a `Profiler`'s mean."""
    fastest: float
    slowest: float
    samples: float | None
    """In a step."""
    world_size: int = 1
    ranks: tuple[RankCost, ...] = ()
    """Under `torch.distributed`, those that profiled these steps."""


@dataclass(frozen=True, slots=True)
class Remedy:
    """A change to a step that does not fit, and what it would reach."""

    change: str
    peak: int
    fits: bool


@dataclass(frozen=True, repr=False)
class ProfileRecord:
    """The data of a `Profile`."""

    step: StepSummary
    params: int
    trainable_params: int
    macs: Phases[int]
    flops: Phases[int]
    seconds: Phases[float] | None
    memory: Memory
    modules: dict[str, ModuleCost]
    """By `named_modules()` name and in that order; the model itself is `""`."""
    ops: tuple[OpCost, ...]
    uncounted: tuple[str, ...]
    assumptions: tuple[str, ...]
    peak_flops: float | None = None
    """The device's highest FLOP/s in the step's main dtype, which utilisation is a share of."""
    measurement: Measurement | None = None
    """`None` for an estimate."""
    capacity: Capacity | None = None
    timeline: Timeline | None = None
    at_peak: tuple[Holding, ...] = ()
    """The largest holdings first."""
    remedies: tuple[Remedy, ...] = ()
    """For a trainer that does not fit its GPU, other training arguments."""
    communication: Communication | None = None
