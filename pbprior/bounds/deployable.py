"""Guarantees for single networks, which unlike the Gibbs classifier can be shipped.

The drawn networks, the priors' networks and one fixed network share one δ, split before any of
them is seen. So all their bounds hold at once, and anyone may pick the lowest. A kind of network
that is named in advance gets all of δ.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pbprior.base.errors import require
from pbprior.bounds.assessment import Assessment
from pbprior.bounds.betting import betting_upper
from pbprior.bounds.binomial import clopper_pearson, round_down, round_up
from pbprior.bounds.claims import Claim, risk_claim, weakest
from pbprior.bounds.grids import Option
from pbprior.bounds.inequalities.catoni import Catoni
from pbprior.bounds.inequalities.kl import KL
from pbprior.bounds.ledger import Budget, LedgerEntry
from pbprior.bounds.losses import ERROR_FACTS, Count, K, Probability, Sha256, Share, Size
from pbprior.bounds.rates import ERROR, RISK, Tally

Named = Literal["gibbs", "prior", "drawn"]
_EVENTS = {
    "drawn": "drawn networks",
    "prior": "hold-out bounds of the priors",
    "fixed": "disagreement of a network",
}


@dataclass(frozen=True)
class DrawnUpper:
    """For one h ~ Q, with ln(dQ/dP)(h) in place of the KL (Rivasplata et al. 2020).

    The error gets Catoni's inequality at `beta`, whose weight is charged here. Other rates, and
    the error if there is no `beta`, get the kl inequality.
    Losses between 0 and 1 get the betting bound.
    """

    log_ratio: float
    beta: Option | None

    def __call__(self, rate: str, tally: Tally, delta: float) -> float:
        require(not math.isnan(self.log_ratio), "The log density ratio is NaN.")
        nats = max(self.log_ratio, 0.0)  # Raising a negative log ratio only loosens the bound.
        beta, mean = self.beta, min(1.0, tally.mean)
        if tally.losses:
            return betting_upper(tally.losses, delta, nats)
        if beta is None or rate not in (ERROR.name, RISK.name):
            return KL().bound(mean, nats, tally.n, delta)
        return Catoni().bound(mean, nats, tally.n, round_down(delta * beta.weight), beta.value)


def drawn_betas(budget: Budget) -> tuple[Option | None, ...]:
    """A run that uses Catoni's inequality uses it, with the same grid, for its drawn networks."""
    is_catoni = budget.inequality == Catoni.name
    return budget.trade_offs.options if is_catoni and budget.trade_offs else (None,)


@dataclass(frozen=True)
class Candidate:
    """A network with `errors` errors on a bound set of n examples or groups, and its share of δ.

    `bound` is on its risk. `errors` is None if its labels are no classes.
    Format 1 claimed nothing else, and has no `assessment`.
    """

    origin: Literal["drawn", "prior"]
    k: K
    n: Size
    errors: Count | None
    log_density_ratio: float | None
    trade_off: Option | None
    delta: Probability
    bound: Share
    test_error: Share | None
    assessment: Assessment | None
    sha256: Sha256
    signature: list[float]

    @property
    def claims(self) -> tuple[Claim, ...]:
        if self.assessment:
            return self.assessment.claims
        return (risk_claim(ERROR_FACTS, self.bound, self.n, self.delta),)

    @property
    def rank(self) -> tuple[bool, float]:
        """The best network meets its target at the least cost, or else has the lowest bound."""
        if not (self.assessment and self.assessment.rule):
            return False, self.bound
        met = self.assessment.meets_target
        claim = self.claims[1] if met else weakest(self.claims, self.assessment.rule)
        return not met, claim["at_most"] if "at_most" in claim else -claim["at_least"]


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
    named: Named | None = None
    covers_fixed: bool = True

    @property
    def origins(self) -> list[str]:
        """The kinds of network that get a share. A disagreement covers only an error rate."""
        kinds = _EVENTS if self.covers_fixed else ("drawn", "prior")
        return [origin for origin in kinds if self.named in (None, origin)]

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        return tuple(LedgerEntry(_EVENTS[origin], self._share) for origin in self.origins)

    def part(self, weight: float = 1.0) -> float:
        """The δ of one network. For a drawn one, `weight` is that of the chosen λ."""
        return round_down(self._share / self.ks / self.family_size * weight)

    def through_disagreement(
        self, candidates: Sequence[Candidate], counts: Sequence[int], inputs: int
    ) -> Disagreement:
        """The best bound on a fixed network that differs from each candidate on so many inputs.

        Each input is one trial. The choice of the candidate is paid for.
        """
        options = (
            self.disagreement(*pair, inputs) for pair in zip(candidates, counts, strict=True)
        )
        return min(options, key=lambda option: option.bound)

    def disagreement(self, reference: Candidate, count: int, inputs: int) -> Disagreement:
        require("fixed" in self.origins, "The run kept no part of δ for a fixed network.")
        delta = self.part(1 / 2)  # At each k there are two networks to compare with.
        rate = clopper_pearson(count, inputs, delta)
        bound = min(1.0, round_up(reference.bound + rate))
        return Disagreement(reference, inputs, count, delta, rate, bound)

    @property
    def _share(self) -> float:
        return round_down(self.delta / len(self.origins))


@dataclass(frozen=True)
class Deployable:
    """The single networks of a run, which share a δ of their own."""

    delta: Probability
    ledger: tuple[LedgerEntry, ...]
    candidates: tuple[Candidate, ...]
    named: Named | None

    def best(self, origin: str | None = None) -> Candidate:
        matching = (c for c in self.candidates if origin in (None, c.origin))
        return min(matching, key=lambda candidate: candidate.rank)
