"""What each column is. Only this module learns anything, and only from the slice set aside."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pbprior.base.notes import note
from pbprior.data.readers.tables import cells, dates, scaling, values
from pbprior.errors import require

MOST_CATEGORIES = 200
# Below this share of numbers, a column is text. Above it, any text in it is a mistake.
_NUMERIC_SHARE = 0.75
_LARGEST = 1e300

Column = dict[str, Any]
"""As in preprocessing.json, which docs/runs.md describes."""


def fit(
    frame: pd.DataFrame,
    leading: np.ndarray,
    decimal: str,
    categorical: Sequence[str] = (),
    date_order: str | None = None,
) -> list[Column]:
    """Sorted by name, so that the order of the file's columns does not matter."""
    seen, fitted = frame.iloc[leading], {}
    for name in sorted(frame.columns, key=cells.key):
        column = seen[name]
        present = [cell for cell in column.tolist() if not cells.is_missing(cell)]
        if name in categorical:
            fitted[name] = _categories(column, decimal, {})
        elif _mostly(list(map(dates.is_date, present))):
            order = date_order or dates.order_of(frame[name], None, is_new=False)
            fitted[name] = _scaled(column, dates.days(column, order)[0], {"date": order})
        elif _are_codes(present):
            fitted[name] = _categories(column, decimal, {"code": True})
        else:
            fitted[name] = _quantity(column, present, decimal) or _categories(column, decimal, {})
    if useless := [name for name, column in fitted.items() if column is None]:
        note(
            f"Left out, because in the {len(seen)} rows set aside for preprocessing they are empty "
            f"or never repeat a text: {', '.join(useless)}."
        )
    columns = [{"name": name, **column} for name, column in fitted.items() if column]
    require(len(columns) > 0, "No column is left to predict from. Add one, or ignore fewer.")
    return columns


def _mostly(flags: Sequence[bool]) -> bool:
    return sum(flags) > _NUMERIC_SHARE * len(flags)


def _are_codes(present: list[Any]) -> bool:
    """Whether the cells are digits with leading zeros, such as the postcode 02134."""
    texts = [cell for cell in present if isinstance(cell, str)]
    return all(map(str.isdigit, texts)) and any(re.fullmatch(r"0\d+", cell) for cell in texts)


def _quantity(column: pd.Series, present: list[Any], decimal: str) -> Column | None:
    found, is_text = values.numbers(column, decimal)
    units = set(map(cells.unit_of, column[is_text].tolist()))
    # Among plain numbers, a stray "3 kg" is a mistake and no unit.
    has_unit = len(units) == 1 and _mostly([bool(cells.unit_of(cell)) for cell in present])
    unit = units.pop() if has_unit else ""
    found = values.numbers(column, decimal, unit)[0] if unit else found
    if (~np.isnan(found)).sum() <= _NUMERIC_SHARE * len(present):
        return None
    more: Column = {"percent": True} if any("%" in str(cell) for cell in present) else {}
    return _scaled(column, found, more | ({"unit": unit} if unit else {}))


def _scaled(column: pd.Series, found: np.ndarray, more: Column) -> Column | None:
    require_finite(column, found)
    present = found[~np.isnan(found)]
    if len(present) == 0:
        return None
    flag = len(present) < len(found)
    return {"scaling": scaling.fit(present), "flag_missing": flag, **more}


def _categories(column: pd.Series, decimal: str, more: Column) -> Column | None:
    codes, names, _ = category_names(column, decimal, more)
    counts = Counter(names[code] for code in codes)
    # A text seen once may be an identifier. Like an unseen one, it gets no input of its own.
    common = sorted((-count, name) for name, count in counts.items() if count > 1)
    categories = sorted(name for _, name in common[:MOST_CATEGORIES])
    if not any(categories):
        return None
    if (lost := 1 - sum(counts[name] for name in categories) / len(column)) > 0.5:
        note(
            f"The column {column.name} is mostly lost: about {lost:.0%} of its values are too rare "
            "to be categories. If it holds amounts, write them as plain numbers."
        )
    return {"categories": categories, **more}


def category_names(
    series: pd.Series, decimal: str, column: Column
) -> tuple[np.ndarray, list[str], list[str]]:
    """Each row's place among the distinct cells, and for each of those its name and its text.

    A spreadsheet drops a code's leading zeros, so they do not count.
    """
    codes, distinct = pd.factorize(series, use_na_sentinel=False)
    names = ["" if cells.is_missing(c) else cells.name(c, decimal) for c in distinct.tolist()]
    if column.get("code"):
        names = [re.sub(r"^0+(?=\d)", "", name) for name in names]
    pairs = zip(distinct.tolist(), names, strict=True)
    return codes, names, [cell if isinstance(cell, str) else name for cell, name in pairs]


def require_finite(column: pd.Series, found: np.ndarray) -> None:
    rows = column.index[np.abs(found) > _LARGEST]
    require(
        len(rows) == 0,
        f"The column {column.name} has an infinite value in row {min(rows, default=0)}. "
        "Replace it with a number, or leave the cell empty.",
    )
