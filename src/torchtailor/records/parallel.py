"""A standard layout of a job over several devices, as `parallel=` spells it, and the plan that picks one."""

import math
import re
from dataclasses import dataclass, fields
from typing import Literal

from torchtailor.errors import InputError
from torchtailor.records.budget import Terms
from torchtailor.records.plan import PlanRecord
from torchtailor.units import suggestion

_MOST_RANKS = 1 << 20
_NOT_YET = {"pp": "Pipeline", "ep": "Expert", "cp": "Context"}
_OTHER_NAMES = {"dp": "ddp", "zero3": "fsdp", "hsdp": "ddp and fsdp together"}


@dataclass(frozen=True, slots=True)
class Degrees:
    """The ranks along each dimension of the mesh, in its order: the last runs over neighbours."""

    ddp: int = 1
    fsdp: int = 1
    zero2: int = 1
    """FSDP that keeps weights gathered between forward and backward."""
    tp: int = 1

    @classmethod
    def parse(cls, text: object) -> "Degrees":
        example = 'like "fsdp=8" or "ddp=2,fsdp=8,tp=2"'
        if not isinstance(text, str):
            raise InputError(f"parallel must be text {example}, not {text!r:.80}.")
        names, given = [field.name for field in fields(cls)], dict[str, int]()
        for part in text.lower().split(","):
            if not (match := re.fullmatch(r"\s*(\w+)\s*=\s*0*([1-9][0-9]{0,8})\s*", part)):
                raise InputError(f"parallel takes degrees of at least 1, {example}; not {text!r:.80}.")
            if (name := match[1]) in _NOT_YET:
                raise InputError(f"{_NOT_YET[name]} parallelism is not supported. Use {', '.join(names)}.")
            if name not in names:
                hint = f" Use {_OTHER_NAMES[name]}." if name in _OTHER_NAMES else suggestion(name, names)
                raise InputError(f"parallel has no degree {name!r}.{hint or f' It takes {names}.'}")
            if name in given:
                raise InputError(f"parallel names {name} twice: {text!r:.80}.")
            given[name] = int(match[2])
        degrees = cls(**given)
        if degrees.fsdp > 1 and degrees.zero2 > 1:
            raise InputError("fsdp and zero2 are two ways to shard the same weights. Give one of them.")
        if degrees.world > _MOST_RANKS:
            raise InputError(
                f"parallel={text!r} has {degrees.world:,} ranks, and the most is {_MOST_RANKS:,}."
            )
        return degrees

    @property
    def sizes(self) -> dict[str, int]:
        """Those above 1."""
        return {field.name: size for field in fields(self) if (size := getattr(self, field.name)) > 1}

    @property
    def world(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def shards(self) -> int:
        return self.fsdp * self.zero2

    @property
    def replicas(self) -> int:
        """How many different batches the ranks take at once."""
        return self.ddp * self.shards

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.sizes.items()) or "ddp=1"


CheckpointingKind = Literal["none", "own", "blocks", "already"]
"""The model's own switch, each block under `torch.utils.checkpoint`, or whatever the model came with."""


@dataclass(frozen=True, slots=True)
class Job:
    """One way to take a step on the global batch."""

    parallel: str
    checkpointing: CheckpointingKind
    micro_batch: int
    """The rows of one call of one replica."""
    splits: int
    """How many such calls take a replica's share of the batch."""


@dataclass(frozen=True, slots=True)
class Ranked:
    job: Job
    peak: int
    seconds: float
    exposed: float
    is_forecast: bool
    """Whether its figures come from a trace with few of the repeated layers."""


@dataclass(frozen=True, repr=False)
class StandardRecord(PlanRecord):
    """`before` is the global batch on one device. `after` is the fullest rank."""

    ranking: tuple[Ranked, ...]
    """The jobs that fit, the chosen one first."""
    rejected: dict[str, str]
    """Why each other layout is not among them."""
    styles: dict[str, str]
    """How tensor parallelism cuts each layer."""
    blocks: tuple[str, ...]
    finds_unused: bool
    node_size: int
    terms: Terms

    @property
    def job(self) -> Job:
        return self.ranking[0].job

    @property
    def parallel(self) -> str:
        return self.job.parallel

    @property
    def degrees(self) -> Degrees:
        return Degrees.parse(self.parallel)

    @property
    def mesh(self) -> tuple[int, ...]:
        return tuple(self.degrees.sizes.values()) or (1,)

    @property
    def micro_batch(self) -> int:
        """The most rows that a replica may pass in one call."""
        return self.job.micro_batch

    @property
    def accumulate(self) -> int:
        """The calls of each replica for one step of the optimizer."""
        return self.after.step.accumulate
