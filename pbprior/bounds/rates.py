"""A rate is Pr[event | condition], over the pairs of a classifier's answer and the label."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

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
        label: The rate is the error among the examples of this class, or with this answer.
            `Outcomes` tallies such rates for all classes in one pass.
        part: It is one of the `parts` of another rate.
    """

    name: str
    event: Test
    condition: Test | None = None
    conditioned_on_answer: bool = False
    label: int | None = None
    part: Literal["bad", "not good"] | None = None

    def parts(self) -> tuple["Rate", "Rate"]:
        """This rate is bad/(bad + good). Returns the rates of bad and of not good, among all."""
        condition, event = self.condition, self.event
        assert condition is not None
        bad = Rate(
            f"{self.name}, bad",
            event=lambda answers, labels: condition(answers, labels) & event(answers, labels),
            label=self.label,
            part="bad",
        )
        not_good = Rate(
            f"{self.name}, not good",
            event=lambda answers, labels: ~condition(answers, labels) | event(answers, labels),
            label=self.label,
            part="not good",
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
# A sample tallies these two from each row's loss or score, and not from its answer.
RISK = Rate("risk", event=ERROR.event)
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


_Sums = dict[int, tuple[float, float, float]]
"""For each class: its rows, the wrong ones and the right ones."""
_NO_ROWS = (0.0, 0.0, 0.0)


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
        """A rate with a `label` is read from sums for all classes, so it has no histogram."""
        if rate.label is None:
            return self.tally_alone(rate)
        by_answer = rate.conditioned_on_answer or rate.part
        sums = self._by_answer if by_answer else self._by_label
        rows, wrong, right = sums.get(rate.label, _NO_ROWS)
        if rate.part == "bad":
            return Tally(self._units, wrong)
        if rate.part == "not good":
            return Tally(self._units, self._units - right)
        return Tally(round(rows), wrong)

    def tally_alone(self, rate: Rate) -> Tally:
        """In a pass of its own, which also gives the histogram of the groups' means."""
        counted = self.counts
        if rate.condition:
            counted = counted * rate.condition(self.answers, self.labels)
        events = counted * rate.event(self.answers, self.labels)
        if self.groups is None:
            return Tally(int(counted.sum()), float(events.sum()))
        return Tally.of(events[counted > 0], self.groups[counted > 0], binary=True)

    @cached_property
    def _units(self) -> int:
        if self.groups is None:
            return int(self.counts.sum())
        return int(np.count_nonzero(np.bincount(self.groups)))

    @cached_property
    def _by_label(self) -> _Sums:
        return self._sums(self.labels, within_class=True)

    @cached_property
    def _by_answer(self) -> _Sums:
        return self._sums(self.answers, within_class=False)

    def _sums(self, classes: np.ndarray, within_class: bool) -> _Sums:
        """A group's rows are divided by its size, or by its size `within_class`."""
        codes = classes.astype(np.int64) - DOUBTFUL
        rows = self.counts
        wrong = rows * (self.answers != self.labels)
        sizes: Any = 1
        if self.groups is not None:  # Merge the rows that share a group and a class.
            width = codes.max() + 1
            pairs, places = np.unique(self.groups * width + codes, return_inverse=True)
            codes = pairs % width
            rows = np.bincount(places)
            wrong = np.bincount(places, wrong)
            sizes = rows if within_class else np.bincount(self.groups)[pairs // width]
        sums = [np.bincount(codes, part / sizes).tolist() for part in (rows, wrong, rows - wrong)]
        return dict(enumerate(zip(*sums, strict=True), start=DOUBTFUL))
