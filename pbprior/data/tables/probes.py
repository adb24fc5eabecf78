"""Quick looks at any column, also one that is no input and has not been cleaned."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from pbprior.data.tables import cells, dates, values

ROWS = 5000
"""So many rows show a table's layout."""


def words(name: str) -> str:
    """patientID and Patient_id are both "patient id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def spread(rows: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
    return rows.iloc[:: 1 + len(rows) // ROWS]


def cleaned(column: pd.Series) -> pd.Series:
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"
    if is_plain or column.dtype == values.TEXT:
        return column
    return column.astype(object).map(cells.from_value).astype(object)


def numbers(column: pd.Series) -> np.ndarray:
    """With NaN for a text."""
    found, is_text = values.numbers(column := cleaned(column), "point")
    return values.numbers(column, "comma")[0] if is_text.any() else found


def are_dates(column: pd.Series) -> bool:
    present = [cell for cell in cleaned(column.iloc[:50]) if not cells.is_missing(cell)]
    return sum(map(dates.is_date, present)) > 0.75 * len(present)


def are_texts(column: pd.Series) -> bool:
    return bool(np.isnan(numbers(column.iloc[:20])).all())


def codes(column: pd.Series) -> np.ndarray:
    """Each row's value by its number, in order of appearance. A missing one is −1."""
    with suppress(TypeError, NotImplementedError):  # Lists and dicts have no hash.
        found, distinct = pd.factorize(column)
        if column.dtype.kind in "iuf":
            return found
        is_known = ~pd.Series(distinct).astype(str).str.strip().str.casefold().isin(cells.MISSING)
        return np.append(np.where(is_known, is_known.cumsum() - 1, -1), -1)[found]
    return codes(column.map(str))


def are_distinct(column: pd.Series) -> bool:
    """A few clashes of random identifiers do not matter."""
    return len(np.unique(codes(column))) >= 0.98 * len(column)
