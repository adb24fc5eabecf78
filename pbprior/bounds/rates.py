"""A rate is Pr[event | condition], over the pairs of a classifier's answer and the label."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from pbprior.bounds.tally import Tally

Test = Callable[[Any, Any], Any]
"""From answers and labels, as arrays of class numbers in NumPy or torch, to an array of bools."""

# Answers that are no class: a NaN score or a stray answer, an abstention, "not the positive class",
# and a wrong answer that rounding may or may not turn into an abstention.
INVALID, ABSTAINED, OTHER, DOUBTFUL = -1, -2, -3, -4


@dataclass(slots=True)
class Rate:
    """The examples that meet `condition` are its sample. With None, they all do.

    The event is the bad outcome, so that every rate is bounded from above. A rate with a `label`
    is the error among the examples of that class, or that get that answer, or a `part` of that.
    """

    name: str
    event: Test
    condition: Test | None = None
    conditioned_on_answer: bool = False
    label: int | None = None
    part: Literal["bad", "not good"] | None = None

    def count(self, answers: Any, labels: Any) -> Any:
        """The number of examples that meet the condition and show the event."""
        events = self.event(answers, labels)
        return (
            events if self.condition is None else events & self.condition(answers, labels)
        ).sum()

    def parts(self) -> list["Rate"]:
        """The rates of a and of not b, where this one is a/(a + b). Neither has a condition."""
        condition, event = self.condition, self.event
        assert condition is not None
        tests: dict[Any, Test] = {
            "bad": lambda a, y: condition(a, y) & event(a, y),
            "not good": lambda a, y: ~condition(a, y) | event(a, y),
        }
        return [Rate(f"{self.name}, {p}", tests[p], None, False, self.label, p) for p in tests]


ERROR = Rate("error", lambda answers, labels: answers != labels)
# These two are tallied from each row's loss or score, and not from its answer.
RISK, UNCOVERED = Rate("risk", ERROR.event), Rate("uncovered", ERROR.event)
UNANSWERED = Rate("unanswered", lambda a, _: (a == ABSTAINED) | (a == DOUBTFUL))
ANSWERED_ERROR = Rate("answered error", ERROR.event, lambda a, _: a != ABSTAINED, True)


def missed(label: int) -> Rate:
    """One minus the recall."""
    return Rate(f"missed {label}", ERROR.event, lambda _, labels: labels == label, False, label)


def imprecise(label: int) -> Rate:
    """One minus the precision."""
    return Rate(f"imprecise {label}", ERROR.event, lambda answers, _: answers == label, True, label)


def false_alarms(positive: int) -> Rate:
    return Rate("false alarms", lambda a, _: a == positive, lambda _, labels: labels != positive)


def misflagged(positive: int) -> Rate:
    """The error on the question "is it positive?"."""
    return Rate("error", lambda answers, labels: (answers == positive) != (labels == positive))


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
        """Merges single rows into a count for each label and answer, and drops their groups."""
        width = int(self.answers.max()) + 1 - DOUBTFUL
        codes = self.labels.astype(np.int64) * width + self.answers - DOUBTFUL
        pairs, counts = np.unique(codes, return_counts=True)
        return Outcomes(pairs // width, pairs % width + DOUBTFUL, counts)

    def tally(self, rate: Rate) -> Tally:
        if rate.label is not None:
            by_answer = rate.conditioned_on_answer or rate.part
            sums = self._by_answer if by_answer else self._by_label
            met, bad, good = sums.get(rate.label, (0, 0.0, 0.0))
            if rate.part:
                return Tally(self._units, bad if rate.part == "bad" else self._units - good)
            return Tally(round(met), bad)
        met = self.counts * (rate.condition(self.answers, self.labels) if rate.condition else 1)
        events = met * rate.event(self.answers, self.labels)
        if self.groups is None:
            return Tally(int(met.sum()), float(events.sum()))
        return Tally.of(events[met > 0], self.groups[met > 0], binary=True)

    @cached_property
    def _units(self) -> int:
        units = self.counts if self.groups is None else np.bincount(self.groups) > 0
        return int(units.sum())

    @cached_property
    def _by_label(self) -> dict[int, Any]:
        return self._sums(self.labels, within_class=True)

    @cached_property
    def _by_answer(self) -> dict[int, Any]:
        return self._sums(self.answers, within_class=False)

    def _sums(self, classes: np.ndarray, within_class: bool) -> dict[int, Any]:
        """For every class in one pass: its rows, the wrong ones and the right ones.

        A group's rows are divided by its size, or by its size `within_class`.
        """
        codes, rows = classes.astype(np.int64) - DOUBTFUL, self.counts
        wrong = rows * (self.answers != self.labels)
        sizes: Any = 1
        if self.groups is not None:
            width = codes.max() + 1
            pairs, places = np.unique(self.groups * width + codes, return_inverse=True)
            codes, rows, wrong = pairs % width, np.bincount(places), np.bincount(places, wrong)
            sizes = rows if within_class else np.bincount(self.groups)[pairs // width]
        sums = (np.bincount(codes, part / sizes).tolist() for part in (rows, wrong, rows - wrong))
        return dict(enumerate(zip(*sums, strict=True), start=DOUBTFUL))
