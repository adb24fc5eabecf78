"""A target, and the threshold on a score that is meant to reach it."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Literal

import numpy as np

from pbprior.base.errors import PBPriorError, require
from pbprior.bounds.fields import Count, NonNegative, Probability
from pbprior.bounds.rates import ABSTAINED, DOUBTFUL, OTHER

Score = Literal["given", "log_odds", "outputs", "log_probability", "miss"]
_FLAGGING = ("recall", "precision", "false_alarms")
_AIMS = (*_FLAGGING, "answered_error", "coverage")
# YAML reads yes as true, and tables and arrays spell it in their own ways.
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def _meaning(name: str) -> Decimal | str:
    """A key under which 1, 1.0 and True are equal."""
    name = name.strip().casefold()
    try:
        number = Decimal(_TRUTHS.get(name, name))
    except InvalidOperation:
        return name
    return number if number.is_finite() else name


def class_named(given: object, classes: Sequence[str]) -> int | None:
    if str(given) in classes:
        return classes.index(str(given))
    meant = _meaning(str(given))
    alike = [place for place, name in enumerate(classes) if _meaning(name) == meant]
    return alike[0] if len(alike) == 1 else None


@dataclass
class Target:
    """A decision rule with a promise. Give one share. The three about a class need positive.

    Args:
        positive: The class to find. Alone, it names the class of an AUC or a prevalence.
        recall: The share of that class that the rule must provably find.
        answered_error: The rule abstains until its error on the rest is provably at most this.
        coverage: The share of new labels that must lie in the predicted interval or set.
        precision: The share of the flagged examples that must provably be of that class.
        false_alarms: The share of the other classes' examples that the rule may provably flag.
    """

    positive: str | int | bool | None = None
    recall: float | None = None
    answered_error: float | None = None
    coverage: float | None = None
    precision: float | None = None
    false_alarms: float | None = None

    def __post_init__(self) -> None:
        for name in _AIMS:
            value = getattr(self, name)
            require(
                value is None or 0 < value < 1,
                f"target.{name} is {value}. Give a share strictly between 0 and 1, such as 0.8.",
            )
            setattr(self, name, value and float(str(value)))  # It may be a NumPy float.
        aims = [f"target.{name}" for name in _AIMS if getattr(self, name)]
        require(
            len(aims) < 2, f"{' and '.join(aims)} conflict: a rule has one threshold. Give one."
        )
        require(
            not self or self.flags == (self.positive is not None),
            "target.positive and target.recall, target.precision or target.false_alarms go "
            "together. Give both, or neither.",
        )

    @classmethod
    def of(cls, rule: "Rule", classes: Sequence[str]) -> "Target":
        """The target that the rule was chosen for."""
        positive = None if rule.positive is None else classes[rule.positive]
        return cls(positive, **{rule.rate: rule.target})

    @property
    def rate(self) -> str | None:
        return next((name for name in _AIMS if getattr(self, name)), None)

    @property
    def aim(self) -> float:
        return getattr(self, self.rate) if self.rate else 0.0

    @property
    def flags(self) -> bool:
        """Whether its rule tells the positive class from the rest."""
        return self.rate in _FLAGGING

    def __bool__(self) -> bool:
        return bool(self.aim)

    def positive_among(self, classes: Sequence[str]) -> int | None:
        if self.positive is None:
            return None
        if (place := class_named(self.positive, classes)) is not None:
            return place
        raise PBPriorError(
            f"target.positive is {self.positive}, which is not a class. "
            f"Give one of {', '.join(classes[:50])}."
        )


@dataclass(frozen=True)
class Rule:
    """With a `positive` class, scores from `threshold` up are flagged.

    Without one, lower scores abstain, and `target` is the error on the rest. The threshold is one
    of `grid_size` that were fixed in advance, or with 0, an order statistic of one side's scores.

    Attributes:
        score: `given` scores came with the predictions. `log_odds` are those of the network's
            probabilities. Format 2 used `outputs`, which it took for logits even after a Softmax.
        margin: How far rounding may move a score. Rows that near were counted against the claims.
        ordered: The grid was tested from its safe end, so the target pays nothing for it.
        covers: The answer is every label whose score reaches the threshold, and `target` is their
            coverage. A class's score is its `log_probability`. A number's is minus its `miss`,
            divided by the example's relative width.
        half_width: Of the intervals, in the label's units, on average over the counted rows.
        aims_at: With a `positive` class, what `target` refers to, if that is not the recall.
    """

    positive: Count | None
    target: Probability
    threshold: float
    grid_size: Count
    score: Score = "given"
    margin: NonNegative = 0.0
    ordered: bool = False
    covers: Literal["interval", "set"] | None = None
    half_width: NonNegative | None = None
    aims_at: Literal["precision", "false_alarms"] | None = None

    @property
    def abstains(self) -> bool:
        return self.positive is None and self.covers is None

    @property
    def rate(self) -> str:
        """The name of the rate that `target` refers to."""
        if self.positive is not None:
            return self.aims_at or "recall"
        return "coverage" if self.covers else "answered_error"

    @property
    def is_monotone(self) -> bool:
        """Whether that rate moves one way with the threshold, so that it can suit all subgroups."""
        return self.rate not in ("answered_error", "precision")

    def sides(self, classes: int) -> tuple[int | None, int]:
        """The answers from the threshold up, and below it. None is the classifier's own answer."""
        if self.positive is None:
            return None, ABSTAINED
        return self.positive, 1 - self.positive if classes == 2 else OTHER

    def apply(self, answers: np.ndarray, scores: np.ndarray, classes: int) -> np.ndarray:
        above, below = self.sides(classes)
        return np.where(scores >= self.threshold, answers if above is None else above, below)

    def at_worst(
        self, answers: np.ndarray, scores: np.ndarray, labels: np.ndarray, classes: int
    ) -> np.ndarray:
        """The answers if rounding moved each score by the margin, against the claims."""
        if self.positive is not None:
            against = np.where(labels == self.positive, -self.margin, self.margin)
            return self.apply(answers, scores + against, classes)
        sure = self.apply(answers, scores - self.margin, classes)
        may_be_wrong = (scores + self.margin >= self.threshold) & (answers != labels)
        return np.where((sure == ABSTAINED) & may_be_wrong, DOUBTFUL, sure)
