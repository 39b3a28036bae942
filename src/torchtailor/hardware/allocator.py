"""A model of torch's caching allocator, after `c10/cuda/CUDACachingAllocator.cpp`."""

import bisect
import os
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass

MIB = 2**20
GRANULE = 512
_LARGEST_SMALL = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGE_SEGMENT = 20 * MIB
_LEAST_WITH_OWN_SEGMENT = 10 * MIB
_ENDLESS = 2**62


def rounded(nbytes: int, multiple: int = GRANULE) -> int:
    return -(-nbytes // multiple) * multiple


@dataclass(eq=False, slots=True)
class SegmentBlock:
    """A stretch of one segment, between its neighbours."""

    address: int
    size: int
    is_small: bool
    is_free: bool = True
    before: "SegmentBlock | None" = None
    after: "SegmentBlock | None" = None
    stream: int = 0

    @property
    def pool(self) -> tuple[int, bool]:
        return self.stream, self.is_small


class _Pool:
    """Free pieces, in the order in which a best fit tries them."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, int, SegmentBlock]] = []

    def add(self, piece: SegmentBlock) -> None:
        bisect.insort(self.entries, (piece.size, piece.address, piece))

    def remove(self, piece: SegmentBlock) -> None:
        del self.entries[bisect.bisect_left(self.entries, (piece.size, piece.address))]

    def take(self, size: int) -> SegmentBlock | None:
        index = bisect.bisect_left(self.entries, (size,))
        return self.entries.pop(index)[2] if index < len(self.entries) else None


class CachingAllocator:
    """Takes a segment from the device when no free piece is large enough.

    It gives segments back only when the device has no more than `limit`. If that does not help, a real one
    raises; this one carries on, so that `most_reserved` says how much it would have taken.
    """

    def __init__(self, limit: int = _ENDLESS) -> None:
        self.most_reserved = 0
        self.was_pressed = False
        """Whether it has had to give back its cache."""
        self._limit = limit
        self._reserved = 0
        self._next_address = 0
        self._pools: dict[tuple[int, bool], _Pool] = defaultdict(_Pool)
        """A stream reuses only the memory that it has allocated itself."""

    def allocate(self, nbytes: int, stream: int = 0) -> SegmentBlock:
        size = rounded(nbytes)
        is_small = size <= _LARGEST_SMALL
        piece = self._pools[stream, is_small].take(size) or self._grow(size, is_small)
        piece.is_free, piece.stream = False, stream
        if self._is_worth_splitting(piece, piece.size - size):
            rest = SegmentBlock(
                piece.address + size, piece.size - size, is_small, True, piece, piece.after, stream
            )
            if piece.after:
                piece.after.before = rest
            piece.size, piece.after = size, rest
            self._pools[piece.pool].add(rest)
        return piece

    def free(self, piece: SegmentBlock) -> None:
        pool, before, after = self._pools[piece.pool], piece.before, piece.after
        if after and after.is_free:
            pool.remove(after)
            _merge(piece, after)
        if before and before.is_free:
            pool.remove(before)
            _merge(before, piece)
            piece = before
        piece.is_free = True
        pool.add(piece)

    def _is_worth_splitting(self, piece: SegmentBlock, rest: int) -> bool:
        return rest > (0 if piece.is_small else _LARGEST_SMALL)

    def _grow(self, size: int, is_small: bool) -> SegmentBlock:
        if is_small:
            segment = _SMALL_SEGMENT
        else:
            segment = _LARGE_SEGMENT if size < _LEAST_WITH_OWN_SEGMENT else rounded(size, 2 * MIB)
        if self._reserved + segment > self._limit:
            self._release_unused_segments()
        self._reserved += segment
        self.most_reserved = max(self.most_reserved, self._reserved)
        self._next_address += segment
        return SegmentBlock(self._next_address - segment, segment, is_small)

    def _release_unused_segments(self) -> None:
        self.was_pressed = True
        for pool in self._pools.values():
            self._reserved -= sum(
                size for size, _, piece in pool.entries if not (piece.before or piece.after)
            )
            pool.entries = [entry for entry in pool.entries if entry[2].before or entry[2].after]


class ExpandableAllocator(CachingAllocator):
    """Simulates CUDA's caching allocator with expandable segments.

    `expandable_segments:True`: each pool is one range of addresses, whose pages are mapped as needed.

    Under pressure, every page that holds no tensor can be given back.
    """

    def __init__(self, limit: int = _ENDLESS) -> None:
        super().__init__(limit)
        self._mapped: Counter[tuple[int, bool]] = Counter()
        self._in_use = 0
        self._sharers: Counter[tuple[tuple[int, bool], int]] = Counter()
        """For each page, how many tensors start or end in it."""

    def _grow(self, size: int, is_small: bool) -> SegmentBlock:
        return SegmentBlock(0, _ENDLESS, is_small)

    def allocate(self, nbytes: int, stream: int = 0) -> SegmentBlock:
        piece = super().allocate(nbytes, stream)
        end = rounded(piece.address + piece.size, _page(piece))
        self._mapped[piece.pool] = max(self._mapped[piece.pool], end)
        self._count_pages(piece, 1)
        self.was_pressed = self._mapped.total() > self._limit
        self.most_reserved = max(self.most_reserved, self._in_use, min(self._mapped.total(), self._limit))
        return piece

    def free(self, piece: SegmentBlock) -> None:
        self._count_pages(piece, -1)
        super().free(piece)

    def _is_worth_splitting(self, piece: SegmentBlock, rest: int) -> bool:
        return rest > 0

    def _count_pages(self, piece: SegmentBlock, change: int) -> None:
        page = _page(piece)
        first, last = piece.address // page, (piece.address + piece.size - 1) // page
        self._in_use += change * page * max(0, last - first - 1)
        for edge in {(piece.pool, first), (piece.pool, last)}:
            was_used = self._sharers[edge] > 0
            self._sharers[edge] += change
            self._in_use += page * ((self._sharers[edge] > 0) - was_used)


def _page(piece: SegmentBlock) -> int:
    return _SMALL_SEGMENT if piece.is_small else _LARGE_SEGMENT


def _merge(piece: SegmentBlock, follower: SegmentBlock) -> None:
    piece.size += follower.size
    piece.after = follower.after
    if piece.after:
        piece.after.before = piece


def settings() -> dict[str, str]:
    """The allocator's options in this process's environment. CUDA's own variable comes first, as in torch."""
    text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return dict(re.findall(r"(\w+):(\[[^\]]*\]|[^,]*)", text.replace(" ", "")))


def is_expandable() -> bool:
    """torch for Windows has no expandable segments, and ignores the setting."""
    return settings().get("expandable_segments") == "True" and sys.platform != "win32"


def new_allocator(limit: int = _ENDLESS) -> CachingAllocator:
    """The kind that this process's environment asks for."""
    return (ExpandableAllocator if is_expandable() else CachingAllocator)(limit)
