"""A tally of losses, and the upper bound on their true mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from pbprior.bounds.betting import betting_upper
from pbprior.bounds.binomial import kl_inverse, round_up
from pbprior.bounds.exact import ratio_upper
from pbprior.bounds.fields import Count, NonNegative
from pbprior.bounds.histograms import Histogram, Shares, histogram_of

Method = Literal["exact", "betting"]
"""How losses between 0 and 1 were bounded. A fixed classifier had betting up to format 3."""

# Among thousands of classes, the same counts recur.
_ratio_upper = lru_cache(512)(ratio_upper)


@dataclass(frozen=True)
class Tally:
    """`events` in `n` independent units. A group contributes the mean of its rows.

    A unit's loss may lie between 0 and 1. `losses` then says how often each occurs. Where an
    answer selects some of a group's rows, the rate is a ratio of two means, which has `shares`.
    """

    n: Count
    events: NonNegative
    losses: Histogram | None = None
    shares: Shares | None = None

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
        if self.shares:
            bad, good, counts = np.array(self.shares).T
            return float(counts @ bad / (counts @ (bad + good)))
        return self.events / self.n

    def upper(self, delta: float) -> float:
        """With probability 1 − δ, at least the true rate of a classifier fixed in advance."""
        if self.n == 0:
            return 1.0
        errors = round(self.events)
        losses = self.losses or {0.0: self.n - errors, 1.0: errors}
        units = self.shares or tuple((loss, 1 - loss, times) for loss, times in losses.items())
        return _ratio_upper(units, delta)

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

A fixed classifier has `exact_upper`, and a drawn one `deployable.DrawnUpper`.
"""


def exact_upper(rate: str, tally: Tally, delta: float) -> float:
    return tally.upper(delta)


def fixed_upper(method: Method, grouped: bool) -> Upper:
    """The bound that a stored assessment of a fixed classifier used."""
    if method == "exact":
        return exact_upper
    return betting_on_groups if grouped else betting_on_rows


def betting_on_rows(rate: str, tally: Tally, delta: float) -> float:
    return betting_upper(tally.losses, delta) if tally.losses else tally.upper(delta)


def betting_on_groups(rate: str, tally: Tally, delta: float) -> float:
    """If only the sum of the groups' means was kept, it is no count, and gets Hoeffding's bound."""
    if tally.losses:
        return betting_upper(tally.losses, delta)
    return kl_inverse(min(1.0, round_up(tally.mean)), -math.log(delta) / tally.n)


def tally_name(rate: str, population: int) -> str:
    """A tally's key in a certificate. Population 0 is all examples, and the subgroups follow."""
    return f"{rate} in subgroup {population}" if population else rate
