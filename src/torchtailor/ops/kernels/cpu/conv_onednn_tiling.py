"""How much of an image oneDNN's last-resort forward convolution unfolds at a time.

It scores a handful of tiles that fit the second-level cache and takes the best. This is that choice for one
thread; with more, each is taken to hold a tile of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod, sqrt

from torchtailor._torch.cpu import second_level_cache
from torchtailor.ops.kernels.cpu.conv_problem import Convolution
from torchtailor.ops.kernels.cpu.sizes import FLOAT, round_up

_USUAL_CACHE = 1 << 20
_FEWEST_FILTERS = 8
_GEMM_ROWS = 48
_CACHE_MISS_COST = 20
_STRIDED_UNFOLD_COST = 8


def tile_bytes(conv: Convolution, vector: int) -> int:
    cache = (second_level_cache() or _USUAL_CACHE) // FLOAT
    tiler = _Tiler(conv, vector, cache, prod(conv.kernel), prod(conv.out_size))
    filters, pixels = max(tiler.candidates(), key=lambda tile: tiler.score(*tile))
    return tiler.channels(filters, pixels) * tiler.taps * pixels * conv.dtype.itemsize


@dataclass(frozen=True)
class _Tiler:
    """A tile is filters by output pixels, over the input channels that then fit. Sizes are in floats."""

    conv: Convolution
    vector: int
    cache: int
    taps: int
    pixels: int

    @property
    def all_pixels(self) -> int:
        return self.conv.batch * self.conv.groups * self.pixels

    @property
    def per_pixel(self) -> int:
        """One channel's input and its unfolded patch."""
        return prod(self.conv.stride) + self.taps

    @property
    def per_channel(self) -> int:
        return self.taps * self.conv.group_out

    def candidates(self) -> Iterator[tuple[int, int]]:
        made, taken = self.conv.group_out, self.conv.group_in
        yield made, self.pixels
        if self.pixels == self.all_pixels and self.channels(made, self.pixels) == taken:
            return
        for filters, pixels in self._seeds():
            more, fewer = round_up(filters, _FEWEST_FILTERS), filters - filters % _FEWEST_FILTERS
            shorter = pixels - pixels % _GEMM_ROWS
            longer = round_up(pixels, self.vector), round_up(pixels, _GEMM_ROWS)
            for width, length in (
                (filters, pixels),
                (fewer, shorter),
                *((more, n) for n in (shorter, *longer)),
            ):
                yield min(max(width, _FEWEST_FILTERS), made), min(max(length, self.vector), self.pixels)

    def _seeds(self) -> Iterator[tuple[int, int]]:
        """All channels and the filters that fit; the most work for each float held; all of both."""
        made, taken = self.conv.group_out, self.conv.group_in
        filters = self._filters_that_fit(taken, self.vector)
        yield filters, self._pixels_that_fit(taken, filters)
        most = max(1, self.cache // (2 * (_FEWEST_FILTERS * self.per_pixel + self.per_channel)))
        if most < taken:
            channels = taken // (taken // most)
            pixels = max(1, (self.cache - 2 * self.per_channel * channels) // (2 * channels * self.per_pixel))
            if self.cache // 2 // pixels > made:
                yield made, self._pixels_that_fit(channels, made)
            elif pixels > self.all_pixels:
                yield self._filters_that_fit(channels, self.all_pixels), self.all_pixels
            else:
                yield self.cache // 2 // pixels, pixels
        pixels = self._pixels_that_fit(taken, made)
        yield made, max(self.vector, pixels - pixels % self.vector)

    def _filters_that_fit(self, channels: int, pixels: int) -> int:
        room = self.cache - channels * (self.per_pixel * pixels + self.per_channel)
        return min(max(room // pixels, _FEWEST_FILTERS), self.conv.group_out)

    def _pixels_that_fit(self, channels: int, filters: int) -> int:
        room = self.cache - self.per_channel * channels
        return min(max(room // (self.per_pixel * channels + filters), self.vector), self.all_pixels)

    def _channels_that_fit(self, filters: int, pixels: int) -> int:
        if pixels >= self.all_pixels and self.cache // (self.per_pixel * pixels) >= self.conv.group_in:
            return self.conv.group_in
        return (self.cache - filters * pixels) // (self.per_pixel * pixels + self.per_channel)

    def channels(self, filters: int, pixels: int) -> int:
        """Spread evenly over the fewest passes."""
        most, taken = max(1, self._channels_that_fit(filters, pixels)), self.conv.group_in
        return max(1, taken // (round_up(taken, most) // most))

    def score(self, filters: int, pixels: int) -> float:
        """Rewards full tiles, few trips to memory, and much arithmetic for each float loaded."""
        channels = self.channels(filters, pixels)
        tiled = (filters, self.conv.group_out), (pixels, self.pixels), (channels, self.conv.group_in)
        fullness = prod(whole / round_up(whole, part) for part, whole in (*tiled, (3 * self.vector, pixels)))
        depth, rows = channels * self.taps, round_up(pixels, self.vector)
        work = filters * pixels * depth
        intensity = work / (rows * depth + filters * (round_up(depth, self.vector) + rows))
        return fullness * intensity * sqrt(work) / self._traffic(filters, pixels)

    def _traffic(self, filters: int, pixels: int) -> float:
        conv, channels = self.conv, self.channels(filters, pixels)
        passes = round_up(conv.group_in, channels) // channels
        written = conv.group_out * round_up(self.all_pixels, self.vector) * (2 * passes - 1)
        read = self.taps * conv.group_in * round_up(self.all_pixels * prod(conv.stride), self.vector)
        unfolded = 2 * read * round_up(pixels, self.vector) / pixels
        unfolded *= _STRIDED_UNFOLD_COST if conv.stride[-1] > 1 else 1
        weights = conv.group_out * round_up(conv.group_in * self.taps, self.vector)
        cost = _CACHE_MISS_COST if self._channels_that_fit(filters, pixels) < 1 else 1
        return cost * (written + read + unfolded + weights)
