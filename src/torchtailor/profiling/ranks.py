"""What the other processes of a distributed run measured.

Figures pass through the process group's store. A collective would hang a run in which one rank profiles.
"""

import contextlib
import dataclasses
import json
from datetime import timedelta

import torch.distributed as dist
from torch import nn

from torchtailor._torch.live import collectives_so_far, default_store
from torchtailor._torch.storage import dense_parts
from torchtailor.records.codec import decode, fields_of
from torchtailor.records.profile import RankCost
from torchtailor.report.profile import Profile

_WAIT = timedelta(seconds=20)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first_rank() -> bool:
    return not _is_distributed() or dist.get_rank() == 0


class Ranks:
    """Made as a window opens. Windows match if they open after the same number of collectives."""

    @classmethod
    def join(cls, model: nn.Module) -> "Ranks | None":
        return cls(model) if _is_distributed() and dist.get_world_size() > 1 else None

    def __init__(self, model: nn.Module) -> None:
        self.rank, self._size = dist.get_rank(), dist.get_world_size()
        self._params = sum(_stored_elements(p) for p in model.parameters() if not nn.parameter.is_lazy(p))
        self._store = default_store()
        moment = f"torchtailor/{collectives_so_far()}"
        self._key = f"{moment}/{self._store.add(f'{moment}/windows/{self.rank}', 1)}"
        self._store.set(f"{self._key}/began/{self.rank}", "")

    def _cost(self, profile: Profile) -> RankCost:
        assert profile.measurement is not None
        counts = self._params, profile.macs.total, profile.flops.total
        timing = profile.measurement.seconds, profile.measurement.samples
        return RankCost(self.rank, *counts, *timing, profile.memory.peak)

    def publish(self, profile: Profile) -> None:
        with contextlib.suppress(RuntimeError):  # the store's process has left
            self._store.set(f"{self._key}/cost/{self.rank}", json.dumps(fields_of(self._cost(profile))))

    def added_to(self, profile: Profile, *, wait: bool) -> Profile:
        """With the figures of this rank and, if it may `wait`, of each that opened a matching window."""
        assert profile.measurement is not None
        costs = {self.rank: self._cost(profile)}
        with contextlib.suppress(RuntimeError):
            for rank in range(self._size) if wait else ():
                if rank != self.rank and self._store.check([f"{self._key}/began/{rank}"]):
                    self._store.wait([f"{self._key}/cost/{rank}"], _WAIT)
                    costs[rank] = decode(RankCost, json.loads(self._store.get(f"{self._key}/cost/{rank}")))
        ranks = tuple(costs[rank] for rank in sorted(costs))
        measurement = dataclasses.replace(profile.measurement, world_size=self._size, ranks=ranks)
        return dataclasses.replace(profile, measurement=measurement)


def _stored_elements(parameter: nn.Parameter) -> int:
    return dense_parts(parameter)[0].numel() if hasattr(parameter, "placements") else parameter.numel()
