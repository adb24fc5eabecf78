"""A rate is Pr[event | condition], over the pairs of a classifier's answer and the label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Test = Callable[[Any, Any], Any]
"""From answers and labels, as arrays of class numbers in NumPy or torch, to an array of bools."""


@dataclass(frozen=True)
class Rate:
    """The examples that meet `condition` are its sample. With None, they all do."""

    name: str
    event: Test
    condition: Test | None = None

    def count(self, answers: Any, labels: Any) -> tuple[Any, Any]:
        """How many examples show the event, and how many meet the condition."""
        events = self.event(answers, labels)
        if self.condition is None:
            return events.sum(), len(labels)
        met = self.condition(answers, labels)
        return (events & met).sum(), met.sum()


ERROR = Rate("error", lambda answers, labels: answers != labels)
