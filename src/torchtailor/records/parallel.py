"""A standard layout of a job over several devices, as `parallel=` spells it."""

import math
import re
from dataclasses import dataclass, fields

from torchtailor.errors import InputError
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
