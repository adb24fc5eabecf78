"""How scores order one class against the rest: the trials behind an AUC, and the ROC curve."""

import numpy as np

from pbprior.base.seeds import hashed_order
from pbprior.bounds.fields import Share
from pbprior.bounds.tally import Tally

Curve = tuple[tuple[Share, Share], ...]
"""The false alarms and the recall at falling thresholds, as measured."""

_POINTS_A_SIDE = 50


def misordered(scores: np.ndarray, is_positive: np.ndarray, groups: np.ndarray | None) -> Tally:
    """Independent trials whose mean is 1 − AUC. All the pairs would not be: they share examples.

    Each example of the rarer side gets its own block of the others. Its loss is the share of its
    pairs that are out of order, where a tie counts half and a NaN in full. Each group gives one
    random row.
    """
    rows = hashed_order(0, len(scores), "pairs")
    if groups is not None:  # Shuffled again, or the large groups would come first.
        rows = rows[np.unique(groups[rows], return_index=True)[1]]
        rows = rows[hashed_order(0, len(rows), "blocks")]
    high, low = scores[rows[is_positive[rows]]], scores[rows[~is_positive[rows]]]
    trials = min(len(high), len(low))
    if trials == 0:
        return Tally(0, 0.0)
    high, low = (side[: len(side) // trials * trials].reshape(trials, -1) for side in (high, low))
    return Tally.of(1 - ((high > low) + (high == low) / 2).mean(1), None, binary=False)


def roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> Curve:
    """Empty, unless both sides occur."""
    is_valid = ~np.isnan(scores)
    sides = [np.sort(scores[is_valid & (is_positive == side)]) for side in (False, True)]
    if not all(map(len, sides)):
        return ()
    marks = [side[np.linspace(0, len(side) - 1, _POINTS_A_SIDE).astype(int)] for side in sides]
    thresholds = np.unique(marks)[::-1]
    alarms, recalls = (1 - side.searchsorted(thresholds) / len(side) for side in sides)
    return tuple(zip(alarms.round(7).tolist(), recalls.round(7).tolist(), strict=True))
