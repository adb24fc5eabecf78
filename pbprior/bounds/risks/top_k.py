"""The label is not among the k highest scores. Of equal scores, the earlier class ranks first."""

from typing import Any

import numpy as np

from pbprior.base.errors import require
from pbprior.bounds.rates import INVALID
from pbprior.bounds.risks.risk import Risk


class TopK(Risk):
    name = "top_k"
    binary = True
    is_share = True
    title = "top-k error"
    words = "leaves the right class out of its top {k} on at most {value} of new examples"

    def __init__(self, k: int | None = None) -> None:
        require(isinstance(k, int) and k >= 1, f"risk.k is {k}. Give a whole number from 1 up.")
        self.k = k or 1

    def _fit(self, leading: np.ndarray) -> None:
        require(
            not 0 < len(self.classes) <= self.k,
            f"risk.k is {self.k}, and there are {len(self.classes)} classes. Give a smaller k.",
        )

    def loss(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return ~(predictions.reshape(len(labels), -1) == labels[:, None]).any(1)

    def predict(self, outputs: Any) -> Any:
        ranked = outputs.argsort(dim=1, descending=True, stable=True)[:, : self.k]
        return ranked.masked_fill(outputs.isnan().any(1, keepdim=True), INVALID)

    def surrogate(self, outputs: Any, labels: Any, temperature: float) -> Any:
        return self.head.surrogate(outputs, labels, temperature, rivals=self.k)

    def constants(self, labels: np.ndarray) -> list[Any]:
        return [np.argsort(-np.bincount(labels), kind="stable")[: self.k]]
