"""From one classifier's answers on held-out examples to its claims, and its threshold if any."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Ge, MinLen

from pbprior.bounds.binomial import binary_kl
from pbprior.bounds.claims import (
    Claim,
    Claimer,
    Upper,
    Wanted,
    binomial_upper,
    hoeffding_upper,
    most_misses,
    recall_delta,
)
from pbprior.bounds.ranges import Count, Size
from pbprior.bounds.rates import OTHER, Outcomes, Rate, Tally
from pbprior.bounds.rules import Rule, Target

# For a network's log-odds. It is fixed, so it needs no data.
LOG_ODDS_GRID = tuple(step / 4 for step in range(-40, 41))


@dataclass(frozen=True)
class Assessment:
    """The claims, and the evidence that they follow from.

    `confusion` lists a label, an answer and their number of rows. The answers −1, −2 and −3 stand
    for a NaN score, an abstention, and "not the positive class".
    """

    wanted: tuple[Wanted, ...]
    grouped: bool
    rule: Rule | None
    confusion: Annotated[tuple[tuple[Count, Annotated[int, Ge(OTHER)], Size], ...], MinLen(1)]
    tallies: dict[str, Tally]
    claims: Annotated[tuple[Claim, ...], MinLen(1)]

    @property
    def errors(self) -> int:
        """In rows. An abstention counts as one."""
        return sum(
            rows for label, answer, rows in self.confusion if not self.is_right(label, answer)
        )

    def is_right(self, label: int, answer: int) -> bool:
        return label == answer or (answer == OTHER and bool(self.rule) and label != self.positive)

    @property
    def positive(self) -> int | None:
        return self.rule.positive if self.rule else None

    def class_counts(self, classes: int) -> list[int]:
        labels, _, rows = zip(*self.confusion, strict=True)
        return np.bincount(labels, rows, classes).astype(int).tolist()

    @property
    def baseline(self) -> float:
        """The share of the rows that always giving the commonest right answer gets wrong."""
        counts = self.class_counts(1 + (self.positive or 0))
        if self.positive is not None:
            counts = [counts[self.positive], sum(counts) - counts[self.positive]]
        return 1 - max(counts) / sum(counts)

    @property
    def meets_target(self) -> bool:
        first = self.claims[0]
        if self.rule is None:
            return True
        if self.rule.positive is None:
            return first["at_most"] <= self.rule.target
        return first["at_least"] >= self.rule.target


@dataclass(frozen=True)
class Sample:
    """One classifier on held-out rows. A score is the positive class's, or the answer's."""

    classes: Sequence[str]
    labels: np.ndarray
    answers: np.ndarray
    scores: np.ndarray | None = None
    groups: np.ndarray | None = None

    def outcomes(self, rule: Rule | None) -> Outcomes:
        answers = self.answers
        if rule and self.scores is not None:
            answers = rule.apply(answers, self.scores, len(self.classes))
        return Outcomes.of(self.labels, answers, self.groups)

    def assess(
        self,
        wanted: Sequence[Wanted],
        delta: float,
        rule: Rule | None = None,
        upper: Upper | None = None,
    ) -> Assessment:
        """With no `upper`, the classifier must have been fixed without these rows."""
        outcomes, grouped = self.outcomes(rule), self.groups is not None
        tallies: dict[str, Tally] = {}

        def measure(rate: Rate) -> Tally:
            return tallies.setdefault(rate.name, outcomes.tally(rate))

        claims = Claimer(self.classes, measure, upper or fixed_upper(grouped)).claims(
            wanted, rule, delta
        )
        return Assessment(
            tuple(wanted), grouped, rule, outcomes.confusion(), tallies, tuple(claims)
        )

    def needs_grid(self, target: Target) -> bool:
        return target.recall is None or self.groups is not None

    def aim(
        self,
        target: Target,
        wanted: Sequence[Wanted],
        delta: float,
        grid: Sequence[float] = LOG_ODDS_GRID,
        margin: float = 0.0,
        floor: float = 0.0,
    ) -> Assessment:
        """With the rule that meets the target at the least cost, or else comes nearest to it.

        `margin` lowers an order statistic, so that rounding on another machine loses no positive.
        """
        if not target:
            return self.assess(wanted, delta)
        assert self.scores is not None
        positive, aim = (
            target.positive_among(self.classes),
            target.recall or target.answered_error or 0,
        )
        if not self.needs_grid(target):
            scores = np.sort(self.scores[self.labels == positive])
            misses = max(0, most_misses(len(scores), aim, recall_delta(delta)))
            threshold = lowered(float(scores[misses]) if len(scores) else 0.0, margin, floor)
            return self.assess(wanted, delta, Rule(positive, aim, threshold, 0))
        found = [
            self.assess(wanted, delta, Rule(positive, aim, t, len(grid))) for t in sorted(grid)
        ]
        if meeting := [assessment for assessment in found if assessment.meets_target]:
            return meeting[0 if positive is None else -1]
        return min(
            found, key=lambda a: a.claims[0].get("at_most", 1 - a.claims[0].get("at_least", 0))
        )


def lowered(threshold: float, margin: float, floor: float = 0.0) -> float:
    """By a share `margin` of its size, to which `floor` is added."""
    return max(threshold - margin * (floor + abs(threshold)), -1e308)


def fixed_upper(grouped: bool) -> Upper:
    return hoeffding_upper if grouped else binomial_upper


def units_needed(assessment: Assessment) -> int | None:
    """About how many units would prove the target at the observed rate. None if no number would."""
    rule, first = assessment.rule, assessment.claims[0]
    assert rule is not None
    allowed = rule.target if rule.positive is None else 1 - rule.target
    tallies = list(assessment.tallies.values())
    observed = tallies[0].mean if tallies[0].n and rule.grid_size else 0.0
    if rule.positive is None and assessment.grouped:  # Its first two tallies are a and not b.
        observed /= max(observed + 1 - tallies[1].mean, 1e-12)
    if observed >= allowed:
        return None
    nats = math.log(max(1, rule.grid_size) / first["delta"])
    return math.ceil(nats / binary_kl(observed, allowed))
