"""How many held-out examples a wanted Clopper–Pearson bound needs."""

from bisect import bisect_left

from scipy.special import bdtr

from pbprior.bounds.claims import most_misses
from pbprior.errors import require

_MOST_EXAMPLES = 10**9


def chance_of_success(n: int, error: float, bound: float, delta: float) -> float:
    """That a classifier with this true error makes few enough errors on n examples."""
    allowed = most_misses(n, 1 - bound, delta)
    return float(bdtr(allowed, n, error)) if allowed >= 0 else 0.0


def examples_needed(error: float, bound: float, delta: float, chance: float) -> int:
    """An n with at least that chance, where n − 1 has less. The chance is a sawtooth in n."""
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
