"""The share of an example's yes-or-no labels that are wrong. The example is one trial."""

import numpy as np

from pbprior.bounds.risks.risk import Risk


class Hamming(Risk):
    name = "hamming"
    labels = "flags"
    is_share = True
    title = "share of wrong labels"
    words = "gets on average at most {value} of a new example's labels wrong"

    def loss(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (predictions != labels).mean(1)
