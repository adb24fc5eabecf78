"""How many held-out examples, or groups, a wanted bound needs."""

import math
from bisect import bisect_left

import numpy as np
from scipy.special import bdtr, ndtri

from pbprior.base.errors import require
from pbprior.bounds.histograms import histogram_of
from pbprior.bounds.tally import Tally

_MOST_EXAMPLES = 10**9


def chance_of_success(n: int, error: float, bound: float, delta: float) -> float:
    """The chance that n examples prove `bound` for a classifier with this true error."""

    def fails(errors: int) -> bool:
        return Tally(n, errors).upper(delta) > bound

    too_many = bisect_left(range(n + 1), True, key=fails)
    return float(bdtr(too_many - 1, n, error)) if too_many else 0.0


def examples_needed(error: float, bound: float, delta: float, chance: float) -> int:
    """An n with at least that chance, where n − 1 has less. The chance is not monotone in n."""
    require(
        0 <= error < bound < 1,
        f"--error is {error} and --bound {bound}. No number of examples proves a bound at or below "
        "the true error. Give shares with 0 ≤ error < bound < 1, such as 0.01 and 0.02.",
    )
    require(0 < delta < 1, f"--delta is {delta}. Give a number strictly between 0 and 1.")
    sizes = range(1, _MOST_EXAMPLES)
    place = bisect_left(
        sizes, True, key=lambda n: chance_of_success(n, error, bound, delta) >= chance
    )
    require(place < len(sizes), "That needs over a billion examples. Give a higher --bound.")
    return sizes[place]


def examples_for_mean(
    mean: float, spread: float | None, bound: float, delta: float, chance: float
) -> int:
    """For a loss in [0, 1] with this mean and standard deviation, by `Tally.upper`.

    The losses are taken to be 0 or one other value, and their sample mean to be normal.
    """
    widest = math.sqrt(mean * (1 - mean))
    spread = widest if spread is None else spread
    require(0 <= spread <= widest, "--spread is negative, or more than that mean and limit allow.")
    require(0 < delta < 1, f"--delta is {delta}. Give a number strictly between 0 and 1.")

    def suffices(n: int) -> bool:
        seen = mean + ndtri(chance) * spread / math.sqrt(n)
        high = min(1.0, seen + spread**2 / seen) if seen else 1.0
        count = min(n, math.ceil(n * seen / high))
        histogram = histogram_of(np.array([0, high]), np.array([n - count, count]))
        return Tally(n, high * count, histogram).upper(delta) <= bound

    needed = 1 + bisect_left(range(1, _MOST_EXAMPLES), True, key=suffices)
    require(needed < _MOST_EXAMPLES, "That needs over a billion examples. Give a higher --bound.")
    return needed
