"""A rate is Pr[event | condition], over the pairs of a classifier's answer and the label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pbprior.bounds.ranges import Count, NonNegative

Test = Callable[[Any, Any], Any]
"""From answers and labels, as arrays of class numbers in NumPy or torch, to an array of bools."""

# Answers that are no class: for a NaN score, for an abstention, and "not the positive class".
INVALID, ABSTAINED, OTHER = -1, -2, -3


@dataclass(frozen=True)
class Rate:
    """The examples that meet `condition` are its sample. With None, they all do.

    The event is the bad outcome, so that every rate is bounded from above.
    """

    name: str
    event: Test
    condition: Test | None = None
    conditioned_on_answer: bool = False

    def count(self, answers: Any, labels: Any) -> Any:
        """The number of examples that meet the condition and show the event."""
        events = self.event(answers, labels)
        return (
            events if self.condition is None else events & self.condition(answers, labels)
        ).sum()

    def parts(self) -> tuple["Rate", "Rate"]:
        """The rates of a and of not b, where this one is a/(a + b). Neither has a condition."""
        condition, event = self.condition, self.event
        assert condition is not None
        return (
            Rate(f"{self.name}, bad", lambda a, y: condition(a, y) & event(a, y)),
            Rate(f"{self.name}, not good", lambda a, y: ~condition(a, y) | event(a, y)),
        )


ERROR = Rate("error", lambda answers, labels: answers != labels)
UNANSWERED = Rate("unanswered", lambda answers, _: answers == ABSTAINED)
ANSWERED_ERROR = Rate("answered error", ERROR.event, lambda a, _: a != ABSTAINED, True)


def missed(label: int) -> Rate:
    """One minus the recall."""
    return Rate(f"missed {label}", ERROR.event, lambda _, labels: labels == label)


def imprecise(label: int) -> Rate:
    """One minus the precision."""
    return Rate(f"imprecise {label}", ERROR.event, lambda answers, _: answers == label, True)


def false_alarms(positive: int) -> Rate:
    return Rate("false alarms", lambda a, _: a == positive, lambda _, labels: labels != positive)


def misflagged(positive: int) -> Rate:
    """The error on the question "is it positive?"."""
    return Rate("error", lambda answers, labels: (answers == positive) != (labels == positive))


@dataclass(frozen=True)
class Tally:
    """`events` in `n` independent units. A group contributes the mean of its rows."""

    n: Count
    events: NonNegative

    @property
    def mean(self) -> float:
        return self.events / self.n


@dataclass(frozen=True)
class Outcomes:
    """Each pair of a label and an answer, `counts` times, and its group if it has one."""

    labels: np.ndarray
    answers: np.ndarray
    counts: np.ndarray
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, labels: np.ndarray, answers: np.ndarray, groups: np.ndarray | None) -> "Outcomes":
        if groups is not None:
            return cls(labels, answers, np.ones(len(labels), dtype=int), groups)
        width = int(answers.max()) + 1 - OTHER
        pairs, counts = np.unique(labels * width + answers - OTHER, return_counts=True)
        return cls(pairs // width, pairs % width + OTHER, counts)

    def confusion(self) -> tuple[tuple[int, int, int], ...]:
        """The label, the answer and the number of rows, for each pair that occurs."""
        pooled = self if self.groups is None else Outcomes.of(self.labels, self.answers, None)
        columns = pooled.labels.tolist(), pooled.answers.tolist(), pooled.counts.tolist()
        return tuple(zip(*columns, strict=True))

    def tally(self, rate: Rate) -> Tally:
        met = self.counts * (rate.condition(self.answers, self.labels) if rate.condition else 1)
        events = met * rate.event(self.answers, self.labels)
        if self.groups is None:
            return Tally(int(met.sum()), float(events.sum()))
        rows, hits = np.bincount(self.groups, met), np.bincount(self.groups, events)
        return Tally(int((rows > 0).sum()), float((hits[rows > 0] / rows[rows > 0]).sum()))
