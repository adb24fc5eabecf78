"""Rows that depend on their neighbours in the order given, although no column says so."""

import numpy as np

MOST_ROWS, MOST_COLUMNS = 3000, 200
_FEWEST_PAIRS, _FAR = 50, 15
# Of the distance between two random rows. Sorted public tables reach 0.35.
_PLAIN = 0.6


def overlap(inputs: np.ndarray, groups: np.ndarray) -> list[str]:
    """A sentence if each input is the one before it, moved along some axis by a few steps."""
    apart = np.flatnonzero(np.diff(groups))[:_FEWEST_PAIRS]
    first, second = inputs[apart], inputs[apart + 1]
    for axis in range(1, inputs.ndim) if len(apart) == _FEWEST_PAIRS else ():
        one, other = (np.moveaxis(part, axis, 1) for part in (first, second))
        for step in range(1, min(one.shape[1] // 2, 64) + 1):
            is_moved = (one[:, step:] == other[:, :-step]).reshape(len(apart), -1).all(1)
            if is_moved.mean() > 0.8 and (one[:, step:] != other[:, step:]).mean() > 0.5:
                return [
                    "The inputs are windows of a series that overlap. Cut windows that do not, or "
                    "give each recording or period as the group."
                ]
    return []


def alike(rows: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> list[str]:
    """A sentence if a row is much nearer to the next of its class than to one further on.

    Further on is a small part of the class, so that a table may be sorted by any amount.
    """
    ranks = np.stack([np.unique(column, return_inverse=True)[1] for column in rows.T], 1)
    triples = []
    for members in (np.flatnonzero(labels == label) for label in np.unique(labels)):
        far = max(len(members) // _FAR, 8)
        triples.append(np.stack([members[:-far], members[1:][: len(members[far:])], members[far:]]))
    first, near, far = np.concatenate(triples, 1)
    # Exact copies are counted both ways.
    counted = (groups[first] != groups[near]) & (ranks[first] != ranks[near]).any(1)
    if counted.sum() < _FEWEST_PAIRS or rows.shape[1] < 3:
        return []
    first, near, far = (ranks[part[counted]] for part in (first, near, far))
    strangers = abs(first - np.roll(first, len(first) // 3, 0)).mean(0)
    gains = (abs(first - far) - abs(first - near)).mean(0)[strangers > 0] / strangers[strangers > 0]
    if len(gains) == 0 or np.median(gains) < _PLAIN:
        return []
    return [
        "Each row is much like the next, as in a recording or a table sorted by patient. Give what "
        "they share as the group, or their time as data.time."
    ]
