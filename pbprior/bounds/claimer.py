"""From one classifier's tallies to its claims. Issuing and verifying both come through here."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

from pbprior.bounds import rates
from pbprior.bounds.binomial import round_down, round_up
from pbprior.bounds.claims import Claim, Wanted, in_units
from pbprior.bounds.fields import ERROR_FACTS, RiskFacts
from pbprior.bounds.ledger import claim_deltas, population_deltas
from pbprior.bounds.rates import Rate
from pbprior.bounds.rules import Rule
from pbprior.bounds.tally import Tally, Upper, betting_on_rows, exact_upper

# The claims that can be wanted for each class, and the rate that each is one minus.
_PER_CLASS = {"recall": rates.missed, "precision": rates.imprecise}
_LOWER_BOUNDS = ("recall", "precision", "answered", "coverage")


def all_claims(
    measure: Callable[[int, Rate], Tally],
    *,
    classes: Sequence[str],
    risk: RiskFacts,
    upper: Upper,
    wanted: Sequence[Wanted],
    rule: Rule | None,
    by: str | None,
    subgroups: Sequence[str],
    delta: float,
) -> list[Claim]:
    """The claims about all examples, and then about each of the `subgroups` of the column `by`.

    With probability 1 − δ, they all hold. `measure` gives a rate's tally in a population, which is
    0 for all examples, 1 for the first subgroup, and so on.
    """
    conditions = [None, *({by or "": name} for name in subgroups)]
    claims = []
    for population, share in enumerate(population_deltas(delta, len(subgroups))):
        claimer = Claimer(
            classes=classes,
            measure=partial(measure, population),
            upper=upper,
            risk=risk,
            where=conditions[population],
        )
        claims += claimer.claims(wanted, rule, share)
    return claims


class _Planned(NamedTuple):
    """A claim before it is measured: its name, the rate to bound, and the class that it names."""

    name: str
    rate: Rate
    label: int | None = None


@dataclass(frozen=True)
class Claimer:
    """The claims about one population, which is the examples `where`, or all of them.

    `measure` gives the tally of a rate among those examples, and `upper` bounds it.
    """

    classes: Sequence[str]
    measure: Callable[[Rate], Tally]
    upper: Upper
    risk: RiskFacts = field(default_factory=lambda: ERROR_FACTS)
    where: dict[str, str] | None = None

    def claims(self, wanted: Sequence[Wanted], rule: Rule | None, delta: float) -> list[Claim]:
        """The first claim is about the rule's target, or without a rule about the risk."""
        if rule is None:
            return self._without_rule(wanted, delta)
        if rule.covers:
            return self._covering(rule, delta)
        if rule.positive is None:
            return self._abstaining(rule, delta)
        if rule.grid_size:
            return self._flagging_on_grid(rule, rule.positive, wanted, delta)
        return self._flagging_at_order_statistic(rule, rule.positive, wanted, delta)

    def _without_rule(self, wanted: Sequence[Wanted], delta: float) -> list[Claim]:
        kind = self.risk["kind"]
        planned = [_Planned(kind, rates.ERROR if kind == "error" else rates.RISK)]
        for name, rate_of in _PER_CLASS.items():
            if name in wanted:
                planned += [_Planned(name, rate_of(c), c) for c in range(len(self.classes))]
        return self._measured(planned, delta)

    def _covering(self, rule: Rule, delta: float) -> list[Claim]:
        """The width was chosen on these examples, so only the target itself is claimed.

        If they are too few for the target, the claim is the coverage that zero misses prove.
        """
        coverage_delta, risk_delta = claim_deltas(delta, claims=2)
        tally = self.measure(rates.UNCOVERED)
        missed = self.upper(rates.UNCOVERED.name, tally, coverage_delta) if tally.n else 1.0
        coverage = self._claim("coverage", missed, n=tally.n, delta=coverage_delta)
        if missed <= 1 - rule.target:
            coverage["at_least"] = rule.target
        elif tally.events == 0:
            coverage["at_least"] = min(rule.target, coverage["at_least"])
        else:
            coverage["at_least"] = 0.0
        return [coverage, *self._without_rule(wanted=(), delta=risk_delta)]

    def _abstaining(self, rule: Rule, delta: float) -> list[Claim]:
        planned = [
            _Planned("answered_error", rates.ANSWERED_ERROR),
            _Planned("answered", rates.UNANSWERED),
        ]
        wrong, answered = self._measured(planned, delta, rule.grid_size)
        # The share that is wrong or unanswered follows from those two, and needs no δ.
        error = min(1.0, round_up(1 - answered["at_least"] * (1 - wrong["at_most"])))
        return [wrong, answered, self._claim("error", error, n=answered["n"], delta=0.0)]

    def _flagging_on_grid(
        self, rule: Rule, positive: int, wanted: Sequence[Wanted], delta: float
    ) -> list[Claim]:
        planned = [
            _Planned("recall", rates.missed(positive), positive),
            _Planned("false_alarms", rates.false_alarms(positive), positive),
            _Planned("error", rates.misflagged(positive)),
        ]
        if "precision" in wanted:
            planned.append(_Planned("precision", rates.imprecise(positive), positive))
        claims = self._measured(planned, delta, rule.grid_size)
        if rule.ordered:
            # Tests in a fixed order pay nothing for the grid, and prove no more than the target.
            recall = claims[0]
            missed, _ = self._bounded(rates.missed(positive), recall["delta"])
            recall["at_least"] = min(rule.target, round_down(1 - missed))
        return claims

    def _flagging_at_order_statistic(
        self, rule: Rule, positive: int, wanted: Sequence[Wanted], delta: float
    ) -> list[Claim]:
        """The threshold depends on the positives, so only the negatives are an independent sample.

        The error and the precision follow from both rates and the prevalence, which is the share
        of positives. It is bounded from both sides, with the error's part of δ.
        """
        recall_delta, alarms_delta, error_delta = claim_deltas(delta, claims=3)
        misses = self.measure(rates.missed(positive))
        alarms, negatives = self._bounded(rates.false_alarms(positive), alarms_delta)
        positives = misses.n
        n = positives + negatives

        recall = 0.0
        if positives and misses.events <= max(0, most_misses(positives, rule.target, recall_delta)):
            recall = min(rule.target, round_down(1 - Tally(positives, 0).upper(recall_delta)))
        lowest, highest = 0.0, 1.0
        if n:
            lowest = 1 - Tally(n, negatives).upper(error_delta / 2)
            highest = Tally(n, positives).upper(error_delta / 2)
        error = max(
            prevalence * (1 - recall) + (1 - prevalence) * alarms
            for prevalence in (lowest, highest)
        )

        claims = [
            self._claim("recall", 1 - recall, label=positive, n=positives, delta=recall_delta),
            self._claim("false_alarms", alarms, label=positive, n=negatives, delta=alarms_delta),
            self._claim("error", min(1.0, round_up(error)), n=n, delta=error_delta),
        ]
        claims[0]["at_least"] = recall  # Not rounded again, so that it can equal the target.
        if "precision" in wanted:
            found = lowest * recall
            imprecision = 1 - found / (found + (1 - lowest) * alarms)
            claims.append(self._claim("precision", imprecision, label=positive, n=n, delta=0.0))
        return claims

    def _measured(
        self, planned: Sequence[_Planned], delta: float, grid_size: int = 1
    ) -> list[Claim]:
        """Each claim gets its part of δ, and holds for all `grid_size` thresholds at once."""
        claims = []
        for plan, share in zip(planned, claim_deltas(delta, len(planned)), strict=True):
            upper, n = self._bounded(plan.rate, share / grid_size)
            claims.append(self._claim(plan.name, upper, label=plan.label, n=n, delta=share))
        return claims

    def _bounded(self, rate: Rate, delta: float) -> tuple[float, int]:
        """The upper bound, and the number of units behind it."""
        if rate.conditioned_on_answer and self.upper not in (exact_upper, betting_on_rows):
            # The groups, or a drawn network's examples, that an answer selects are no independent
            # sample. Only the exact bound takes such a ratio whole. Others bound its two parts.
            bad_rate, not_good_rate = rate.parts()
            bad, n = self._bounded(bad_rate, delta / 2)
            not_good, _ = self._bounded(not_good_rate, delta / 2)
            return min(1.0, round_up(bad / (bad + (1 - not_good)))), n
        tally = self.measure(rate)
        return (self.upper(rate.name, tally, delta) if tally.n else 1.0), tally.n

    def _claim(
        self, name: str, upper: float, *, n: int, delta: float, label: int | None = None
    ) -> Claim:
        """`upper` bounds the bad outcome, so a recall is at least 1 − `upper`."""
        if name == self.risk["kind"]:
            value = in_units(upper, self.risk["limit"])
        elif name in _LOWER_BOUNDS:
            value = {"at_least": round_down(1 - upper)}
        else:
            value = {"at_most": upper}
        claim = {
            "rate": name,
            "class": None if label is None else self.classes[label],
            "where": self.where,
            **value,
            "n": n,
            "delta": float(delta),
        }
        return cast(Claim, claim)


def most_misses(positives: int, recall: float, delta: float) -> int:
    """The most misses with which Clopper–Pearson still proves this recall, or −1."""

    def fails(misses: int) -> bool:
        return Tally(positives, misses).upper(delta) > 1 - recall

    return bisect_left(range(positives), True, key=fails) - 1
