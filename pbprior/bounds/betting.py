"""An upper bound on a mean loss by betting, for a drawn network and for formats 1 to 3.

Waudby-Smith and Ramdas (2024), https://arxiv.org/abs/2010.09686. For a stake c, the capital
Π (1 − c + c·(1 − x)/(1 − μ)) has expectation 1 at the true mean, and rises with μ. So by Markov's
inequality, a μ at which the stakes' mean capital reaches 1/δ is too high.
"""

import math

import numpy as np

from pbprior.base.errors import require
from pbprior.bounds.binomial import check_sample, round_up
from pbprior.bounds.histograms import Histogram

_STAKES = 1 / (1 + 2.0 ** -np.arange(-9, 7))


def betting_upper(histogram: Histogram, delta: float, nats: float = 0.0) -> float:
    """An upper bound on the mean loss, at confidence 1 − δ·exp(−nats)."""
    losses, counts = np.array(list(histogram)), np.array(list(histogram.values()), dtype=float)
    check_sample(int(counts.sum()), delta)
    require(bool(((losses >= 0) & (losses <= 1)).all()), "A loss lies outside [0, 1].")
    # The last term is far above the rounding error of the sums.
    needed = round_up(nats - math.log(delta) + math.log(len(_STAKES))) + 1e-13 * counts.sum()
    low, high = 0.0, 1.0
    while high - low > 1e-12 * high and high > 1e-300:
        mean = (low + high) / 2
        capitals = np.log1p(np.outer(_STAKES, (mean - losses) / (1 - mean))) @ counts
        low, high = (low, mean) if np.logaddexp.reduce(capitals) >= needed else (mean, high)
    return high
