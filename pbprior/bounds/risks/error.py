"""The 0-1 error: an answer is wrong, or it is right."""

from typing import Any

import numpy as np

from pbprior.bounds.rates import ERROR
from pbprior.bounds.risks.risk import Risk


class Error(Risk):
    name, binary, is_share = "error", True, True
    title, words = "error", "is wrong on at most {value} of new examples"

    def loss(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return ERROR.event(predictions, labels)

    def counted(self, outputs: Any, labels: Any) -> Any:
        """Without leaving the device."""
        return self.loss(self.predict(outputs), labels.to(outputs.device)).long()  # type: ignore[attr-defined]
