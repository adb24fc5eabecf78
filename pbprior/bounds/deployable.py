"""Guarantees for single networks, which unlike the Gibbs classifier can be shipped.

The drawn networks, the priors' networks and one fixed network share one δ, split before any of
them is seen. So all their bounds hold at once, and anyone may pick the lowest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pbprior.bounds.binomial import clopper_pearson, round_down, round_up
from pbprior.bounds.grids import Option
from pbprior.bounds.inequalities.catoni import Catoni
from pbprior.bounds.inequalities.kl import KL
from pbprior.bounds.ledger import Budget, LedgerEntry
from pbprior.bounds.ranges import Count, K, Probability, Sha256, Share, Size
from pbprior.errors import require

NETWORK_EVENTS = ("drawn networks", "hold-out bounds of the priors", "disagreement of a network")


def drawn_bound(risk: float, log_ratio: float, n: int, delta: float, beta: Option | None) -> float:
    """For one h ~ Q, with ln(dQ/dP)(h) in place of the KL (Rivasplata et al. 2020).

    It is Catoni's inequality at `beta`, whose weight is charged here, or else the kl inequality.
    """
    require(not math.isnan(log_ratio), "The log density ratio is NaN.")
    nats = max(log_ratio, 0.0)  # It can be negative. Raising it to 0 only loosens the bound.
    if beta is None:
        return KL().bound(risk, nats, n, delta)
    return Catoni().bound(risk, nats, n, round_down(delta * beta.weight), beta.value)


def drawn_betas(budget: Budget) -> tuple[Option | None, ...]:
    """A run that uses Catoni's inequality uses it, with the same grid, for its drawn networks."""
    is_catoni = budget.inequality == Catoni.name
    return budget.trade_offs.options if is_catoni and budget.trade_offs else (None,)


@dataclass(frozen=True)
class Candidate:
    """A network with `errors` errors on the n examples of a bound set, and its share of δ."""

    origin: Literal["drawn", "prior"]
    k: K
    n: Size
    errors: Count
    log_density_ratio: float | None
    trade_off: Option | None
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
    family_size: int = 1

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        third = round_down(self.delta / 3)
        return tuple(LedgerEntry(what, third) for what in NETWORK_EVENTS)

    def drawn(
        self,
        k: float,
        budget: Budget,
        errors: int,
        log_ratio: float,
        weight: float,
        test: float | None,
    ) -> Candidate:
        """`weight` is that of the chosen λ, and `test` the test error."""
        n, delta = budget.n, round_down(self._part(0) * weight)
        bounds = {b: drawn_bound(errors / n, log_ratio, n, delta, b) for b in drawn_betas(budget)}
        beta = min(bounds, key=bounds.__getitem__)
        return Candidate("drawn", k, n, errors, log_ratio, beta, delta, bounds[beta], test, "", [])

    def prior(self, k: float, n: int, errors: int, test: float | None) -> Candidate:
        delta = round_down(self._part(1))
        bound = clopper_pearson(errors, n, delta)
        return Candidate("prior", k, n, errors, None, None, delta, bound, test, "", [])

    def _part(self, event: int) -> float:
        return self.ledger[event].delta / self.ks / self.family_size


@dataclass(frozen=True)
class Deployable:
    """The single networks of a run, which share a δ of their own."""

    delta: Probability
    ledger: tuple[LedgerEntry, ...]
    candidates: tuple[Candidate, ...]

    def best(self, origin: str | None = None) -> Candidate:
        matching = (c for c in self.candidates if origin in (None, c.origin))
        return min(matching, key=lambda candidate: candidate.bound)

    def through_disagreement(
        self, counts: Sequence[int], inputs: int, family_size: int = 1
    ) -> Disagreement:
        """The best bound on a fixed network that differs from each candidate on so many inputs.

        Each input is one trial. The choice of the candidate is paid for.
        """
        delta = round_down(self.ledger[2].delta / len(self.candidates) / family_size)
        options = []
        for candidate, count in zip(self.candidates, counts, strict=True):
            rate = clopper_pearson(count, inputs, delta)
            bound = min(1.0, round_up(candidate.bound + rate))
            options.append(Disagreement(candidate, inputs, count, delta, rate, bound))
        return min(options, key=lambda option: option.bound)
