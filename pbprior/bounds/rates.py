"""A rate is Pr[event | condition], over the pairs of a classifier's answer and the label."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pbprior.bounds.histograms import histogram_of, shares_of
from pbprior.bounds.tally import Tally

Test = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From answers and labels, as arrays of class numbers, to an array of bools."""

# Answers that are no class.
INVALID = -1  # A NaN score, or a stray answer.
ABSTAINED = -2
OTHER = -3  # "Not the positive class", where there are several others.
DOUBTFUL = -4  # A wrong answer that rounding may or may not turn into an abstention.


@dataclass(slots=True)
class Rate:
    """How often `event` occurs among the examples that meet `condition`, or among all.

    The event is the bad outcome, so that every rate is bounded from above.

    Attributes:
        conditioned_on_answer: The condition reads the answer, and not only the label.
        label: Only examples of this class, or with this answer, can meet the condition.
    """

    name: str
    event: Test
    condition: Test | None = None
    conditioned_on_answer: bool = False
    label: int | None = None

    def parts(self) -> tuple["Rate", "Rate"]:
        """This rate is bad/(bad + good). Returns the rates of bad and of not good, among all."""
        condition, event = self.condition, self.event
        assert condition is not None
        bad = Rate(
            f"{self.name}, bad",
            event=lambda answers, labels: condition(answers, labels) & event(answers, labels),
        )
        not_good = Rate(
            f"{self.name}, not good",
            event=lambda answers, labels: ~condition(answers, labels) | event(answers, labels),
        )
        return bad, not_good


ERROR = Rate("error", event=lambda answers, labels: answers != labels)
UNANSWERED = Rate(
    "unanswered", event=lambda answers, _: (answers == ABSTAINED) | (answers == DOUBTFUL)
)
ANSWERED_ERROR = Rate(
    "answered error",
    event=ERROR.event,
    condition=lambda answers, _: answers != ABSTAINED,
    conditioned_on_answer=True,
)
# A sample tallies these from each row's loss or score, and not from its answer.
RISK = Rate("risk", event=ERROR.event)
DIFFERENCE = Rate("difference", event=ERROR.event)
"""The loss less a baseline's, moved from [−1, 1] to [0, 1]."""
MISORDERED = Rate("misordered", event=ERROR.event)
"""One minus the AUC."""
UNCOVERED = Rate("uncovered", event=ERROR.event)


def missed(label: int) -> Rate:
    """One minus the recall."""
    return Rate(
        f"missed {label}",
        event=ERROR.event,
        condition=lambda _, labels: labels == label,
        label=label,
    )


def imprecise(label: int) -> Rate:
    """One minus the precision."""
    return Rate(
        f"imprecise {label}",
        event=ERROR.event,
        condition=lambda answers, _: answers == label,
        conditioned_on_answer=True,
        label=label,
    )


def mismatched(label: int) -> Rate:
    """One minus J, the share of right answers where the class is true or answered."""
    return Rate(
        f"mismatched {label}",
        event=ERROR.event,
        condition=lambda answers, labels: (answers == label) | (labels == label),
        conditioned_on_answer=True,
        label=label,
    )


def false_alarms(positive: int) -> Rate:
    return Rate(
        "false alarms",
        event=lambda answers, _: answers == positive,
        condition=lambda _, labels: labels != positive,
    )


def misflagged(positive: int) -> Rate:
    """The error on the question "is it positive?"."""
    return Rate(
        "error", event=lambda answers, labels: (answers == positive) != (labels == positive)
    )


OF_A_CLASS: dict[str, Callable[[int], Rate]] = {
    "recall": missed,
    "precision": imprecise,
    "f1": mismatched,
    "false_alarms": false_alarms,
}
"""The claims that name a class, and the rate that bounds each."""


@dataclass(frozen=True)
class Outcomes:
    """Each pair of a label and an answer, `counts` times, and its group if it has one."""

    labels: np.ndarray
    answers: np.ndarray
    counts: np.ndarray
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, labels: np.ndarray, answers: np.ndarray, groups: np.ndarray | None) -> "Outcomes":
        return cls(labels, answers, np.ones(len(labels), dtype=int), groups)

    def pooled(self) -> "Outcomes":
        """The confusion matrix of single rows: a count for each label and answer, and no groups."""
        width = int(self.answers.max()) + 1 - DOUBTFUL
        codes = self.labels.astype(np.int64) * width + self.answers - DOUBTFUL
        pairs, counts = np.unique(codes, return_counts=True)
        return Outcomes(pairs // width, pairs % width + DOUBTFUL, counts)

    def entries(self) -> tuple[tuple[int, int, int], ...]:
        """Each label, answer and count, as a certificate stores them."""
        return tuple(np.rec.fromarrays([self.labels, self.answers, self.counts]).tolist())

    def tally(self, rate: Rate) -> Tally:
        rows = self._rows_of(rate)
        answers, labels, counted = self.answers[rows], self.labels[rows], self.counts[rows]
        if rate.condition:
            counted = counted * rate.condition(answers, labels)
        events = counted * rate.event(answers, labels)
        if self.groups is None:
            return Tally(int(counted.sum()), float(events.sum()))
        groups, places = np.unique(self.groups[rows][counted > 0], return_inverse=True)
        bad, met = np.bincount(places, events[counted > 0]), np.bincount(places)
        means = bad / met
        if not rate.conditioned_on_answer:
            return Tally(len(means), float(means.sum()), histogram_of(means))
        sizes = self._sizes[groups]
        shares = shares_of(bad / sizes, (met - bad) / sizes)
        return Tally(len(means), float(means.sum()), shares=shares)

    def _rows_of(self, rate: Rate) -> Any:
        """The rows that can meet its condition, so that thousands of classes take one pass."""
        if rate.label is None:
            return slice(None)
        order, classes = self._by_class
        return order[slice(*classes.searchsorted([rate.label, rate.label + 1]))]

    @cached_property
    def _by_class(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row under its label, and if it is wrong under its answer too. Sorted by class."""
        wrong = np.flatnonzero(self.answers != self.labels)
        rows = np.concatenate([np.arange(len(self.labels)), wrong])
        classes = np.concatenate([self.labels, self.answers[wrong]], dtype=np.int64)
        order = classes.argsort(kind="stable")
        return rows[order], classes[order]

    @cached_property
    def _sizes(self) -> np.ndarray:
        assert self.groups is not None
        return np.bincount(self.groups)
