"""What is claimed about one classifier, and the evidence that is stored with the claims."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Annotated, Literal

import numpy as np
from annotated_types import Ge, MinLen
from typing_extensions import NotRequired, TypedDict

from pbprior.base.errors import require
from pbprior.bounds import rates
from pbprior.bounds.binomial import binary_kl, round_up
from pbprior.bounds.fields import (
    Count,
    Positive,
    Probability,
    RiskFacts,
    Share,
    Size,
    Summary,
)
from pbprior.bounds.ranking import Curve
from pbprior.bounds.rates import DOUBTFUL, OTHER, Outcomes, Rate
from pbprior.bounds.rules import Rule, Target
from pbprior.bounds.tally import Method, Tally


@dataclass(frozen=True)
class Focus:
    """The class that an AUC is about, or whose precision is claimed at a stated prevalence."""

    positive: Count
    prevalence: Probability | None = None


Wanted = Literal["error", "recall", "precision", "f1", "auc", "difference"] | Focus
Claim = TypedDict(
    "Claim",
    {
        "rate": str,
        "class": str | None,
        "where": dict[str, str] | None,
        "at_least": NotRequired[Share],
        "at_most": NotRequired[float],
        "prevalence": NotRequired[Probability],
        "limit": NotRequired[Positive],
        "n": Count,
        "delta": Share,
    },
)
"""A rate is `at_least` or `at_most` a value. Only the claim about the risk has a `limit`."""


def wanted_of(
    names: Sequence[Wanted], target: Target, prevalence: float | None, classes: Sequence[str]
) -> tuple[Wanted, ...]:
    """The claims, with the class that they single out. Of two, that is by default the second."""
    if "auc" not in names and prevalence is None:
        return tuple(names)
    positive = target.positive_among(classes)
    require(
        positive is not None or len(classes) == 2,
        f"An AUC or a prevalence is about one class against the rest, and there are {len(classes)} "
        'classes. Name it with --target.positive (in Python, target={"positive": …}).',
    )
    return *names, Focus(1 if positive is None else positive, prevalence)


def focus_of(wanted: Sequence[Wanted]) -> Focus | None:
    return next((each for each in wanted if isinstance(each, Focus)), None)


def in_units(bound: float, limit: float) -> dict[str, float]:
    """A claim's `at_most` and `limit`, from a bound that is a share of the limit."""
    at_most = bound if limit == 1 else min(limit, round_up(bound * limit))
    return {"at_most": at_most, "limit": limit}


def risk_claim(risk: RiskFacts, bound: float, n: int, delta: float) -> Claim:
    """The claim about the risk over all the examples, from a bound in [0, 1]."""
    return {
        "rate": risk["kind"],
        "class": None,
        "where": None,
        "at_most": in_units(bound, risk["limit"])["at_most"],
        "limit": risk["limit"],
        "n": n,
        "delta": delta,
    }


def risk_at_most(claims: Sequence[Claim]) -> float:
    """The bound on the risk over all the examples, in the label's units."""
    return next(claim["at_most"] for claim in claims if "limit" in claim)


def risk_bound(claims: Sequence[Claim]) -> float:
    """The bound on the risk over all the examples, as a share of the limit."""
    return next(claim["at_most"] / claim["limit"] for claim in claims if "limit" in claim)


def weakness(claim: Claim) -> float:
    """Of two claims about one rate, the one that promises less has the higher weakness."""
    return claim["at_most"] if "at_most" in claim else -claim["at_least"]


def worse(first: Sequence[Claim], second: Sequence[Claim]) -> list[Claim]:
    """The same claims were counted in two ways. Returns the weaker of each pair."""
    return [max(pair, key=weakness) for pair in zip(first, second, strict=True)]


def shortfall(claim: Claim, rule: Rule) -> float:
    """How far a claim of the rule's rate is from its target. At most 0 if it meets it."""
    return claim["at_most"] - rule.target if "at_most" in claim else rule.target - claim["at_least"]


def weakest(claims: Sequence[Claim], rule: Rule) -> Claim:
    """The claim that decides the target. A monotone rate must hold in every subgroup."""
    aimed = [claim for claim in claims if claim["rate"] == rule.rate]
    return max(aimed, key=weakness) if rule.is_monotone else aimed[0]


@dataclass(frozen=True)
class Assessment:
    """The claims, and the evidence that they follow from.

    `confusion` lists a label, an answer and their number of rows. The answer −1 is no class, −2 an
    abstention, −3 "not the positive class", and −4 a wrong answer within an abstention's margin.
    It is empty if the labels are no classes. `subgroups` lists the values of the column `by`.
    If some rows may be copies, `distinct` has the tallies without them, and each claim is the
    weaker of the two counts. `curve` is the ROC curve of the class that is singled out.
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
    method: Method = "exact"
    curve: Curve = ()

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
    claim = weakest(assessment.claims, rule)
    allowed = rule.target if "at_most" in claim else 1 - rule.target
    observed = 0.0 if claim["where"] else _observed_failures(assessment, rule)
    if observed >= allowed:
        return None
    thresholds = 1 if rule.ordered else max(1, rule.grid_size)
    nats = math.log(thresholds) - math.log(max(claim["delta"], math.ulp(0)))
    return math.ceil(nats / binary_kl(observed, allowed))


def _observed_failures(assessment: Assessment, rule: Rule) -> float:
    """The rate of the outcome that the target limits, over all the examples."""

    def mean(rate: Rate) -> float:
        tally = assessment.tallies[rate.name]
        return tally.mean if tally.n else 0.0

    if rule.covers:  # Even the widest interval misses where a prediction is not finite.
        return mean(rates.UNCOVERED)
    if rule.positive is not None:  # Without a grid, the threshold can go beyond every score.
        return mean(rates.OF_A_CLASS[rule.rate](rule.positive)) if rule.grid_size else 0.0
    if rates.ANSWERED_ERROR.name in assessment.tallies:
        return mean(rates.ANSWERED_ERROR)
    bad, not_good = map(mean, rates.ANSWERED_ERROR.parts())
    return bad / max(bad + 1 - not_good, 1e-12)
