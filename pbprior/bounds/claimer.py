"""From one classifier's tallies to its claims. Issuing and verifying both come through here."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

from pbprior.bounds import rates
from pbprior.bounds.binomial import round_down, round_up
from pbprior.bounds.claims import Claim, Focus, Wanted, focus_of, in_units
from pbprior.bounds.fields import ERROR_FACTS, RiskFacts
from pbprior.bounds.ledger import claim_deltas, population_deltas
from pbprior.bounds.rates import Rate
from pbprior.bounds.rules import Rule
from pbprior.bounds.tally import Tally, Upper, betting_on_rows, exact_upper

_PER_CLASS = ("recall", "precision", "f1")
_LOWER_BOUNDS = (*_PER_CLASS, "auc", "answered", "coverage")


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
        if "difference" in wanted:  # It is what the user asks, so it gets as much as all the rest.
            difference_delta, delta = claim_deltas(delta, claims=2)
            risk, *others = self._without_rule([w for w in wanted if w != "difference"], delta)
            upper, n = self._bounded(rates.DIFFERENCE, difference_delta)
            return [risk, self._claim("difference", upper, n=n, delta=difference_delta), *others]
        kind, focus = self.risk["kind"], focus_of(wanted)
        planned = [_Planned(kind, rates.ERROR if kind == "error" else rates.RISK)]
        for name in _counted(_PER_CLASS, wanted):
            planned += [_of_class(name, label) for label in range(len(self.classes))]
        if focus and focus.prevalence:
            if "recall" not in wanted:
                planned.append(_of_class("recall", focus.positive))
            # Of two classes, the false alarms are at most the other's misses.
            if "recall" not in wanted or len(self.classes) != 2:
                planned.append(_of_class("false_alarms", focus.positive))
        planned += _auc(wanted)
        claims = self._measured(planned, claim_deltas(delta, len(planned)))
        return claims + self._at_prevalence(claims, focus)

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
        wrong, answered = self._measured(planned, claim_deltas(delta, claims=2), rule.grid_size)
        # The share that is wrong or unanswered follows from those two, and needs no δ.
        error = min(1.0, round_up(1 - answered["at_least"] * (1 - wrong["at_most"])))
        return [wrong, answered, self._claim("error", error, n=answered["n"], delta=0.0)]

    def _flagging_on_grid(
        self, rule: Rule, positive: int, wanted: Sequence[Wanted], delta: float
    ) -> list[Claim]:
        """The target comes first, and then what it costs."""
        focus = focus_of(wanted)
        sides = ["recall", "false_alarms"][:: -1 if rule.rate == "false_alarms" else 1]
        planned = [_of_class(name, positive) for name in sides]
        planned.append(_Planned("error", rates.misflagged(positive)))
        for name in _counted(("precision", "f1"), [*wanted, cast(Wanted, rule.rate)]):
            planned.insert(0 if name == rule.rate else len(planned), _of_class(name, positive))
        planned += _auc(wanted)

        deltas = claim_deltas(delta, len(planned))
        is_derived = planned[0].name != rule.rate
        if is_derived:  # A precision at a prevalence rests on both sides, which share its part.
            first, *rest = claim_deltas(delta, len(planned) - 1)
            deltas = [first / 2, first / 2, *rest]
        claims = self._measured(planned, deltas, rule.grid_size)
        if rule.ordered:
            # Tests in a fixed order pay nothing for the grid, and prove no more than the target.
            upper, n = self._bounded(planned[0].rate, deltas[0])
            claims[0] = self._up_to_target(rule, upper, n, deltas[0])
        derived = self._at_prevalence(claims, focus)
        return derived + claims if is_derived else claims + derived

    def _flagging_at_order_statistic(
        self, rule: Rule, positive: int, wanted: Sequence[Wanted], delta: float
    ) -> list[Claim]:
        """The threshold depends on one side's scores, so only the other side is a fresh sample.

        The error, the precision and F1 follow from both sides' rates and the share of positives.
        That share is bounded from below and above, with the error's part of δ.
        """
        auc, focus = _auc(wanted), focus_of(wanted)
        aim_delta, cost_delta, error_delta, *auc_delta = claim_deltas(delta, 3 + len(auc))
        failures = self.measure(rates.OF_A_CLASS[rule.rate](positive))
        allowed = rule.target if rule.rate == "false_alarms" else 1 - rule.target
        upper = 1.0
        if failures.events <= max(0, most_failures(failures.n, allowed, aim_delta)):
            upper = Tally(failures.n, 0).upper(aim_delta)
        aim = self._up_to_target(rule, upper, failures.n, aim_delta)
        other_side = "false_alarms" if rule.rate == "recall" else "recall"
        (cost,) = self._measured([_of_class(other_side, positive)], [cost_delta])

        found, flagged = (aim, cost) if rule.rate == "recall" else (cost, aim)
        recall, alarms, n = found["at_least"], flagged["at_most"], aim["n"] + cost["n"]
        lowest = 1 - Tally(n, flagged["n"]).upper(error_delta / 2)
        highest = Tally(n, found["n"]).upper(error_delta / 2)
        error = max(share * (1 - recall) + (1 - share) * alarms for share in (lowest, highest))
        claims = [
            aim,
            cost,
            self._claim("error", min(1.0, round_up(error)), n=n, delta=error_delta),
        ]

        hits, false_hits = lowest * recall, (1 - lowest) * alarms
        conditions = {"precision": hits + false_hits, "f1": lowest + false_hits}
        claims += [
            self._claim(name, 1 - hits / conditions[name], label=positive, n=n, delta=0.0)
            for name in _counted(("precision", "f1"), wanted)
        ]
        return claims + self._measured(auc, auc_delta) + self._at_prevalence(claims, focus)

    def _up_to_target(self, rule: Rule, upper: float, n: int, delta: float) -> Claim:
        """The claim of a rule whose threshold was chosen to prove its target, and no more."""
        claim = self._claim(rule.rate, upper, label=rule.positive, n=n, delta=delta)
        if "at_most" in claim:
            claim["at_most"] = max(rule.target, claim["at_most"])
        else:
            claim["at_least"] = min(rule.target, claim["at_least"])
        return claim

    def _at_prevalence(self, claims: Sequence[Claim], focus: Focus | None) -> list[Claim]:
        """The precision at a stated prevalence, if any. It follows from `claims`, at no δ."""
        if not (focus and focus.prevalence):
            return []
        about = {(c["rate"], c["class"] == self.classes[focus.positive]): c for c in claims}
        found = about["recall", True]
        others = about.get(("false_alarms", True)) or about["recall", False]
        alarms = others["at_most"] if "at_most" in others else round_up(1 - others["at_least"])
        hits = focus.prevalence * found["at_least"]
        imprecision = 1 - hits / (hits + (1 - focus.prevalence) * alarms)
        n = found["n"] + others["n"]
        claim = self._claim("precision", imprecision, label=focus.positive, n=n, delta=0.0)
        claim["prevalence"] = focus.prevalence
        return [claim]

    def _measured(
        self, planned: Sequence[_Planned], deltas: Sequence[float], grid_size: int = 1
    ) -> list[Claim]:
        """Each claim holds for all `grid_size` thresholds at once. An AUC has no threshold."""
        claims = []
        for plan, share in zip(planned, deltas, strict=True):
            upper, n = self._bounded(plan.rate, share if plan.name == "auc" else share / grid_size)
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
        elif name == "difference":
            value = {"at_most": (2 * min(1.0, round_up(upper)) - 1) * self.risk["limit"]}
        elif name == "f1":  # It is 2J/(1 + J), and `upper` bounds 1 − J.
            value = {"at_least": round_down(2 * (1 - upper) / (2 - upper))}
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


def _of_class(name: str, label: int) -> _Planned:
    return _Planned(name, rates.OF_A_CLASS[name](label), label)


def _auc(wanted: Sequence[Wanted]) -> list[_Planned]:
    focus = focus_of(wanted)
    return [_Planned("auc", rates.MISORDERED, focus.positive)] if focus and "auc" in wanted else []


def _counted(names: Sequence[str], wanted: Sequence[Wanted]) -> list[str]:
    """Those that are wanted. A precision at a stated prevalence replaces the counted ones."""
    focus = focus_of(wanted)
    replaced = "precision" if focus and focus.prevalence else None
    return [name for name in names if name in wanted and name != replaced]


def most_failures(trials: int, rate: float, delta: float) -> int:
    """The most failures with which Clopper–Pearson still proves a rate this low, or −1."""

    def fails(failures: int) -> bool:
        return Tally(trials, failures).upper(delta) > rate

    return bisect_left(range(trials), True, key=fails) - 1
