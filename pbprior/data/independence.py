"""Signs that rows were made from other rows, or depend on their neighbours. No torch."""

from collections.abc import Sequence

import numpy as np

from pbprior.base.errors import require

INDEPENDENT = "the rows, or their groups, were drawn independently, as their user declared."

_MOST_REPEATS = 0.4  # As a share of one class.
_FEW_REPEATS = 5
_PROBES, _NEIGHBOURS = 50, 10  # So many rows are tested for lying between so many near ones.
_MOST_COLUMNS = 200
_FEWEST_PAIRS = 50
_FAR = 15  # A row is "further on" after a fifteenth of its class.
# How much nearer the next row must be, as a share of the distance between two random rows.
# Sorted public tables reach 0.35.
_LEAST_GAIN = 0.6


def require_no_doubt(doubts: Sequence[str], option: str) -> None:
    """All are named at once, since one declaration answers them all."""
    require(
        not doubts,
        "A bound is false if it counts related rows one by one, and these may be related:"
        + "".join(f"\n- {doubt}" for doubt in doubts[:10])
        + f"\nIf all the rows were drawn independently, declare that with {option}.",
    )


def repeats_among(hashes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Which rows have the hash of a row of an earlier unit. The units are in order."""
    _, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
    return units[firsts][places] != units


def copied(
    hashes: np.ndarray,
    repeats: np.ndarray,
    labels: np.ndarray,
    classes: list[str],
    told_apart: bool = False,
) -> list[str]:
    """A sentence if so many rows may be copies that both counts would miss their errors.

    Rows that are `told_apart` are no plain copies, so only an excess over the other classes counts.
    """
    labels = labels if classes else np.zeros(len(repeats), int)  # Other labels are one class.
    counts, sizes = np.bincount(labels, repeats), np.bincount(labels)
    shares = counts / sizes.clip(1)
    natural = shares[sizes > _FEW_REPEATS].min(initial=1) if told_apart else 0
    remedy = "If they are copies, as after oversampling or a join, remove them."
    is_oversampled = (shares - natural >= _MOST_REPEATS) & (counts >= _FEW_REPEATS)
    if is_oversampled.any():
        label = int(is_oversampled.argmax())
        whose = f" of the class {classes[label]}" if classes else ""
        found = f"{int(counts[label]):,} of the {sizes[label]:,} rows{whose}"
        return [f"{found} repeat another row's inputs. {remedy}"]
    # Chance repeats more inputs once than several times.
    again = np.unique(hashes[repeats], return_counts=True)[1]
    several, once = int((again > 1).sum()), int((again == 1).sum())
    distinct = int((~repeats).sum())
    is_bump = several > max(2 * once + _FEW_REPEATS, distinct / 200)
    # An input that occurs four times is nearly always in S_k, and so is never counted as distinct.
    are_hidden = (again >= 3).sum() > max(20, 0.03 * distinct)
    if told_apart or not (is_bump or are_hidden):
        return []
    return [f"{several:,} inputs are each repeated several times, and {once:,} once. {remedy}"]


def interpolated(rows: np.ndarray, labels: np.ndarray, classes: list[str]) -> list[str]:
    """A sentence if the rows of one class lie on lines through others, and another's do not."""
    rows = rows[:, np.isfinite(rows).all(0) & (rows % 1 != 0).any(0)]  # Whole numbers form a grid.
    if rows.shape[1] < 3:
        return []
    rows = (rows - rows.mean(0)) / rows.std(0).clip(1e-30)
    largest = np.argsort(-np.bincount(labels), kind="stable")[:20]
    parts = {classes[label]: np.unique(rows[labels == label], axis=0) for label in largest}
    shares = {name: _on_lines(part) for name, part in parts.items() if len(part) >= _PROBES}
    return [
        f"About {share:.0%} of the rows of the class {name} lie on a line through two others. If "
        "they were made up, as by SMOTE, remove them."
        for name, share in shares.items()
        if share >= _MOST_REPEATS and min(shares.values()) < 0.05
    ][:1]


def _on_lines(rows: np.ndarray) -> float:
    """The share of the rows that lie on a line through two of their neighbours."""
    probes = rows[np.linspace(0, len(rows) - 1, _PROBES).astype(int)]
    distances = (rows**2).sum(1) - 2 * probes @ rows.T
    neighbours = np.argpartition(distances, _NEIGHBOURS)[:, :_NEIGHBOURS]
    found = 0
    for probe, nearest in zip(probes, neighbours, strict=True):
        ways = rows[nearest] - probe
        ways /= np.linalg.norm(ways, axis=1, keepdims=True).clip(1e-30)
        found += bool((abs(np.triu(ways @ ways.T, 1)) > 1 - 1e-6).any())
    return found / _PROBES


def like_their_neighbours(inputs: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> list[str]:
    """A sentence if rows of different groups depend on each other in the order given."""
    rows = inputs.reshape(len(inputs), -1)
    some_columns = rows[:, :: 1 + rows.shape[1] // _MOST_COLUMNS]
    return _overlap(inputs, groups) or _alike(some_columns, labels, groups)


def unnamed_identifiers(inputs: np.ndarray, groups: np.ndarray) -> list[str]:
    """A sentence for each column of a plain array whose equal values mark rows that are alike."""
    if inputs.ndim != 2 or inputs.shape[1] >= _MOST_COLUMNS:
        return []
    import pandas as pd  # Slow to import.

    from pbprior.data.tables import identifiers

    return [
        f"The column {found.column} of the array looks like the identifier of {found.count:,} "
        "units with several rows each. Give its values as the group."
        for found in identifiers.of_units(pd.DataFrame(inputs).rename(columns=str), groups)
        if found.are_alike
    ]


def _overlap(inputs: np.ndarray, groups: np.ndarray) -> list[str]:
    """A sentence if each input is the one before it, moved along some axis by a few steps."""
    apart = np.flatnonzero(np.diff(groups))[:_FEWEST_PAIRS]
    if len(apart) < _FEWEST_PAIRS:
        return []
    for axis in range(1, inputs.ndim):
        one, other = np.moveaxis(inputs[apart], axis, 1), np.moveaxis(inputs[apart + 1], axis, 1)
        for step in range(1, min(one.shape[1] // 2, 64) + 1):
            is_moved = (one[:, step:] == other[:, :-step]).reshape(len(apart), -1).all(1)
            if is_moved.mean() > 0.8 and (one[:, step:] != other[:, step:]).mean() > 0.5:
                return [
                    "The inputs are windows of a series that overlap. Cut windows that do not, or "
                    "give each recording or period as the group."
                ]
    return []


def _alike(rows: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> list[str]:
    """A sentence if a row is much nearer to the next of its class than to one further on.

    Further on is a small part of the class, so that a table may be sorted by any amount.
    """
    ranks = np.stack([np.unique(column, return_inverse=True)[1] for column in rows.T], 1)
    triples = []
    for members in (np.flatnonzero(labels == label) for label in np.unique(labels)):
        gap = max(len(members) // _FAR, 8)
        further = members[gap:]
        triples.append(np.stack([members[:-gap], members[1 : 1 + len(further)], further]))
    first, near, far = np.concatenate(triples, 1)
    # Exact copies are counted both ways.
    counted = (groups[first] != groups[near]) & (ranks[first] != ranks[near]).any(1)
    if counted.sum() < _FEWEST_PAIRS or rows.shape[1] < 3:
        return []
    first, near, far = (ranks[part[counted]] for part in (first, near, far))
    strangers = abs(first - np.roll(first, len(first) // 3, 0)).mean(0)
    gains = (abs(first - far) - abs(first - near)).mean(0)[strangers > 0] / strangers[strangers > 0]
    if len(gains) == 0 or np.median(gains) < _LEAST_GAIN:
        return []
    return [
        "Each row is much like the next, as in a recording or a table sorted by patient. Give what "
        "they share as the group, or their time as data.time."
    ]
