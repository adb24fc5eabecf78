"""Dates in any spelling, as days since 1970."""

import re
import warnings

import numpy as np
import pandas as pd

from pbprior.base.errors import PBPriorError, require
from pbprior.data import cells

_TIME = r"(?:(?:,? |T)\d\d?:\d\d.*)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# Either of the first two numbers may be the day. 1.2.10 is more likely a version.
_YEAR_LAST = re.compile(rf"(\d\d?)([-/]|\.(?=\d\d|\d\.\d{{4}}))(\d\d?)\2(\d{{4}}|\d\d)({_TIME})")
_UNMISTAKABLE = re.compile(
    rf"(?:[12]\d{{3}}(?:[-/.]\d\d?[-/.]\d\d?|-(?:0\d|1[012]))|9999-\d\d-\d\d|(?:[a-z]+, )?"
    rf"(?:\d\d?\.?[- ]{_MONTH}[- ](?:\d\d)?\d\d|{_MONTH}(?: \d\d?,)?[- ]\d{{4}})){_TIME}",
    re.IGNORECASE,
)


def is_date(cell: object) -> bool:
    return isinstance(cell, str) and bool(_UNMISTAKABLE.fullmatch(cell) or _year_last(cell))


def _year_last(cell: object) -> re.Match[str] | None:
    """The groups of a date like 01/02/2024: two numbers around a sign, the year and the time."""
    found = _YEAR_LAST.fullmatch(cell) if isinstance(cell, str) else None
    if found is None:
        return None
    low, high = sorted((int(found[1]), int(found[3])))
    return found if 1 <= low <= 12 and high <= 31 else None


def order_of(
    column: pd.Series, *, declared: str | None, is_new: bool = False, usual: str | None = None
) -> str | None:
    """dmy or mdy. Like the decimal mark, it is a fact of the file's format, and not of S.

    A new file follows `usual`, the training file's order, wherever a date could be two days.
    So no row changes how another is read.
    """
    found = list(filter(None, map(_year_last, column.unique().tolist())))
    proof = {order: date[0] for date in reversed(found) if (order := _shown_order(date))}
    doubt = next((d for d in found if not _shown_order(d) and int(d[1]) != int(d[3])), None)
    require(
        len(proof) < 2,
        f"The column {column.name} has both {' and '.join(proof.values())}. Write the day and the "
        "month in one order, or name the column in --data.categorical.",
    )
    shown = next(iter(proof), None)
    if declared:
        require(
            shown in (None, declared),
            f"data.date_order is {declared}, and the column {column.name} has "
            f"{proof.get(shown or '')}. Write every date with the day and the month in that order.",
        )
        return declared
    if not is_new and _may_be_year_first(found):
        raise PBPriorError(
            f"{found[0][0]} in the column {column.name} may have the year first. Write years with "
            "four digits, or if the year is last, add --data.date_order dmy or mdy."
        )
    if doubt is None or (shown and (shown == usual or not is_new)):
        return shown or usual
    # Few who write 01.02.2024 put the month first, whatever the training file did.
    unsettled = ", and the training data does not settle it" if is_new else ""
    require(
        usual is not None and shown is None and (doubt[2], usual) != (".", "mdy"),
        f"{doubt[0]} in the column {column.name} could have the day or the month first"
        f"{unsettled}. Say which, with --data.date_order dmy or mdy.",
    )
    return usual


def telling(column: pd.Series, before: list[str]) -> list[str]:
    """The cells that `order_of` goes by, in this part of a new column and in those `before` it."""
    by_order: dict[str | None, str] = {}
    for date in filter(None, map(_year_last, [*before, *column.unique().tolist()])):
        if int(date[1]) != int(date[3]):
            by_order.setdefault(_shown_order(date), date[0])
    return list(by_order.values())


def _shown_order(date: re.Match[str]) -> str | None:
    return "dmy" if int(date[1]) > 12 else "mdy" if int(date[3]) > 12 else None


def _may_be_year_first(found: list[re.Match[str]]) -> bool:
    """In 24/01/03, 24/01/17 and 24/01/29, the number that varies less is probably the year."""
    if not found or not all(int(d[3]) <= 12 and 1 <= int(d[4]) <= 31 for d in found):
        return False
    return len({date[1] for date in found}) < len({date[4] for date in found})


def days(column: pd.Series, order: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The values, with NaN where there is none, and which cells hold something else."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    written = distinct.tolist()
    texts = pd.Series([_year_first(cell, order) for cell in written], dtype=object)
    values = np.full(len(texts), np.nan)
    for form in ("ISO8601", "mixed"):  # "mixed" is slow, so it gets only the cells that remain.
        rest = np.isnan(values) & texts.notna().to_numpy()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = pd.to_datetime(texts[rest], format=form, utc=True, errors="coerce")
        seconds = found.dt.tz_localize(None).to_numpy("datetime64[s]")
        values[rest] = (seconds - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    is_text = np.isnan(values) & ~np.array([cells.is_missing(cell) for cell in written], bool)
    return values[codes], is_text[codes]


def _year_first(cell: object, order: str | None) -> object:
    """The date in a spelling that pandas cannot misread, or None if it is no date."""
    if not (found := _year_last(cell)):
        return cell if is_date(cell) else None
    first, _, second, year, time = found.groups()
    order = _shown_order(found) or order
    if order is None and int(first) != int(second):
        return None
    day, month = (first, second) if order == "dmy" else (second, first)
    century = "" if len(year) == 4 else "20" if int(year) < 69 else "19"
    return f"{century}{year}-{month:0>2}-{day:0>2}{time}"
