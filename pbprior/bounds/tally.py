"""A tally of losses, and the upper bound on their true mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pbprior.bounds.betting import Histogram, betting_upper, histogram_of
from pbprior.bounds.binomial import clopper_pearson, kl_inverse, round_up
from pbprior.bounds.fields import Count, NonNegative

# Among thousands of classes, the same counts recur.
_clopper_pearson = lru_cache(4096)(clopper_pearson)
_kl_inverse = lru_cache(4096)(kl_inverse)


@dataclass(frozen=True)
class Tally:
    """`events` in `n` independent units. A group contributes the mean of its rows.

    A unit's loss may lie between 0 and 1. `losses` then says how often each occurs.
    """

    n: Count
    events: NonNegative
    losses: Histogram | None = None

    @classmethod
    def of(cls, losses: np.ndarray, groups: np.ndarray | None, binary: bool) -> "Tally":
        """From each row's loss. `binary` losses are 0 or 1 by their definition."""
        if groups is not None:
            rows = np.bincount(groups)
            losses = np.bincount(groups, losses)[rows > 0] / rows[rows > 0]
        is_count = binary and groups is None
        return cls(len(losses), float(losses.sum()), None if is_count else histogram_of(losses))

    @classmethod
    def of_levels(cls, counts: np.ndarray) -> "Tally":
        """From how often each of the evenly spaced losses from 0 to 1 occurs."""
        losses = np.linspace(0, 1, len(counts))
        histogram = histogram_of(losses, counts) if len(counts) > 2 else None
        return cls(int(counts.sum()), float(losses @ counts), histogram)

    @property
    def mean(self) -> float:
        return self.events / self.n

    def upper(self, delta: float) -> float:
        """With probability 1 − δ, at least the true mean loss of a classifier fixed in advance.

        Counts get Clopper and Pearson's bound, and other losses the betting bound.
        """
        if self.n == 0:
            return 1.0
        if self.losses:
            return betting_upper(self.losses, delta)
        return _clopper_pearson(round(self.events), self.n, delta)

    def worst(self, n: int) -> "Tally":
        """The tally of the n units with the highest losses."""
        if not self.losses:
            return Tally(n, min(self.events, n))
        losses = np.array(sorted(self.losses, reverse=True))
        counts = np.diff(np.cumsum([self.losses[x] for x in losses]).clip(max=n), prepend=0)
        kept = {float(x): int(count) for x, count in zip(losses, counts, strict=True) if count}
        return Tally(n, float(losses @ counts), kept)


Upper = Callable[[str, Tally, float], float]
"""From a rate's name, its tally and a δ to an upper bound on the rate.

A fixed classifier has `example_upper` or `group_upper`, and a drawn one `deployable.DrawnUpper`.
"""


def example_upper(rate: str, tally: Tally, delta: float) -> float:
    return tally.upper(delta)


def group_upper(rate: str, tally: Tally, delta: float) -> float:
    """If only the sum of the groups' means was kept, it is no count, and gets Hoeffding's bound."""
    if tally.losses:
        return tally.upper(delta)
    return _kl_inverse(min(1.0, round_up(tally.mean)), -math.log(delta) / tally.n)


def fixed_upper(grouped: bool) -> Upper:
    return group_upper if grouped else example_upper


def tally_name(rate: str, population: int) -> str:
    """A tally's key in a certificate. Population 0 is all examples, and the subgroups follow."""
    return f"{rate} in subgroup {population}" if population else rate
