"""How δ is divided. Every part is fixed before the bound set is seen.

A run has two guarantees, each with a δ of its own:

    The Gibbs classifier                                        `Accountant`
        the inequality | the Monte Carlo estimate
            each k, and each of a family of settings            `Budget`
                each λ, and each τ or β, by its weight          `Bounder`

    The single networks                                         `DeployableAccountant`
        the drawn networks | the priors' | one fixed network
            each k, and each of a family of settings            `DeployableAccountant.part`
                all the examples | each subgroup                `population_deltas`
                    the first claim | each of the others        `claim_deltas`

`evaluate` has one classifier, so its `family_delta` goes straight to the populations. The metric
`RiskBound` divides its δ between its looks, by `look_delta`. Within a claim, `claimer.py` divides
its part equally between a grid's thresholds, or the two sides of a drawn network's ratio. Under a
user's own Trainer, each validation counts as a larger family, by `validation_family`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import cast

from pbprior.base.errors import require
from pbprior.bounds.binomial import clopper_pearson, round_down, round_up
from pbprior.bounds.deployable import Candidate, Disagreement, Named
from pbprior.bounds.fields import Count, LedgerEntry, Probability, Size, Weight
from pbprior.bounds.grids import ListGrid, Option, VarianceGrid, equally_weighted
from pbprior.bounds.inequalities import INEQUALITIES
from pbprior.bounds.inequalities.catoni import Catoni
from pbprior.bounds.inequalities.inequality import Inequality
from pbprior.bounds.tally import Method, Tally, fixed_upper

GIBBS_EVENTS = ("PAC-Bayes inequality", "Monte Carlo estimate")
_NETWORK_EVENTS = {
    "drawn": "drawn networks",
    "prior": "hold-out bounds of the priors",
    "fixed": "disagreement of a network",
}
_RESERVE = 1e-9
_JUST_UNDER_1 = Fraction(round_down(1))  # It keeps a float a float, and a Fraction a Fraction.


# The Gibbs classifier


@dataclass(frozen=True)
class Accountant:
    """Splits δ between the two events that can fail, and each share equally between the ks.

    Every part is also divided by `family_size`, which pays for tuning.
    """

    delta: float
    monte_carlo_share: float
    ks: Sequence[float]
    family_size: int = 1

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        shares = (1 - self.monte_carlo_share, self.monte_carlo_share)
        return tuple(
            LedgerEntry(what, round_down(self.delta * share))
            for what, share in zip(GIBBS_EVENTS, shares, strict=True)
        )

    def bounder(
        self,
        n: int,
        inequality: Inequality,
        variances: VarianceGrid,
        values: Sequence[float] = (),
        distinct: int | None = None,
    ) -> "Bounder":
        """For one k. `values`, equally weighted, replace the inequality's own grid."""
        pac_bayes, monte_carlo = self.ledger
        k_weight = round_down(1 / len(self.ks))
        part = k_weight / self.family_size
        trade_offs = equally_weighted(values) if values else inequality.grid(n)
        budget = Budget(
            n=n,
            inequality=INEQUALITIES.name_of(inequality),
            k_weight=k_weight,
            pac_bayes_delta=pac_bayes.delta * part,
            monte_carlo_delta=monte_carlo.delta * part,
            holdout_delta=self.delta * part,
            variances=variances,
            trade_offs=ListGrid.of(trade_offs) if trade_offs else None,
            distinct=distinct,
        )
        return Bounder(inequality, budget)


@dataclass(frozen=True)
class Budget:
    """One row's part of each share of δ, and the families that it may choose from.

    All of it is fixed before the bound set is seen. `inequality` is a built-in name, or the import
    path of outside code. `trade_offs` is the grid of its free parameter, such as τ or β.
    If some of the n examples may be copies, only `distinct` of them are known to be independent.
    """

    n: Size
    inequality: str
    k_weight: Weight
    pac_bayes_delta: Probability
    monte_carlo_delta: Probability
    holdout_delta: Probability
    variances: VarianceGrid
    trade_offs: ListGrid | None
    distinct: Count | None = None
    holdout_method: Method = "exact"

    def holdout_bound(self, tally: Tally) -> float:
        """Any copies are taken to be the examples with the lowest losses."""
        if self.distinct is not None:
            tally = tally.worst(self.distinct)
        return fixed_upper(self.holdout_method, grouped=False)("risk", tally, self.holdout_delta)


