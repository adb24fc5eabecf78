"""1 where |prediction − label| exceeds a tolerance, and otherwise 0."""

import math
from typing import Any

import numpy as np

from pbprior.base.errors import require
from pbprior.bounds.risks.risk import Risk


class OutsideTolerance(Risk):
    name = "outside_tolerance"
    labels = "number"
    binary = True
    is_share = True
    title = "share outside the tolerance"
    words = "is off by more than {tolerance} on at most {value} of new examples"
    amounts = ("tolerance",)

    def __init__(self, tolerance: float | None = None) -> None:
        require(
            tolerance is not None and 0 < tolerance < math.inf,
            f"risk.tolerance is {tolerance}. Give the largest miss that is fine, above 0.",
        )
        self.tolerance = float(tolerance or 0)

    def loss(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        # In floats, 0.4 − 0.3 is above 0.1.
        rounding = 2 * np.spacing(abs(labels) + self.tolerance)
        return abs(predictions - labels) > self.tolerance + rounding.clip(max=self.tolerance / 1e4)

    def surrogate(self, outputs: Any, labels: Any, temperature: float) -> Any:
        misses = self.head.spread * self.head.misses(outputs, labels)
        return ((misses / self.tolerance - 1) / temperature).sigmoid().mean()
