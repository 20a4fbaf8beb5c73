"""The searches behind `max` and `min`: the heaviest load, or the fewest replicas, that keep within the limits."""

import math
from collections.abc import Generator
from typing import NamedTuple

from gpucast.generation import MAX_REPLICAS

# The wait has no bound at the capacity itself, so the highest rate stays this far below it.
HIGHEST_SHARE = 0.95
_RATE_TOLERANCE = 1.02
_LOWEST_SHARE = 1e-3


class Outcome(NamedTuple):
    """What one value of the keyword gives."""

    is_good: bool  # no request waits for room, the rate is sustained, and the limits are kept
    most: float  # of that load, all the replicas have room or time for this much


# It yields each value that it wants tried, is sent the outcome, and returns the answer. So many can share a pass.
Search = Generator[float, Outcome, float]


def most_requests(has_limits: bool) -> Search:
    """Search for the largest batch or concurrency. Where none is good, one shows why."""
    most = max(int((yield 1).most), 1)
    return (yield from _bisection(1, most + 1)) if has_limits else most


def highest_rate(has_limits: bool) -> Search:
    """Search for the highest rate, to within 2%. Where none is good, one at which requests seldom meet shows why."""
    high = _rounded_down(HIGHEST_SHARE * (yield 1e-6).most)
    low = _rounded_down(_LOWEST_SHARE * high)
    if not has_limits or (yield high).is_good:
        return high
    if not (yield low).is_good:
        return low
    while low < (middle := _rounded_down((low + high) / 2)) and high > _RATE_TOLERANCE * low:
        low, high = (middle, high) if (yield middle).is_good else (low, middle)
    return low


def fewest_replicas(load: float, is_rate: bool) -> Search:
    """Search for the fewest replicas for a rate, or for so many requests at once.

    Where no number is good, the fewest that can take the load show why.
    """
    # With so many replicas, a request nearly always has one to itself.
    most = MAX_REPLICAS if is_rate else min(int(load), MAX_REPLICAS)
    alone = yield most
    each = alone.most / most * (HIGHEST_SHARE if is_rate else 1)
    fewest = min(math.ceil(load / each), most) if each else 1
    if not alone.is_good:
        return fewest
    bad, good = fewest - 1, fewest
    while good < most and not (yield good).is_good:
        bad, good = good, min(2 * good, most)
    return (yield from _bisection(good, bad))


def _bisection(good: int, bad: int) -> Search:
    while abs(good - bad) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if (yield middle).is_good else (good, middle)
    return good


def _rounded_down(rate: float) -> float:
    """To three digits, so that the rate which is printed is the one that was tried."""
    unit = 10.0 ** (math.floor(math.log10(rate)) - 2)
    return max(float(f"{math.floor(rate / unit) * unit:.3g}"), 1e-6)
