"""Columns which suggest that the rows of a table are not independent."""

import re

import numpy as np
import pandas as pd

from pbprior.base.notes import caveat
from pbprior.data.readers.tables import cells, dates

_UNIT = re.compile(
    r"(^|[^a-z]|(?-i:(?<=[a-z])(?=[A-Z])))(u?u?id|patient|customer|client|speaker|subject|user|"
    r"account|device|session|participant|household|person|author)(id|no|number)?$",
    re.IGNORECASE,
)
_FEWEST_UNITS = 8


def warn(frame: pd.DataFrame, group_option: str | None) -> None:
    """With no `group_option`, groups have been named already."""
    for name, column in (pair for pair in frame.items() if is_suspect(*pair)):
        if _are_dates(column):
            if _dates_in_order(column):
                caveat(
                    f"The column {name} holds dates in order. If new data comes later in time, it "
                    "may differ, and the bound then does not apply. No option cures that."
                )
        elif group_option and (units := _repeated_units(name, column)):
            caveat(
                f"The column {name} looks like an identifier of {units:,} repeated units. If rows "
                f"that share it are related, the bound is false. Add {group_option} {name}."
            )


def is_suspect(name: str, column: pd.Series) -> bool:
    """Whether a column may link rows. Only its first rows are read, to save time."""
    if len(top := column.iloc[:500]) == 0 or not all(map(pd.api.types.is_scalar, top.iloc[:20])):
        return False
    steps = np.diff(pd.factorize(top.map(str) if top.dtype == object else top)[0])
    return ((steps >= 0).all() and 0 in steps) or bool(_UNIT.search(name)) or _are_dates(top)


def _are_dates(column: pd.Series) -> bool:
    return all(dates.is_date(cells.from_value(cell)) for cell in column.iloc[:50])


def _dates_in_order(column: pd.Series) -> bool:
    probe = column.iloc[:: max(1, len(column) // 2000)].astype(object).map(cells.from_value)
    readings = (pd.Series(dates.days(probe, order)[0]).dropna() for order in ("dmy", "mdy"))
    return any(
        days.nunique() > 2 and (days.is_monotonic_increasing or days.is_monotonic_decreasing)
        for days in readings
    )


def _repeated_units(name: str, column: pd.Series) -> int:
    """The number of units, if the name suggests them or the rows of each value lie together."""
    codes, distinct = pd.factorize(column.map(str) if column.dtype == object else column)
    if not _FEWEST_UNITS <= len(distinct) <= 0.9 * len(column):
        return 0
    together = int((codes[1:] != codes[:-1]).sum()) == len(distinct) - 1
    fractions = any((cells.number(str(cell), "point") or 0) % 1 > 0 for cell in distinct[:20])
    return len(distinct) if (together and not fractions) or _UNIT.search(name) else 0
