"""Losses as a certificate stores them: few distinct values, each with its count.

Many values are rounded against the claim. Every bound rises with each loss, so the steps may
depend on the losses themselves.
"""

import math

import numpy as np

from pbprior.bounds.fields import Share, Size

Histogram = dict[Share, Size]
"""How often each loss occurs."""
Shares = tuple[tuple[Share, Share, Size], ...]
"""For a ratio: the share of a group's rows that are bad, the share that are good, and how often."""

_FEWEST_STEPS, _MOST_STEPS, _MOST_PAIRS = 128, 2048, 4096


def histogram_of(losses: np.ndarray, counts: np.ndarray | None = None) -> Histogram:
    """With `counts`, the losses are distinct and rising, and occur so often.

    With 16√n steps, rounding adds under a tenth to the bound's distance from the mean.
    """
    if counts is None:
        losses, counts = np.unique(losses, return_counts=True)
    values, counts = losses[counts > 0], counts[counts > 0]
    steps = min(_MOST_STEPS, max(_FEWEST_STEPS, 16 * math.isqrt(counts.sum())))
    if len(values) > steps:
        kept = _kept(values, counts, steps)
        values, counts = values[kept], np.diff(counts.cumsum()[kept], prepend=0)
    return dict(zip(values.tolist(), map(int, counts), strict=True))


def shares_of(bad: np.ndarray, good: np.ndarray) -> Shares:
    """From each group's two shares. The bad one is rounded up, and the good one down."""
    pairs, counts = np.unique(bad + 1j * good, return_counts=True)
    if len(pairs) > _MOST_PAIRS:
        pairs, counts = np.unique(_raised(bad) - 1j * _raised(-good), return_counts=True)
    return tuple(zip(pairs.real.tolist(), pairs.imag.tolist(), counts.tolist(), strict=True))


def _raised(numbers: np.ndarray) -> np.ndarray:
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) > _FEWEST_STEPS:
        values = values[_kept(values, counts, _FEWEST_STEPS)]
    return values[values.searchsorted(numbers)]


def _kept(values: np.ndarray, counts: np.ndarray, steps: int) -> np.ndarray:
    """The places of the values that the others are raised to.

    Steps as dense as the root of the values' density add the least. A common value is always kept.
    """
    roots = np.sqrt(counts[:-1] * np.diff(values))
    weights = 0.9 * roots / roots.sum() + 0.1 * counts[:-1] / counts.sum()
    ends = np.diff(np.floor((steps - 1) * weights.cumsum()), prepend=0)
    return np.append(np.flatnonzero(ends), len(values) - 1)