@dataclass(frozen=True)
class Bounder:
    """An inequality, applied within a budget."""

    inequality: Inequality
    budget: Budget

    @classmethod
    def of(cls, budget: Budget) -> "Bounder":
        """The Bounder of a stored budget. An inequality that is not built in is refused."""
        return cls(INEQUALITIES.named(budget.inequality), budget)

    def bound(self, risk: float, kl: float, variance: Option) -> tuple[float, Option | None]:
        """The tightest bound on the true Gibbs error, and the τ or β that gives it."""
        options = self.budget.trade_offs.options if self.budget.trade_offs else (None,)
        bounds = [self._bound_at(risk, kl, variance, trade_off) for trade_off in options]
        require(
            all(bound >= 0 for bound in bounds),
            f"The inequality {self.budget.inequality} gave a negative bound or NaN. Mend it.",
        )
        lowest = min(bounds)
        return min(1.0, float(lowest)), options[bounds.index(lowest)]

    def nats_per_error(self, risk: float, kl: float, variance: Option) -> float:
        """Near (risk, kl), minimising the bound is minimising this · n·R̂ + KL."""
        n = self.budget.n
        risk = min(max(risk, 0.5 / n), 0.99)
        bound, trade_off = self.bound(risk, kl, variance)
        if bound >= 1:  # A capped bound has no slope, and any moderate price lowers it.
            return 0.5
        parameter = trade_off.value if trade_off else math.nan
        return self.inequality.slope(risk, kl, n, self._delta(variance, trade_off), parameter)

    def _delta(self, variance: Option, trade_off: Option | None) -> float:
        """The δ of one combination of choices."""
        weight = variance.weight * (trade_off.weight if trade_off else 1.0)
        return round_down(self.budget.pac_bayes_delta * weight)

    def _bound_at(
        self, risk: float, kl: float, variance: Option, trade_off: Option | None
    ) -> float:
        """It holds whether repeated inputs are independent draws or copies."""
        n, distinct = self.budget.n, self.budget.distinct
        delta = self._delta(variance, trade_off)
        parameter = trade_off.value if trade_off else math.nan
        bound = self.inequality.bound(risk, kl, n, delta, parameter)
        if distinct is None:
            return bound
        # If the repeats are copies, the distinct examples have at most all the errors.
        if distinct <= risk * n:
            return max(bound, 1.0)
        distinct_risk = min(1.0, round_up(risk * n / distinct))
        return max(bound, self.inequality.bound(distinct_risk, kl, distinct, delta, parameter))


# The single networks


@dataclass(frozen=True)
class DeployableAccountant:
    """Splits δ equally between the kinds of single network, and each share between the `ks`.

    All their bounds then hold at once, so anyone may pick the lowest. A kind that is `named` in
    advance gets all of δ. `covers_fixed` keeps a share for a network from outside the run.
    """

    delta: float
    ks: int
    family_size: int = 1
    named: Named | None = None
    covers_fixed: bool = True

    @property
    def origins(self) -> list[str]:
        """The kinds of network that get a share."""
        kinds = ("drawn", "prior", "fixed") if self.covers_fixed else ("drawn", "prior")
        return [origin for origin in kinds if self.named in (None, origin)]

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        return tuple(LedgerEntry(_NETWORK_EVENTS[origin], self._share) for origin in self.origins)

    @property
    def _share(self) -> float:
        return round_down(self.delta / len(self.origins))

    def part(self, weight: float = 1.0) -> float:
        """The δ of one network. For a drawn one, `weight` is that of the chosen λ."""
        return round_down(self._share / self.ks / self.family_size * weight)

    def disagreement(self, reference: Candidate, count: int, inputs: int) -> Disagreement:
        """The bound on a fixed network that differs from `reference` on `count` of the inputs."""
        require("fixed" in self.origins, "The run kept no part of δ for a fixed network.")
        delta = self.part(1 / 2)  # At each k there are two networks to compare with.
        rate = clopper_pearson(count, inputs, delta)
        return Disagreement(
            reference=reference,
            inputs=inputs,
            disagreements=count,
            delta=delta,
            rate_upper=rate,
            bound=min(1.0, round_up(reference.bound + rate)),
        )

    def through_disagreement(
        self, candidates: Sequence[Candidate], counts: Sequence[int], inputs: int
    ) -> Disagreement:
        """The lowest such bound over the candidates, each of which has its own part of δ."""
        options = [
            self.disagreement(candidate, count, inputs)
            for candidate, count in zip(candidates, counts, strict=True)
        ]
        return min(options, key=lambda option: option.bound)


def drawn_betas(budget: Budget) -> tuple[Option | None, ...]:
    """A run that uses Catoni's inequality uses it, with the same grid, for its drawn networks."""
    if budget.inequality == Catoni.name and budget.trade_offs:
        return budget.trade_offs.options
    return (None,)


# The claims about one classifier


def population_deltas(delta: float, subgroups: int) -> list[float]:
    """The part of δ for all the examples, and then each subgroup's part."""
    return _half_to_the_first(delta, others=subgroups)


def claim_deltas(delta: float, claims: int) -> list[float]:
    """The parts of one population's δ. The first claim is the target's, or else the risk's."""
    return _half_to_the_first(delta, others=claims - 1)


def target_delta(delta: float) -> float:
    """The part of one population's δ that proves a target. Other claims always stand beside it."""
    return claim_deltas(delta, claims=2)[0]


def family_delta(delta: float, family_size: int) -> float:
    """The δ of one of a family. It is a Fraction, since a float could underflow."""
    return delta if family_size == 1 else cast(float, Fraction(delta) / family_size)


def _half_to_the_first(delta: float, others: int) -> list[float]:
    """The first part is half of δ, or all of it if it is alone. The others are equal."""
    if others == 0:
        return [delta]
    return [delta / 2 * _JUST_UNDER_1] + [delta / 2 / others * _JUST_UNDER_1] * others


# Repeated looks at held-out examples


def look_delta(delta: float, looks: int, number: int) -> float:
    """The part of δ for the look with this `number`, from 1, when `looks` were declared.

    A single look gets all of δ, and a second none. Several keep a tiny reserve, so that one too
    many ends no training. The j-th extra look gets 1/(j(j + 1)) of it, and those sum to 1.
    """
    reserve = _RESERVE if looks > 1 else 0.0
    extra = number - math.floor(looks)
    if extra > 0:
        return delta * (reserve / (extra * (extra + 1)))
    return delta * ((1 - reserve) / looks)


def validation_family(number: int) -> int:
    """Validation number j gets 1/(j(j + 1)) of its δ. Those parts sum to 1."""
    return number * (number + 1)
