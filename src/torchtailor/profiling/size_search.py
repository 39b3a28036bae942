"""Finds the largest size whose peak is within a limit, from as few peaks as it can."""

import math
from collections.abc import Callable

import numpy

from torchtailor.errors import InputError

# A step can have a peak that barely moves until activations overtake the optimizer's, so extrapolation is
# capped: the inputs for a wild guess may be real tensors.
_MOST_GROWTH = 32
_SURELY_GROWN = 2**15
_PATIENCE = 3
_BLIND_GROWTH, _ENDLESS = 4, 1 << 26


def largest_within(limit: int, peak_of: Callable[[int], float], start: int, start_peak: float) -> int:
    """A size that is within the limit while the next one is not. `start` must be within it.

    `peak_of` is infinite for a size that fails for some other reason than its peak.
    """
    peaks = {start: start_peak}
    low, high = start, math.inf
    widths = [math.inf] * _PATIENCE
    while high - low > 1:
        is_stalling = high - low > widths[-_PATIENCE] / 2
        widths.append(high - low)
        size = _next_size(peaks, limit, low, high, is_stalling)
        peaks[size] = peak_of(size)
        if size >= _SURELY_GROWN and peaks[size] == start_peak and high == math.inf:
            raise InputError(
                f"The peak is the same at sizes {start} and {size:,}, so there is no largest size."
            )
        low, high = (size, high) if peaks[size] <= limit else (low, size)
    return low


def largest_multiple_within(limit: int, peak_of: Callable[[int], float], stride: int, found: int) -> int:
    """Look past the gap after `found`: among multiples of `stride`, which runs, and then of its halves."""
    count = found // stride + 1
    if (peak := peak_of(count * stride)) == math.inf:
        return found
    if peak <= limit:
        count = largest_within(limit, lambda count: peak_of(count * stride), count, peak) + 1
    size = (count - 1) * stride
    while stride := stride // 2:
        if peak_of(size + stride) <= limit:
            size += stride
    return max(size, found)


def _next_size(peaks: dict[int, float], limit: int, low: int, high: float, is_stalling: bool) -> int:
    crossing = _crossing(peaks, limit, low, high)
    if high == math.inf:
        return max(low + 1, int(min(crossing or math.inf, low * _MOST_GROWTH)))
    if crossing is None or (is_stalling and crossing > low + 1):
        return _halfway(low, int(high))
    return max(low + 1, min(int(crossing), int(high) - 1))


def _crossing(peaks: dict[int, float], limit: int, low: int, high: float) -> float | None:
    """Where a parabola, or else a line, through the nearest peaks meets the limit between the bounds."""
    known = [size for size, peak in peaks.items() if peak < math.inf]
    nearest = sorted(known, key=lambda size: abs(peaks[size] - limit))
    for sizes in (nearest[:3], nearest[:2]) if len(nearest) > 1 else ():
        curve = numpy.polynomial.Polynomial.fit(
            sizes, [peaks[size] - limit for size in sizes], len(sizes) - 1
        )
        roots = [root.real + 1e-6 for root in curve.trim(1e-3).roots().tolist() if not root.imag]
        if inside := [root for root in roots if low <= root < high]:
            return float(min(inside))
    return None


def _halfway(low: int, high: int) -> int:
    """A model's own limit is mostly a power of two, so those come first, and then the size just after."""
    power = 1 << (low.bit_length() + (high - 1).bit_length() - 1) // 2
    if low < power < high:
        return power
    return low + 1 if low.bit_count() == 1 else (low + high) // 2


def largest_accepted(is_accepted: Callable[[int], bool], start: int, step: int) -> int:
    """Return a size within 1% of the largest that is accepted, where no peak tells how far off that is.

    `start` must be accepted, and the next try is `step` further.
    """
    low, high = start, start + step
    while is_accepted(high):
        if high > _ENDLESS:
            raise InputError(f"Even size {high:,} fits, so there is no largest size.")
        low, high = high, high + (high - low) * _BLIND_GROWTH
    while high > low + max(low // 100, 1):
        middle = max(math.isqrt(low * high), low + 1)
        low, high = (middle, high) if is_accepted(middle) else (low, middle)
    return low
