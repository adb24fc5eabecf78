"""min(|prediction − label|, limit). The mean of an unbounded miss has no bound."""

import math
import re
from typing import Any

import numpy as np

from pbprior.base.errors import require
from pbprior.bounds.risks.heads import far_from_the_rest
from pbprior.bounds.risks.risk import Risk


class AbsoluteError(Risk):
    name = "absolute_error"
    labels = "number"
    title = "absolute error"
    words = "is on average off by at most {value}, counting misses above {limit} as {limit}"

    def __init__(self, limit: float | None = None) -> None:
        require(
            limit is None or 0 < limit < math.inf,
            f"risk.limit is {limit}. Give the largest miss that counts, as a number above 0.",
        )
        self.limit = math.nan if limit is None else limit

    def require_plain(self, labels: np.ndarray) -> None:
        super().require_plain(labels)
        if not math.isnan(self.limit) or len(labels) == 0:
            return
        is_far = far_from_the_rest(labels)
        far, counts = np.unique(labels[is_far], return_counts=True)
        shown = [f"{label:.10g}" for label in far[:5]]
        has_nines = any(re.fullmatch(r"-?9{3,}(\.9*)?", label) for label in shown)
        require(
            len(far) > 5 or not (has_nines or (counts > 2).any()),
            f"{is_far.sum():,} labels are {' or '.join(shown)}, far from the others, which run "
            f"from {labels[~is_far].min():.6g} to {labels[~is_far].max():.6g}. If they stand for "
            "missing values, remove those rows. If they are real, give --risk.limit, the largest "
            "miss that counts.",
        )

    def _fit(self, leading: np.ndarray) -> None:
        if math.isnan(self.limit):
            require(
                len(leading) > 0 and np.ptp(leading) > 0,
                "risk.limit is missing. Give the largest miss that counts, in the label's units.",
            )
            self.limit = float(f"{np.ptp(leading):.2g}")

    def loss(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.minimum(abs(predictions - labels), self.limit)

    def surrogate(self, outputs: Any, labels: Any, temperature: float) -> Any:
        misses = self.head.spread * self.head.misses(outputs, labels)
        return (misses / self.limit).clamp(max=1).mean()
