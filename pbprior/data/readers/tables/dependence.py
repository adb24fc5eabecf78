"""Columns which suggest that the rows of a table are not independent."""

import re

import pandas as pd

from pbprior.base.caveats import caveat
from pbprior.data.readers.tables import cells

_UNIT = re.compile(
    r"(^|[^a-z])(u?u?id|patient|customer|client|speaker|subject|user|account|device|session|"
    r"participant|household|person|author)(id|no|number)?$"
)
_DATE = re.compile(
    r"\d{4}[-/.]\d{1,2}([-/.]\d{1,2})?([ T].*)?|\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}( .*)?"
)
_FEWEST_UNITS = 8


def warn(frame: pd.DataFrame, group_option: str | None) -> None:
    """With no `group_option`, groups have been named already."""
    for name, column in frame.items():
        first = column.iloc[:50].tolist()
        if first and all(isinstance(cell, str) and _DATE.fullmatch(cell) for cell in first):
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
    readings = (
        pd.to_datetime(probe, errors="coerce", format="mixed", dayfirst=first, utc=True).dropna()
        for first in (False, True)
    )
    return any(
        dates.nunique() > 2 and (dates.is_monotonic_increasing or dates.is_monotonic_decreasing)
        for dates in readings
    )


def _repeated_units(name: str, column: pd.Series) -> int:
    """Their number, if the name suggests units or the rows of each value lie together."""
    codes, distinct = pd.factorize(column)
    if not _FEWEST_UNITS <= len(distinct) <= 0.9 * len(column):
        return 0
    together = int((codes[1:] != codes[:-1]).sum()) == len(distinct) - 1
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()
    fractions = any((cells.number(cell, "point") or 0) % 1 > 0 for cell in distinct[:20])
    return len(distinct) if (together and not fractions) or _UNIT.search(words) else 0
