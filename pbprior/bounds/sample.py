"""One classifier's answers on held-out rows. `Sample.assess` turns them into its claims."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from pbprior.bounds.claimer import Claimer, all_claims
from pbprior.bounds.claims import Assessment, Claim, Wanted, focus_of, worse
from pbprior.bounds.fields import ERROR_FACTS, RiskFacts, Subgroups, Summary
from pbprior.bounds.ledger import population_deltas
from pbprior.bounds.ranking import Curve, misordered, roc_curve
from pbprior.bounds.rates import DIFFERENCE, MISORDERED, RISK, UNCOVERED, Outcomes, Rate
from pbprior.bounds.risks.risk import Risk
from pbprior.bounds.rules import Rule
from pbprior.bounds.tally import Tally, Upper, exact_upper, tally_name

_BY_ROW = (
    "labels",
    "answers",
    "scores",
    "groups",
    "losses",
    "widths",
    "class_scores",
    "repeats",
    "baseline_losses",
)


@dataclass(frozen=True)
class Sample:
    """The held-out rows, with a classifier's answer to each.

    Attributes:
        scores: What a rule's threshold applies to: the positive class's score, the answer's, or
            for a coverage the label's.
        groups: Each row's group. The groups are then the independent units.
        losses: Each row's loss, in [0, 1], for any risk but the error. `with_risk` adds them.
        widths: The relative widths of intervals.
        class_scores: The score of every class, for the size of sets.
        repeats: Which rows repeat an earlier input, unless all are declared independent.
        baseline_losses: Each row's loss under another classifier, with which this one is compared.
    """

    classes: Sequence[str]
    labels: np.ndarray
    answers: np.ndarray
    scores: np.ndarray | None = None
    groups: np.ndarray | None = None
    subgroups: Subgroups | None = None
    risk: RiskFacts = field(default_factory=lambda: ERROR_FACTS)
    losses: np.ndarray | None = None
    summary: Summary | None = None
    widths: np.ndarray | None = None
    class_scores: np.ndarray | None = None
    repeats: np.ndarray | None = None
    baseline_losses: np.ndarray | None = None

    def assess(
        self,
        wanted: Sequence[Wanted],
        delta: float,
        rule: Rule | None = None,
        upper: Upper | None = None,
    ) -> Assessment:
        """The claims, which all hold with probability 1 − δ, and their evidence.

        With no `upper`, the classifier must have been fixed without these rows.
        """
        has_classes = self.risk["labels"] == "class"
        if not has_classes or self.risk["kind"] == "top_k":
            wanted = ("error",)  # A recall or a precision needs answers of one class each.
        if self.baseline_losses is not None:
            wanted = (*wanted, "difference")
        focus = focus_of(wanted)

        claims, tallies = self._count(wanted, delta, rule, upper)
        distinct_tallies = None
        if len(self.readings) > 1:
            distinct_claims, distinct_tallies = self.readings[1]._count(wanted, delta, rule, upper)
            claims = worse(claims, distinct_claims)

        confusion = self._outcomes(rule).pooled() if has_classes else None
        assessment = Assessment(
            wanted=tuple(wanted),
            grouped=self.grouped,
            rule=rule,
            confusion=confusion.entries() if confusion else (),
            tallies=tallies,
            claims=tuple(claims),
            by=self.subgroups.column if self.subgroups else None,
            subgroups=self.subgroups.names if self.subgroups else (),
            summary=self._summary(rule),
            distinct=distinct_tallies,
            method="betting" if upper else "exact",
            curve=self._curve(focus.positive if focus else rule.positive if rule else None),
        )
        if confusion:  # Fill the cached property, which would make these arrays again.
            vars(assessment)["outcomes"] = confusion
        return assessment

    def _count(
        self, wanted: Sequence[Wanted], delta: float, rule: Rule | None, upper: Upper | None
    ) -> tuple[list[Claim], dict[str, Tally]]:
        """The claims if every unit is independent, and each tally that they used."""
        focus = focus_of(wanted)
        measures = [
            population.measure(rule, focus.positive if focus else None)
            for population in self._populations
        ]
        tallies = {}

        def measure_and_keep(population: int, rate: Rate) -> Tally:
            tally = measures[population](rate)
            tallies[tally_name(rate.name, population)] = tally
            return tally

        claims = all_claims(
            measure_and_keep,
            classes=self.classes,
            risk=self.risk,
            upper=upper or exact_upper,
            wanted=wanted,
            rule=rule,
            by=self.subgroups.column if self.subgroups else None,
            subgroups=self.subgroups.names if self.subgroups else (),
            delta=delta,
        )
        return claims, tallies

    def measure(self, rule: Rule | None, positive: int | None = None) -> Callable[[Rate], Tally]:
        """A function that tallies any rate on these rows, after the rule is applied.

        `positive` is the class whose scores an AUC ranks.
        """

        @cache
        def outcomes() -> Outcomes:
            return self._outcomes(rule) if self.grouped else self._outcomes(rule).pooled()

        def tally(rate: Rate) -> Tally:
            if len(self.labels) == 0:
                return Tally(0, 0.0)
            if rate is RISK and self.losses is not None:
                return Tally.of(self.losses, self.groups, binary=self.risk["binary"])
            if rate is DIFFERENCE:
                losses = self.answers != self.labels if self.losses is None else self.losses
                return Tally.of((1 + losses - self.baseline_losses) / 2, self.groups, binary=False)
            if rate is MISORDERED:
                assert self.scores is not None
                return misordered(self.scores, self.labels == positive, self.groups)
            if rate is UNCOVERED and rule and self.scores is not None:
                covered = self.scores - rule.margin >= rule.threshold
                return Tally.of(~covered, self.groups, binary=True)
            return outcomes().tally(rate)

        return tally

    def claimer(self, rule: Rule | None) -> Claimer:
        """For a fixed classifier on these rows alone, as when a threshold is tried."""
        return Claimer(self.classes, self.measure(rule), exact_upper, self.risk)

    def _outcomes(self, rule: Rule | None) -> Outcomes:
        answers = self.answers
        if rule and not rule.covers and self.scores is not None:
            answers = rule.at_worst(answers, self.scores, self.labels, len(self.classes))
        return Outcomes.of(self.labels, answers, self.groups)

    def _curve(self, positive: int | None) -> Curve:
        if positive is None or self.scores is None:
            return ()
        return roc_curve(self.scores, self.labels == positive)

    def _summary(self, rule: Rule | None) -> Summary | None:
        if not (self.summary and rule and self.class_scores is not None):
            return self.summary
        set_size = (self.class_scores >= rule.threshold).sum() / len(self.labels)
        return self.summary | {"set_size": float(set_size)}

    @property
    def grouped(self) -> bool:
        return self.groups is not None

    def of_rows(self, rows: Any) -> "Sample":
        arrays = {n: getattr(self, n)[rows] for n in _BY_ROW if getattr(self, n) is not None}
        return replace(self, **arrays, subgroups=self.subgroups and self.subgroups.of_rows(rows))

    @cached_property
    def readings(self) -> list["Sample"]:
        """The independent rows if repeats are honest draws, and then if they are copies.

        Only one reading is true, so a claim that holds under both costs no more δ.
        """
        if self.repeats is None or not self.repeats.any():
            return [self]
        return [self, self.of_rows(~self.repeats)]

    def populations(self, delta: float) -> list[tuple["Sample", float]]:
        """All the rows and then each subgroup's, with their parts of δ."""
        deltas = population_deltas(delta, subgroups=len(self._subgroup_samples))
        return list(zip(self._populations, deltas, strict=True))

    @property
    def _populations(self) -> list["Sample"]:
        return [self, *self._subgroup_samples]

    @cached_property
    def _subgroup_samples(self) -> list["Sample"]:
        if self.subgroups is None:
            return []
        codes = self.subgroups.codes
        return [self.of_rows(np.flatnonzero(codes == c)) for c in range(len(self.subgroups.names))]


def with_risk(sample: Sample, risk: Risk, covering: bool = False) -> Sample:
    """The sample with each row's loss. For `covering`, each row's score becomes its label's."""
    if risk.kind == "error" and not covering:
        return sample
    predictions = sample.answers
    is_ranking = risk.labels == "class" and predictions.ndim == 2
    return replace(
        sample,
        risk=risk.facts,
        losses=risk.scaled_losses(predictions, sample.labels),
        summary=risk.summary(predictions, sample.labels, sample.widths),
        # The confusion matrix has the first of several ranked classes.
        answers=predictions[:, 0] if is_ranking else predictions,
        scores=label_scores(sample) if covering else sample.scores,
    )


def label_scores(sample: Sample) -> np.ndarray:
    """The score of each row's label. A prediction that is not finite covers nothing."""
    if sample.class_scores is not None:
        scores = sample.class_scores[np.arange(len(sample.labels)), sample.labels]
    else:
        scores = -abs(sample.answers - sample.labels)
        if sample.widths is not None:
            scores = scores / sample.widths
    return np.where(np.isnan(scores), -np.inf, scores)
