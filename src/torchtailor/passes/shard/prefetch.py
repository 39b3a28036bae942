"""Gathers weights a group at a time, and the next group's while the present one computes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtailor._torch.autograd import running_node
from torchtailor._torch.live import after_backward
from torchtailor._torch.sharding import unwatched
from torchtailor.passes.shard.transfer import Hop, Transfer


class GatheredWeight(NamedTuple):
    weight: int
    hops: tuple[Hop, ...]
    cast: torch.dtype | None


class WeightSlot(NamedTuple):
    """Where a gathered weight is among the groups that are prefetched."""

    group: int
    member: int


class Prefetcher:
    """The gathered weights of one call, in its forward and its backward pass. It holds two groups at most."""

    def __init__(
        self, groups: Sequence[Sequence[GatheredWeight]], uses: Sequence[WeightSlot], pieces: Sequence[Tensor]
    ) -> None:
        """`uses` are those of forward, in order."""
        self._groups, self._uses, self.pieces = groups, uses, [piece.detach() for piece in pieces]
        self._last_uses = {site: position for position, site in enumerate(uses)}
        self._position = 0
        self._saved: set[int] = set()
        """The groups that backward will need."""
        self._present: dict[WeightSlot, Tensor] = {}
        self._coming: tuple[int, Transfer] | None = None

    def whole(self, site: WeightSlot) -> Tensor:
        """Return a weight as it is used. Once forward has had them all, the groups come in reverse."""
        is_forward = self._position < len(self._uses)
        with unwatched(), torch.no_grad():  # a checkpoint's block must not own its successor's collectives
            if site not in self._present:
                self._turn_to(site.group, is_forward=is_forward)
            elif self._coming and site.member == len(self._groups[site.group]) // 2:
                self._coming[1].proceed()
        whole = self._present[site]
        if is_forward:
            # Backward begins with the last group, so that stays.
            stays = torch.is_grad_enabled() and site.group == len(self._groups) - 1
            if self._last_uses[site] == self._position and not stays:
                del self._present[site]
            self._position += 1
        return whole

    def note_saved(self, site: WeightSlot) -> None:
        self._saved.add(site.group)

    def _turn_to(self, group: int, *, is_forward: bool) -> None:
        self._present.clear()
        if self._coming and self._coming[0] != group:
            self._drop()
        transfer, self._coming = self._coming[1] if self._coming else self._start(group), None
        self._present = {WeightSlot(group, member): whole for member, whole in enumerate(transfer.results())}
        later = (
            range(group + 1, len(self._groups)) if is_forward else sorted(self._saved & {*range(group)})[::-1]
        )
        if later:
            self._coming = later[0], self._start(later[0])
        if not is_forward and running_node() is not None:
            after_backward(self._drop)

    def _start(self, group: int) -> Transfer:
        return Transfer(
            (self.pieces[each.weight].to(each.cast or self.pieces[each.weight].dtype), each.hops)
            for each in self._groups[group]
        )

    def _drop(self) -> None:
        self._present.clear()
        if self._coming:
            self._coming[1].results()
            self._coming = None
