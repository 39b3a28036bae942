"""Finds the largest size whose peak is within a limit, from as few peaks as it can."""

import itertools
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
_JUST_ABOVE = 1.005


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


def largest_feasible(demand_of: Callable[[int], float | None], start: int) -> int:
    """Return the size at which the demand reaches 1, or 1 if none will do, for when each demand is costly.

    The result may be only predicted, but a size within 1% above it is known to be too large.
    `demand_of` gives `None` for a size that passes without a search, and infinity for one that does not run.
    """
    demands: dict[int, float] = {}
    low, high, size = 0, math.inf, start
    for tries in itertools.count(1):
        if (demand := demand_of(size)) is not None and demand < math.inf:
            demands[size] = demand
        low, high = (size, high) if (demand or 0) <= 1 else (low, size)
        if low > _ENDLESS:
            raise InputError(f"Even size {low:,} fits, so there is no largest size.")
        crossing = _where_demand_is_one(demands, size) if size in demands else None
        if crossing is not None and not low <= crossing < high:
            crossing = None
        is_trusted = crossing is not None and size == high and len(demands) > 1
        best = max(int(crossing or 0) if is_trusted else low, 1)
        if high <= best + max(best // 100, 1):
            break
        is_stalling = high < math.inf and len(demands) > 2 * _PATIENCE and tries % 2
        if crossing is None or is_stalling:
            size = low * _BLIND_GROWTH if high == math.inf else _halfway(max(low, 1), int(high))
        else:  # just above the crossing, where a failure ends the search
            size = int(min(max(crossing * _JUST_ABOVE, 1) + 1, high - 1, size * _MOST_GROWTH))
    return best


def _where_demand_is_one(demands: dict[int, float], size: int) -> float | None:
    """Draw a line from the demand at `size` through the nearest other one, or else through the origin."""
    other = min(demands.keys() - {size}, key=lambda each: abs(each - size), default=0)
    slope = (demands[size] - demands.get(other, 0)) / (size - other)
    if slope <= 0:
        return 0.0 if demands[size] > 1 else None
    return max(size + (1 - demands[size]) / slope, 0.0)
