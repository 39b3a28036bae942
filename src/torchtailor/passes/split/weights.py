"""Notices that weights have changed since a back end copied them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchtailor._torch.splitting import stamp
from torchtailor.trace.layout import Layout

_BLOCK = 4096
"""The bytes that one checksum covers."""
_COPIED_UP_TO = 4 * _BLOCK


class WeightWatch:
    """Remembers weights as they are now.

    A write through `.data` or NumPy moves no version counter, and moving averages and merged adapters are
    written so. Only reading the weights again shows it, which `frozen` leaves out.
    """

    def __init__(self, weights: Sequence[Tensor], *, frozen: bool) -> None:
        self._stamps = list(map(stamp, weights))
        self._storages = [weight.detach() for weight in weights]  # so that no other gets their addresses
        self._contents = [] if frozen else list(map(_Contents, weights))

    def changed(self, weights: Sequence[Tensor]) -> set[int]:
        """Return the positions of those that are other tensors, or have other values."""
        if (stamps := list(map(stamp, weights))) != self._stamps:
            return {
                place for place, now in enumerate(stamps) if self._stamps[place : place + 1] != [now]
            } or {0}
        return {place for place, contents in enumerate(self._contents) if contents.have_changed()}


class _Contents:
    """A copy of a small tensor's bytes, or a sum for each block of a large one's."""

    def __init__(self, tensor: Tensor) -> None:
        self._blocks: Tensor | None = None
        self._ends: list[tuple[Tensor, Tensor]] = []
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or not _is_plain(tensor):
            return
        start, stop = Layout.of(tensor).byte_range
        data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        ends = [data[start:stop]]
        if stop - start > _COPIED_UP_TO:
            first = start + -start % 8
            last = stop - (stop - first) % _BLOCK
            self._blocks = data[first:last].view(torch.int64).view(-1, _BLOCK // 8)
            self._sums = self._blocks.sum(1)
            ends = [data[start:first], data[last:stop]]
        words = (end.view(torch.int32) if (end.storage_offset() | len(end)) % 4 == 0 else end for end in ends)
        self._ends = [(end, end.clone()) for end in words if len(end)]

    def have_changed(self) -> bool:
        if self._blocks is not None and not torch.equal(self._blocks.sum(1), self._sums):
            return True
        return not all(torch.equal(now, before) for now, before in self._ends)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)
