"""Guarantees for single networks, which unlike the Gibbs classifier can be shipped.

The drawn networks, the priors' networks and one fixed network share one δ, split before any of
them is seen. So all their bounds hold at once, and anyone may pick the lowest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pbprior.bounds.binomial import clopper_pearson, round_down, round_up
from pbprior.bounds.inequalities.kl import KL
from pbprior.bounds.ledger import LedgerEntry
from pbprior.bounds.ranges import Count, K, Probability, Sha256, Share, Size
from pbprior.errors import require

NETWORK_EVENTS = ("drawn networks", "hold-out bounds of the priors", "disagreement of a network")


def drawn_bound(risk: float, log_density_ratio: float, n: int, delta: float) -> float:
    """For one h ~ Q: the kl inequality with ln(dQ/dP)(h) for KL (Rivasplata et al. 2020)."""
    require(not math.isnan(log_density_ratio), "The log density ratio is NaN.")
    # It can be negative. Raising it to 0 only loosens the bound.
    return KL().bound(risk, max(log_density_ratio, 0.0), n, delta)


@dataclass(frozen=True)
class Candidate:
    """A network with `errors` errors on the n examples of a bound set, and its share of δ."""

    origin: Literal["drawn", "prior"]
    k: K
    n: Size
    errors: Count
    log_density_ratio: float | None
    delta: Probability
    bound: Share
    test_error: Share | None
    sha256: Sha256
    signature: list[float]


@dataclass(frozen=True)
class Disagreement:
    """A fixed network is wrong only where `reference` is wrong, or where the two disagree."""

    reference: Candidate
    inputs: Size
    disagreements: Count
    delta: Probability
    rate_upper: Share
    bound: Share


@dataclass(frozen=True)
class DeployableAccountant:
    delta: float
    ks: int

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        third = round_down(self.delta / 3)
        return tuple(LedgerEntry(what, third) for what in NETWORK_EVENTS)

    def drawn(
        self, k: float, n: int, errors: int, log_ratio: float, weight: float, test: float | None
    ) -> Candidate:
        """`weight` is that of the chosen λ, and `test` the test error."""
        delta = round_down(self.ledger[0].delta / self.ks * weight)
        bound = drawn_bound(errors / n, log_ratio, n, delta)
        return Candidate("drawn", k, n, errors, log_ratio, delta, bound, test, "", [])

    def prior(self, k: float, n: int, errors: int, test: float | None) -> Candidate:
        delta = round_down(self.ledger[1].delta / self.ks)
        bound = clopper_pearson(errors, n, delta)
        return Candidate("prior", k, n, errors, None, delta, bound, test, "", [])


@dataclass(frozen=True)
class Deployable:
    """The single networks of a run, which share a δ of their own."""

    delta: Probability
    ledger: tuple[LedgerEntry, ...]
    candidates: tuple[Candidate, ...]

    def best(self, origin: str | None = None) -> Candidate:
        matching = (c for c in self.candidates if origin in (None, c.origin))
        return min(matching, key=lambda candidate: candidate.bound)

    def through_disagreement(self, counts: Sequence[int], inputs: int) -> Disagreement:
        """The best bound on a fixed network that differs from each candidate on so many inputs.

        Each input is one trial. The choice of the candidate is paid for.
        """
        delta = round_down(self.ledger[2].delta / len(self.candidates))
        options = []
        for candidate, count in zip(self.candidates, counts, strict=True):
            rate = clopper_pearson(count, inputs, delta)
            bound = min(1.0, round_up(candidate.bound + rate))
            options.append(Disagreement(candidate, inputs, count, delta, rate, bound))
        return min(options, key=lambda option: option.bound)
