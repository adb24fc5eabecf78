"""Rows of totals, which are no examples."""

import numpy as np
import pandas as pd

from pbprior.data.tables.values import TEXT, numbers

_MARKS = ("point", "comma")
_TOTAL = (
    r"(?i)(?:^|\s)(?:(?:sub-?|zwischen|gesamt)?(?:total[se]?|sum(?:me|a)?)|gesamt|totaal|somme|"
    r"average|mean|итого|合计|合計|总计)(?::|\s|$)"
)


def rows(frame: pd.DataFrame) -> pd.Index:
    """The rows that are called a total, and hold the sum or mean of the others or of a section.

    The last row needs no such name if most of its amounts are sums.
    """
    if len(frame) < 4:
        return frame.index[:0]
    called = np.zeros(len(frame), dtype=bool)
    for _, column in frame.iloc[:, :3].items():
        called |= column.astype(TEXT).str.contains(_TOTAL).to_numpy(bool, na_value=False)
    called &= called.mean() <= 0.5
    suspects = np.flatnonzero(called).tolist()[-1000:]
    if not called[-1] and _stands_out(frame):
        suspects.append(len(frame) - 1)
    if not suspects:
        return frame.index[:0]
    # For each suspect, the columns in which it has an amount, and those in which it is a total.
    amounts, sums, means = np.zeros((3, len(suspects)), dtype=int)
    for _, column in frame.items():
        if all(np.isnan(numbers(column.iloc[suspects], mark)[0]).all() for mark in _MARKS):
            continue
        readings = [_sums_up(column, mark, suspects) for mark in _MARKS]
        found = np.any(readings, axis=0)
        amounts, sums, means = amounts + found[0], sums + found[1], means + found[2]
    is_named = (sums > 0) | (2 * means > amounts)
    # A word that also names other rows is a category, such as the rating Average.
    is_named &= is_named[called[suspects]].sum() >= 0.8 * called[suspects].sum()
    is_last = np.array(suspects) == len(frame) - 1
    return frame.index[suspects][(called[suspects] & is_named) | (is_last & (2 * sums > amounts))]


def _stands_out(frame: pd.DataFrame) -> bool:
    """Whether the last row has an amount above all those near it. This spares reading the rest."""
    for _, column in frame.iloc[-50:, :20].items():
        for mark in _MARKS:
            found = np.abs(np.nan_to_num(numbers(column, mark)[0]))
            if found[-1] > 2 * found[:-1].max() > 0:
                return True
    return False


def _sums_up(column: pd.Series, mark: str, suspects: list[int]) -> np.ndarray:
    """For each suspect: whether it has an amount, and whether that is a sum, or else a mean."""
    found = numbers(column, mark)[0]
    own, found = found[suspects], np.where(np.isfinite(found), found, np.nan)
    found[suspects] = np.nan
    # Over all other rows, and over those since the suspect before.
    total, count, nonzero = (
        np.stack([np.full(len(own), running[-1]), np.diff(running[suspects], prepend=0)])
        for running in map(np.nancumsum, (found, found == found, np.abs(found) > 0))
    )
    varies = len(np.unique(found[found == found])) > 2
    enough = nonzero >= np.array([[3], [2]])
    with np.errstate(all="ignore"):
        is_sum = enough & (np.abs(total - own) <= 1e-3 * np.abs(own))
        is_mean = enough & (np.abs(total / count - own) <= 1e-3 * np.abs(own)) & varies
    return np.stack([np.isfinite(own), is_sum.any(0), is_mean.any(0)])
