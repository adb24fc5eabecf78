"""costs[label, answer]. A network answers with the class of least expected cost."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pbprior.base.errors import PBPriorError, require
from pbprior.bounds.rates import INVALID
from pbprior.bounds.risks.risk import Risk
from pbprior.bounds.rules import class_named

_FORMS = (
    "Give {label: {answer: cost}}, or {label: cost of any wrong answer}, or a row for each label "
    "with a cost for each answer, in the order of the classes"
)


def _largest(costs: Any) -> float:
    if isinstance(costs, Mapping):
        return max(map(_largest, costs.values()), default=0)
    return float(costs)


class Cost(Risk):
    name = "cost"
    title = "cost"
    words = "costs on average at most {value} for each new example"

    def __init__(self, costs: Any = None) -> None:
        require(costs is not None, f"risk.costs is missing. {_FORMS}.")
        self.costs = costs

    def parameters(self) -> dict[str, Any]:
        return {"costs": np.asarray(self.costs).tolist()}

    def allows_limit(self, limit: float) -> bool:
        """A higher one may be the declared cost of a class that the data lacks."""
        return limit >= self.limit

    def _fit(self, leading: np.ndarray) -> None:
        self.classes = self.classes or tuple(map(str, range(len(self.costs))))
        size = len(self.classes)
        try:
            largest = _largest(self.costs) if isinstance(self.costs, Mapping) else 0.0
            given = self._rows() if isinstance(self.costs, Mapping) else self.costs
            self.costs = np.array(given, dtype=float)
        except PBPriorError:
            raise
        except (TypeError, ValueError) as error:
            raise PBPriorError(f"risk.costs is no table of numbers. {_FORMS}.") from error
        require(
            self.costs.shape == (size, size),
            f"risk.costs has the shape {self.costs.shape}, and misses a class or has one too many. "
            f"{_FORMS}: {', '.join(self.classes[:20])}.",
        )
        require(
            bool(np.isfinite(self.costs).all()) and self.costs.min() >= 0 and self.costs.max() > 0,
            "risk.costs must be finite, none below 0 and some above. To turn gains into costs, "
            "add one amount to them all.",
        )
        # The declared costs set the limit, also those of a class that the data lacks.
        self.limit = max(float(self.costs.max()), largest)

    def _rows(self) -> list[list[float]]:
        """The matrix of costs that were given by the names of the classes."""
        rows = self._by_class(self.costs, "a row")
        every = range(len(self.classes))
        for label, row in rows.items():
            if isinstance(row, Mapping):
                what = f"a cost where the label is {self.classes[label]}"
                rows[label] = {label: 0} | self._by_class(row, what, spared=label)
            else:
                rows[label] = {answer: float(row) * (answer != label) for answer in every}
        return [[rows[label][answer] for answer in every] for label in every]

    def _by_class(self, given: Mapping, what: str, spared: int | None = None) -> dict[int, Any]:
        """The values by class number. Each class but `spared` needs one, and others are dropped."""
        found = {class_named(name, self.classes): value for name, value in given.items()}
        missing = [name for c, name in enumerate(self.classes) if c not in found and c != spared]
        require(
            not missing,
            f"risk.costs misses the class {', '.join(missing[:5])}: give it {what}. It names "
            f"{', '.join(map(str, given))}.",
        )
        return {place: value for place, value in found.items() if place is not None}

    def loss(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.asarray(self.costs)[labels, predictions]

    def training_loss(self, outputs: Any, labels: Any) -> Any:
        """The cross-entropy with no smoothing, which would distort the expected costs."""
        logs = outputs.log_softmax(1)
        of_labels = logs * labels if labels.dim() == 2 else logs.gather(1, labels[:, None])
        return -of_labels.sum(1).mean()

    def _expected(self, outputs: Any) -> Any:
        chances = outputs[:, : len(self.costs)].float().softmax(1)
        return chances @ chances.new_tensor(self.costs)

    def predict(self, outputs: Any) -> Any:
        expected = self._expected(outputs)
        return expected.argmin(1).masked_fill(expected.isnan().any(1), INVALID)

    def surrogate(self, outputs: Any, labels: Any, temperature: float) -> Any:
        expected = self._expected(outputs)
        gaps = expected - expected.amin(1, keepdim=True)
        answers = (-gaps / (temperature * gaps.mean() + 1e-12)).softmax(1)
        return (answers * expected.new_tensor(self.costs)[labels]).sum(1).mean() / self.limit

    def constants(self, labels: np.ndarray) -> list[Any]:
        return [(np.bincount(labels, minlength=len(self.costs)) @ self.costs).argmin()]
