"""From one classifier's tallies to its claims."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pbprior.bounds import rates
from pbprior.bounds.binomial import clopper_pearson, round_down, round_up
from pbprior.bounds.claims import Claim, Wanted, in_units
from pbprior.bounds.fields import ERROR_FACTS, RiskFacts
from pbprior.bounds.ledger import recall_delta
from pbprior.bounds.rates import Rate
from pbprior.bounds.rules import Rule
from pbprior.bounds.tally import Tally, Upper, example_upper

_LOWER_BOUNDS = ("recall", "precision", "answered", "coverage")


@dataclass(frozen=True)
class Claimer:
    """`measure` gives the tally of a rate among the examples `where`, and `upper` bounds it."""

    classes: Sequence[str]
    measure: Callable[[Rate], Tally]
    upper: Upper
    risk: RiskFacts = field(default_factory=lambda: ERROR_FACTS)
    where: dict[str, str] | None = None

    def claims(self, wanted: Sequence[Wanted], rule: Rule | None, delta: float) -> list[Claim]:
        kind = self.risk["kind"]
        listed: list[tuple] = [(kind, None, rates.ERROR if kind == "error" else rates.RISK)]
        if rule is None:
            for name, rate in (("recall", rates.missed), ("precision", rates.imprecise)):
                listed += [(name, c, rate(c)) for c in range(len(self.classes)) if name in wanted]
            return self._measured(listed, delta)
        if rule.covers:
            half = recall_delta(delta)
            return [self._coverage(rule.target, half), *self._measured(listed, half)]
        positive = rule.positive
        if positive is None:
            return self._abstaining(rule, delta)
        if rule.grid_size == 0:
            return self._order_statistic(positive, rule.target, "precision" in wanted, delta)
        listed = [
            ("recall", positive, rates.missed(positive)),
            ("false_alarms", positive, rates.false_alarms(positive)),
            ("error", None, rates.misflagged(positive)),
            ("precision", positive, rates.imprecise(positive)),
        ]
        claims = self._measured(listed[: 3 + ("precision" in wanted)], delta, rule.grid_size)
        if rule.ordered:  # A test in a fixed order proves the target, and nothing more.
            missed, _ = self._bounded(rates.missed(positive), claims[0]["delta"])
            claims[0]["at_least"] = min(rule.target, round_down(1 - missed))
        return claims

    def _measured(self, listed: Sequence[tuple], delta: float, grid_size: int = 1) -> list[Claim]:
        others = len(listed) - 1
        shares = (
            [round_down(delta / 2), *[round_down(delta / 2 / others)] * others]
            if others
            else [delta]
        )
        return [
            self._claim(name, label, *self._bounded(rate, share / grid_size), share)
            for (name, label, rate), share in zip(listed, shares, strict=True)
        ]

    def _bounded(self, rate: Rate, delta: float) -> tuple[float, int]:
        """The upper bound, and the number of units behind it."""
        if rate.conditioned_on_answer and self.upper is not example_upper:
            # The selected examples are no independent sample here, so both parts are bounded.
            (bad, n), (not_good, _) = (self._bounded(part, delta / 2) for part in rate.parts())
            return min(1.0, round_up(bad / (bad + (1 - not_good)))), n
        tally = self.measure(rate)
        return (self.upper(rate.name, tally, delta) if tally.n else 1.0), tally.n

    def _coverage(self, target: float, delta: float) -> Claim:
        """The width was chosen on these examples, so only the target itself is claimed.

        If they are too few for the target, the claim is the coverage that zero misses prove.
        """
        tally = self.measure(rates.UNCOVERED)
        missed = self.upper(rates.UNCOVERED.name, tally, delta) if tally.n else 1.0
        proved = round_down(1 - missed) if tally.events == 0 else 0.0
        claim = self._claim("coverage", None, missed, tally.n, delta)
        return claim | {"at_least": target if missed <= 1 - target else min(target, proved)}

    def _abstaining(self, rule: Rule, delta: float) -> list[Claim]:
        listed = [
            ("answered_error", None, rates.ANSWERED_ERROR),
            ("answered", None, rates.UNANSWERED),
        ]
        wrong, answered = self._measured(listed, delta, rule.grid_size)
        error = min(1.0, round_up(1 - answered["at_least"] * (1 - wrong["at_most"])))
        return [wrong, answered, self._claim("error", None, error, answered["n"], 0.0)]

    def _order_statistic(
        self, positive: int, target: float, precision: bool, delta: float
    ) -> list[Claim]:
        """The threshold depends on the positives, so only the negatives are an independent sample.

        The error and the precision follow from both rates and the share of positives.
        """
        half, quarter = recall_delta(delta), round_down(delta / 4)
        misses = self.measure(rates.missed(positive))
        alarms, negatives = self._bounded(rates.false_alarms(positive), quarter)
        recall, n = 0.0, misses.n + negatives
        if misses.n and misses.events <= max(0, most_misses(misses.n, target, half)):
            recall = min(target, round_down(1 - clopper_pearson(0, misses.n, half)))
        shares = (0.0, 1.0)
        if n:
            fewest = 1 - clopper_pearson(negatives, n, quarter / 2)
            shares = fewest, clopper_pearson(misses.n, n, quarter / 2)
        error = max(share * (1 - recall) + (1 - share) * alarms for share in shares)
        found = shares[0] * recall
        claims = [
            self._claim("recall", positive, 1 - recall, misses.n, half) | {"at_least": recall},
            self._claim("false_alarms", positive, alarms, negatives, quarter),
            self._claim("error", None, min(1.0, round_up(error)), n, quarter),
            self._claim(
                "precision", positive, 1 - found / (found + (1 - shares[0]) * alarms), n, 0
            ),
        ]
        return claims[: 3 + precision]

    def _claim(self, name: str, label: int | None, upper: float, n: int, delta: float) -> Claim:
        value = {"at_least": round_down(1 - upper)} if name in _LOWER_BOUNDS else {"at_most": upper}
        if name == self.risk["kind"]:
            value = in_units(upper, self.risk["limit"])
        named = {"rate": name, "class": None if label is None else self.classes[label]}
        return named | {"where": self.where} | value | {"n": n, "delta": float(delta)}  # type: ignore[return-value]


def most_misses(positives: int, recall: float, delta: float) -> int:
    """The most misses with which Clopper–Pearson still proves this recall, or −1."""
    low, high = -1, positives
    while high - low > 1:
        middle = (low + high) // 2
        proves = clopper_pearson(middle, positives, delta) <= 1 - recall
        low, high = (middle, high) if proves else (low, middle)
    return low
