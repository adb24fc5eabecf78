"""One classifier's claims, and the evidence that they follow from."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Annotated

import numpy as np
from annotated_types import Ge, MinLen

from pbprior.bounds.binomial import binary_kl
from pbprior.bounds.claims import Claim, Wanted, shortfall, weakest
from pbprior.bounds.losses import Count, Size, Summary
from pbprior.bounds.rates import DOUBTFUL, OTHER, Outcomes, Tally
from pbprior.bounds.rules import Rule


@dataclass(frozen=True)
class Assessment:
    """The claims, and the evidence that they follow from.

    `confusion` lists a label, an answer and their number of rows. The answer −1 is no class, −2 an
    abstention, −3 "not the positive class", and −4 a wrong answer within an abstention's margin.
    It is empty if the labels are no classes. `subgroups` lists the values of the column `by`.
    If some rows may be copies, `distinct` has the tallies without them, and each claim is the
    weaker of the two counts.
    """

    wanted: tuple[Wanted, ...]
    grouped: bool
    rule: Rule | None
    confusion: tuple[tuple[Count, Annotated[int, Ge(DOUBTFUL)], Size], ...]
    tallies: dict[str, Tally]
    claims: Annotated[tuple[Claim, ...], MinLen(1)]
    by: str | None = None
    subgroups: tuple[str, ...] = ()
    summary: Summary | None = None
    distinct: dict[str, Tally] | None = None

    @cached_property
    def outcomes(self) -> Outcomes:
        """The confusion matrix as arrays, since it may have a million entries."""
        flat = np.fromiter(chain.from_iterable(self.confusion), np.int64)
        return Outcomes(*flat.reshape(-1, 3).T)

    @property
    def mistakes(self) -> np.ndarray:
        """Which entries of `confusion` are errors. An abstention counts as one."""
        labels, answers = self.outcomes.labels, self.outcomes.answers
        rightly_other = (answers == OTHER) & (labels != self.positive) & bool(self.rule)
        return (labels != answers) & ~rightly_other

    @property
    def errors(self) -> int | None:
        """The number of wrong rows, also with groups."""
        return int(self.outcomes.counts[self.mistakes].sum()) if self.confusion else None

    @property
    def rows(self) -> int:
        return self.summary["rows"] if self.summary else int(self.outcomes.counts.sum())

    @property
    def positive(self) -> int | None:
        return self.rule.positive if self.rule else None

    def class_counts(self, classes: int) -> list[int]:
        return np.bincount(self.outcomes.labels, self.outcomes.counts, classes).astype(int).tolist()

    @property
    def baseline(self) -> float:
        """The risk, on these rows, of the best answer that ignores the input."""
        if self.summary:
            return self.summary["baseline"]
        counts = self.class_counts(1 + (self.positive or 0))
        if self.positive is not None:
            counts = [counts[self.positive], sum(counts) - counts[self.positive]]
        return 1 - max(counts) / sum(counts)

    @property
    def has_varying_widths(self) -> bool:
        return self.summary is not None and any(width != 1 for *_, width in self.summary["points"])

    @property
    def meets_target(self) -> bool:
        return self.rule is None or shortfall(weakest(self.claims, self.rule), self.rule) <= 0


def units_needed(assessment: Assessment) -> int | None:
    """About how many units would prove the target. None if the observed rate misses it."""
    rule = assessment.rule
    assert rule is not None
    first, tallies = weakest(assessment.claims, rule), list(assessment.tallies.values())
    allowed = rule.target if rule.abstains else 1 - rule.target
    observed = tallies[0].mean if tallies[0].n and rule.grid_size and not first["where"] else 0.0
    if rule.covers:  # Even the widest interval misses where a prediction is not finite.
        observed = tallies[0].mean if not first["where"] and tallies[0].events else 0.0
    if rule.abstains and assessment.grouped:  # The rate is a/(a + b), tallied as a and 1 − b.
        observed /= max(observed + 1 - tallies[1].mean, 1e-12)
    if observed >= allowed:
        return None
    nats = math.log((1 if rule.ordered else max(1, rule.grid_size)) / first["delta"])
    return math.ceil(nats / binary_kl(observed, allowed))
