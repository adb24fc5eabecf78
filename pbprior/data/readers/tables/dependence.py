"""Columns which suggest that the rows of a table are not independent."""

import re

import numpy as np
import pandas as pd

from pbprior.base.caveats import caveat
from pbprior.data.readers.tables import cells, dates

_UNIT = re.compile(
    r"(^|[^a-z])(u?u?id|patient|customer|client|speaker|subject|user|account|device|session|"
    r"participant|household|person|author)(id|no|number)?$"
)
_FEWEST_UNITS = 8


def warn(frame: pd.DataFrame, group_option: str | None) -> None:
    """With no `group_option`, groups have been named already."""
    for name, column in frame.items():
        first = column.iloc[:50].tolist()
        if first and all(map(dates.is_date, first)):
            if _dates_in_order(column):
                caveat(
                    f"The column {name} holds dates in order. If new data comes later in time, it "
                    "may differ, and the bound then does not apply. No option cures that."
                )
        elif group_option and (units := _repeated_units(str(name), column)):
            caveat(
                f"The column {name} looks like an identifier of {units:,} repeated units. If rows "
                f"that share it are related, the bound is false. Add {group_option} {name}."
            )


def _dates_in_order(column: pd.Series) -> bool:
    probe = column.iloc[:: max(1, len(column) // 2000)]
    readings = (pd.Series(dates.days(probe, order)[0]).dropna() for order in ("dmy", "mdy"))
    return any(
        days.nunique() > 2 and (days.is_monotonic_increasing or days.is_monotonic_decreasing)
        for days in readings
    )


def _repeated_units(name: str, column: pd.Series) -> int:
    """Their number, if the name suggests units or the rows of each value lie together."""
    is_named = _UNIT.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold())
    first = pd.factorize(column.iloc[:5000])[0]
    if not is_named and (np.diff(first) < 0).any():  # Spares counting a long column.
        return 0
    codes, distinct = pd.factorize(column)
    if not _FEWEST_UNITS <= len(distinct) <= 0.9 * len(column):
        return 0
    together = int((codes[1:] != codes[:-1]).sum()) == len(distinct) - 1
    fractions = any((cells.number(cell, "point") or 0) % 1 > 0 for cell in distinct[:20])
    return len(distinct) if (together and not fractions) or is_named else 0
