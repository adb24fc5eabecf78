"""From one classifier's answers on held-out rows to its claims."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from pbprior.bounds.claimer import Claimer
from pbprior.bounds.claims import Assessment, Claim, Wanted, worse
from pbprior.bounds.fields import ERROR_FACTS, RiskFacts, Subgroups, Summary
from pbprior.bounds.ledger import population_deltas
from pbprior.bounds.rates import RISK, UNCOVERED, Outcomes, Rate
from pbprior.bounds.risks.risk import Risk
from pbprior.bounds.rules import Rule
from pbprior.bounds.tally import Tally, Upper, fixed_upper, tally_name

# With groups and more classes than this, one pass sums each class's rates, and keeps no histogram.
_FEW_CLASSES = 50
_BY_ROW = ("labels", "answers", "scores", "groups", "losses", "widths", "class_scores", "repeats")


@dataclass(frozen=True)
class Sample:
    """
    Attributes:
        scores: What a rule's threshold applies to: the positive class's, the answer's, or for a
            coverage the label's.
        losses: Each row's, in [0, 1], for any risk but the error.
        widths: The relative widths of intervals.
        class_scores: Every class's, for the size of sets.
        repeats: Which rows repeat an earlier input, unless all are declared independent.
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

    def of_rows(self, rows: Any) -> "Sample":
        arrays = {n: getattr(self, n)[rows] for n in _BY_ROW if getattr(self, n) is not None}
        return replace(self, **arrays, subgroups=self.subgroups and self.subgroups.of_rows(rows))

    @cached_property
    def readings(self) -> list["Sample"]:
        """The independent rows, if repeats are honest draws and if they are copies.

        Only one reading is true, so a claim that holds under both costs no more δ.
        """
        if self.repeats is None or not self.repeats.any():
            return [self]
        return [self, self.of_rows(~self.repeats)]

    def populations(self, delta: float) -> list[tuple["Sample", float]]:
        """All the rows and then each subgroup's, with their parts of δ."""
        parts = [self, *self._parts]
        return list(zip(parts, population_deltas(delta, len(parts) - 1), strict=True))

    @cached_property
    def _parts(self) -> list["Sample"]:
        if self.subgroups is None:
            return []
        codes = self.subgroups.codes
        return [self.of_rows(np.flatnonzero(codes == c)) for c in range(len(self.subgroups.names))]

    def outcomes(self, rule: Rule | None) -> Outcomes:
        answers = self.answers
        if rule and not rule.covers and self.scores is not None:
            answers = rule.at_worst(answers, self.scores, self.labels, len(self.classes))
        return Outcomes.of(self.labels, answers, self.groups)

    def claimer(self, rule: Rule | None, upper: Upper | None = None) -> Claimer:
        grouped = self.groups is not None

        @cache
        def outcomes() -> Outcomes:
            return self.outcomes(rule) if grouped else self.outcomes(rule).pooled()

        def measure(rate: Rate) -> Tally:
            if len(self.labels) == 0:
                return Tally(0, 0.0)
            if rate is RISK and self.losses is not None:
                return Tally.of(self.losses, self.groups, self.risk["binary"])
            if rate is UNCOVERED and rule and self.scores is not None:
                covered = self.scores - rule.margin >= rule.threshold
                return Tally.of(~covered, self.groups, binary=True)
            by_group = grouped and len(self.classes) <= _FEW_CLASSES
            return outcomes().tally(replace(rate, label=None) if by_group else rate)

        return Claimer(self.classes, measure, upper or fixed_upper(grouped), self.risk)

    def assess(
        self,
        wanted: Sequence[Wanted],
        delta: float,
        rule: Rule | None = None,
        upper: Upper | None = None,
    ) -> Assessment:
        """With no `upper`, the classifier must have been fixed without these rows."""
        has_classes = self.risk["labels"] == "class"
        wanted = tuple(wanted) if has_classes and self.risk["kind"] != "top_k" else ("error",)
        by, names = (self.subgroups.column, self.subgroups.names) if self.subgroups else (None, ())
        (claims, tallies), distinct = self._counted(wanted, delta, rule, upper), None
        for reading in self.readings[1:]:
            others, distinct = reading._counted(wanted, delta, rule, upper)
            claims = worse(claims, others)
        summary, confusion = self.summary, []
        if summary and rule and self.class_scores is not None:
            size = (self.class_scores >= rule.threshold).sum() / len(self.labels)
            summary = summary | {"set_size": float(size)}
        if has_classes:
            pooled = self.outcomes(rule).pooled()
            confusion = np.rec.fromarrays([pooled.labels, pooled.answers, pooled.counts]).tolist()
        evidence = tuple(confusion), tallies, tuple(claims), by, names, summary, distinct
        found = Assessment(wanted, self.groups is not None, rule, *evidence)
        if has_classes:
            vars(found)["outcomes"] = pooled  # Fills the cached property.
        return found

    def _counted(
        self, wanted: Sequence[Wanted], delta: float, rule: Rule | None, upper: Upper | None
    ) -> tuple[list[Claim], dict[str, Tally]]:
        claims, tallies, by = [], {}, self.subgroups
        for place, (part, share) in enumerate(self.populations(delta)):
            claimer = part.claimer(rule, upper)

            def measure(rate: Rate, claimer: Claimer = claimer, place: int = place) -> Tally:
                tallies[tally_name(rate.name, place)] = tally = claimer.measure(rate)
                return tally

            where = {by.column: by.names[place - 1]} if by and place else None
            claims += replace(claimer, measure=measure, where=where).claims(wanted, rule, share)
        return claims, tallies


def with_risk(sample: Sample, risk: Risk, covering: bool = False) -> Sample:
    """For `covering`, each row's score becomes its label's. Sets need `class_scores`."""
    if risk.kind == "error" and not covering:
        return sample
    labels, predictions = sample.labels, sample.answers
    changes: dict[str, Any] = {
        "risk": risk.facts,
        "losses": risk.scaled_losses(predictions, labels),
        "summary": risk.summary(predictions, labels, sample.widths),
    }
    if risk.labels == "class" and predictions.ndim == 2:  # The confusion matrix has the first.
        changes["answers"] = predictions[:, 0]
    if covering:
        changes["scores"] = label_scores(sample)
    return replace(sample, **changes)


def label_scores(sample: Sample) -> np.ndarray:
    """A prediction that is not finite covers nothing."""
    if sample.class_scores is not None:
        scores = sample.class_scores[np.arange(len(sample.labels)), sample.labels]
    else:
        scores = -abs(sample.answers - sample.labels)
        scores = scores if sample.widths is None else scores / sample.widths
    return np.where(np.isnan(scores), -np.inf, scores)
