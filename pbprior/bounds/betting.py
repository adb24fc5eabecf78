"""An upper bound on the mean of a loss in [0, 1], by betting.

Waudby-Smith and Ramdas (2024), https://arxiv.org/abs/2010.09686. For a stake c, the capital
Π (1 − c + c·(1 − x)/(1 − μ)) has expectation 1 at the true mean, and rises with μ. So by Markov's
inequality, a μ at which the stakes' mean capital reaches 1/δ is too high.
"""

import math

import numpy as np

from pbprior.base.errors import require
from pbprior.bounds.binomial import check_sample, round_up
from pbprior.bounds.fields import Share, Size

Histogram = dict[Share, Size]
"""How often each loss occurs."""

_STAKES = 1 / (1 + 2.0 ** -np.arange(-9, 7))
_BITS = 7
_OCTAVES = 12
_STEPS = 1 + np.arange(1, 2 ** (_BITS - 1) + 1) / 2 ** (_BITS - 1)
GRID = np.concatenate([[0, 2.0**-_OCTAVES], *(_STEPS * 2.0**-j for j in range(_OCTAVES, 0, -1))])
"""Losses with 7 significant bits. Rounding up to them adds about half a percent."""


def histogram_of(losses: np.ndarray, counts: np.ndarray | None = None) -> Histogram:
    """Exact if few values occur, and otherwise rounded up, which only raises the bound.

    With `counts`, the losses are distinct, and occur so often.
    """
    if counts is None:
        losses, counts = np.unique(losses, return_counts=True)
    values, counts = losses[counts > 0], counts[counts > 0]
    if len(values) > 2**_BITS:
        counts = np.bincount(GRID.searchsorted(values), counts, len(GRID))
        values, counts = GRID[counts > 0], counts[counts > 0]
    return dict(zip(values.tolist(), map(int, counts), strict=True))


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
