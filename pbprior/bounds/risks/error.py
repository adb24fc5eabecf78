"""The 0-1 error: an answer is wrong, or it is right."""

from typing import Any

import numpy as np

from pbprior.bounds.rates import ERROR
from pbprior.bounds.risks.risk import Risk


class Error(Risk):
    name = "error"
    binary = True
    is_share = True
    title = "error"
    words = "is wrong on at most {value} of new examples"

    def loss(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return ERROR.event(predictions, labels)

    def counted(self, outputs: Any, labels: Any) -> Any:
        """Counts on the outputs' device, with no copy to NumPy."""
        return self.loss(self.predict(outputs), labels.to(outputs.device)).long()  # type: ignore[attr-defined]
