"""How δ is divided, and the bound that follows from one row's share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pbprior.base.errors import require
from pbprior.bounds.binomial import clopper_pearson, round_down, round_up
from pbprior.bounds.deployable import Candidate, Disagreement, Named
from pbprior.bounds.fields import Count, LedgerEntry, Probability, Size, Weight
from pbprior.bounds.grids import ListGrid, Option, VarianceGrid
from pbprior.bounds.inequalities import INEQUALITIES
from pbprior.bounds.inequalities.catoni import Catoni
from pbprior.bounds.inequalities.inequality import Inequality
from pbprior.bounds.tally import Tally, example_upper

GIBBS_EVENTS = ("PAC-Bayes inequality", "Monte Carlo estimate")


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

    def holdout_bound(self, tally: Tally) -> float:
        """Any copies are taken to be the examples with the lowest losses."""
        tally = tally if self.distinct is None else tally.worst(self.distinct)
        return example_upper("", tally, self.holdout_delta) if tally.n else 1.0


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
        found = [self._under_both_readings(risk, kl, *self._terms(variance, o)) for o in options]
        require(
            all(bound >= 0 for bound in found),
            f"The inequality {self.budget.inequality} gave a negative bound or NaN. Mend it.",
        )
        return min(1.0, float(min(found))), options[found.index(min(found))]

    def _under_both_readings(self, risk: float, kl: float, n: int, *terms: float) -> float:
        """If the repeats are copies, the distinct examples have at most all the errors."""
        bound, distinct = self.inequality.bound(risk, kl, n, *terms), self.budget.distinct
        if distinct is None:
            return bound
        if distinct <= risk * n:
            return max(bound, 1.0)
        higher = min(1.0, round_up(risk * n / distinct))
        return max(bound, self.inequality.bound(higher, kl, distinct, *terms))

    def nats_per_error(self, risk: float, kl: float, variance: Option) -> float:
        """Near (risk, kl), minimising the bound is minimising this · n·R̂ + KL."""
        risk = min(max(risk, 0.5 / self.budget.n), 0.99)
        bound, trade_off = self.bound(risk, kl, variance)
        if bound >= 1:  # A capped bound has no slope, and any moderate price lowers it.
            return 0.5
        return self.inequality.slope(risk, kl, *self._terms(variance, trade_off))

    def _terms(self, variance: Option, trade_off: Option | None) -> tuple[int, float, float]:
        """n, the δ_i of this combination of choices, and the free parameter."""
        weight = variance.weight * (trade_off.weight if trade_off else 1.0)
        delta = round_down(self.budget.pac_bayes_delta * weight)
        return self.budget.n, delta, trade_off.value if trade_off else math.nan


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
    ) -> Bounder:
        """`values`, equally weighted, replace the inequality's own grid."""
        pac_bayes, monte_carlo = self.ledger
        weight, pairs = round_down(1 / len(self.ks)), inequality.grid(n)
        part = weight / self.family_size
        budget = Budget(
            n=n,
            inequality=INEQUALITIES.name_of(inequality),
            k_weight=weight,
            pac_bayes_delta=pac_bayes.delta * part,
            monte_carlo_delta=monte_carlo.delta * part,
            holdout_delta=self.delta * part,
            variances=variances,
            trade_offs=ListGrid.uniform(values)
            if values
            else ListGrid.of(pairs)
            if pairs
            else None,
            distinct=distinct,
        )
        return Bounder(inequality, budget)


_EVENTS = {
    "drawn": "drawn networks",
    "prior": "hold-out bounds of the priors",
    "fixed": "disagreement of a network",
}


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


def drawn_betas(budget: Budget) -> tuple[Option | None, ...]:
    """A run that uses Catoni's inequality uses it, with the same grid, for its drawn networks."""
    is_catoni = budget.inequality == Catoni.name
    return budget.trade_offs.options if is_catoni and budget.trade_offs else (None,)


def population_deltas(delta: float, subgroups: int) -> list[float]:
    """The part of δ for all the examples, and then each subgroup's part."""
    if subgroups == 0:
        return [delta]
    return [round_down(delta / 2), *[round_down(delta / 2 / subgroups)] * subgroups]


def recall_delta(delta: float) -> float:
    return round_down(delta / 2)
