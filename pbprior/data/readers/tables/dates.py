"""Dates in any spelling, as days since 1970."""

import re
import warnings

import numpy as np
import pandas as pd

from pbprior.base.notes import caveat
from pbprior.data.readers.tables import cells
from pbprior.errors import require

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
    found = _YEAR_LAST.fullmatch(cell) if isinstance(cell, str) else None
    low, high = sorted((int(found[1]), int(found[3]))) if found else (0, 0)
    return found if 1 <= low <= 12 and high <= 31 else None


def order_of(column: pd.Series, usual: str | None, is_new: bool = True) -> str | None:
    """dmy or mdy. Like the decimal mark, it is a fact of the file's format, and not of S.

    `usual` is the order of the training file, if this is a new one.
    """
    proof: dict[str, str] = {}
    doubt = None
    for found in filter(None, map(_year_last, column.unique().tolist())):
        first, second = int(found[1]), int(found[3])
        if first > 12 or second > 12:
            proof.setdefault("mdy" if second > 12 else "dmy", found[0])
        elif first != second:
            doubt = doubt or found
    require(
        len(proof) < 2,
        f"The column {column.name} has both {' and '.join(proof.values())}. Write the day and the "
        "month in one order, or name the column in --data.categorical.",
    )
    if proof or doubt is None:
        return next(iter(proof), usual)
    if doubt[2] == ".":  # Nearly everyone who writes 01.02.2024 puts the day first.
        usual = None if usual == "mdy" else "dmy"
    if usual is None:
        fault = f"{doubt[0]} in the column {column.name} could have the day or the month first."
        require(not is_new, f"{fault} Say which, with --data.date_order dmy or mdy.")
        caveat(f"{fault} It is read with the month first. Otherwise add --data.date_order dmy.")
    return usual or "mdy"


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
    if not (found := _year_last(cell)):
        return cell if is_date(cell) else None
    first, _, second, year, time = found.groups()
    day, month = (first, second) if order == "dmy" else (second, first)
    century = "" if len(year) == 4 else "20" if int(year) < 69 else "19"
    return f"{century}{year}-{month:0>2}-{day:0>2}{time}"
