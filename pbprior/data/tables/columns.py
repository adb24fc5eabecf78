"""What each column is. Only this module learns anything, and only from the slice set aside."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from pbprior.base.errors import PBPriorError, note, require
from pbprior.data import cells
from pbprior.data.tables import dates, values

MOST_CATEGORIES = 200
# Below this share of numbers, a column is text.
_NUMERIC_SHARE = 0.75
_VAST = 1e300
_PROBES = 1000

Column = dict[str, Any]
"""As in preprocessing.json, which docs/runs.md describes."""


def fit(
    frame: pd.DataFrame,
    leading: np.ndarray,
    decimal: str,
    categorical: Sequence[str] = (),
    date_order: str | None = None,
) -> list[Column]:
    """The columns' entries, learned from the rows at the positions `leading`.

    They are sorted by name, so that the order of the file's columns does not matter.
    """
    seen = frame.iloc[leading]
    fitted = {
        name: _categories(seen[name], decimal, {})
        if name in categorical
        else _fitted(seen[name], frame[name], decimal, date_order)
        for name in sorted(frame.columns, key=cells.key)
    }
    if useless := [name for name, column in fitted.items() if column is None]:
        note(
            f"Left out, because in the {len(seen)} rows set aside for preprocessing they are empty "
            f"or never repeat a text: {', '.join(useless)}."
        )
    columns = [{"name": name, **column} for name, column in fitted.items() if column]
    require(len(columns) > 0, "No column is left to predict from. Add one, or ignore fewer.")
    return columns


def _fitted(
    seen: pd.Series, whole: pd.Series, decimal: str, date_order: str | None
) -> Column | None:
    """One column's entry, or None if it is useless. `seen` has the rows that are set aside.

    The `whole` column only decides whether the table is refused, which so does not depend on the
    split seed, and settles the format: whether the day comes first, and whether texts occur.
    """
    usual = _kind(whole.iloc[:: 1 + len(whole) // _PROBES], decimal)
    if "date" in usual:
        date_order = usual["date"] = dates.order_of(whole, declared=date_order)
    is_text = None if "categories" in usual else _accepted_text(whole, usual, decimal)
    kind = _kind(seen, decimal)
    if "categories" in kind:
        return _categories(seen, decimal, kind)
    if "date" in kind:
        kind["date"] = date_order
    if is_text is None or kind != usual:
        is_text = numbers_in(whole, kind, decimal)[1]
    return _amounts(seen, kind, decimal, texts=whole[is_text])


def _are_codes(present: list[Any]) -> bool:
    """Whether the cells are digits with leading zeros, such as the postcode 02134."""
    texts = [cell for cell in present if isinstance(cell, str)]
    return all(map(str.isdigit, texts)) and any(re.fullmatch(r"0\d+", cell) for cell in texts)


def _kind(column: pd.Series, decimal: str) -> Column:
    """A column's entry, without what is learned from its values."""
    if column.dtype.kind in "iuf":
        return {}
    present = [cell for cell in column.tolist() if not cells.is_missing(cell)]
    if _are_codes(present):
        return {"categories": [], "code": True}
    kind: Column = {"percent": True} if any("%" in str(cell) for cell in present) else {}
    enough = _NUMERIC_SHARE * len(present)
    if _count_numbers(column, decimal) > enough:
        return kind  # Among plain numbers, a stray "3 kg" is a mistake and no unit.
    if sum(map(dates.is_date, present)) > enough:
        return {"date": None}
    units = Counter(map(cells.unit_of, present))
    unit = max(units, key=units.__getitem__, default="")
    if min(units[unit], _count_numbers(column, decimal, unit)) > enough:
        return kind | {"unit": unit}
    return {"categories": []}


def _count_numbers(column: pd.Series, decimal: str, unit: str = "") -> int:
    return int((~np.isnan(values.numbers(column, decimal, unit)[0])).sum())


def _accepted_text(column: pd.Series, kind: Column, decimal: str) -> np.ndarray:
    """Which cells hold text. Among numbers that is a mistake, unless all are codes (PC 17599)."""
    found, is_text = numbers_in(column, kind, decimal)
    texts = list(map(str, column[is_text].unique())) if is_text.any() else []
    codes = [
        text
        for text in texts
        if re.search(r"\d", text)
        and re.search(r"[^\W\d]|\d[-/]\d", text)
        and not cells.unit_of(text).islower()
        and (text.isupper() or len(texts) > 2)
    ]
    if texts and ("date" in kind or 2 * len(codes) <= len(texts) or (found % 1 > 0).any()):
        checked_numbers(column, kind, decimal)
    return is_text


def _amounts(seen: pd.Series, kind: Column, decimal: str, texts: pd.Series) -> Column | None:
    """The mark `text` changes no input: it only spares such cells in new rows a refusal."""
    found = numbers_in(seen, kind, decimal)[0]
    present = found[~np.isnan(found)]
    if len(present) == 0:
        return None
    if len(texts):
        note(
            f"The column {seen.name} is read as {_holds(kind)}. Its {len(texts):,} other cells, "
            f"such as {texts.iloc[0]!r}, count as missing, in new rows too."
        )
        kind = kind if "date" in kind else kind | {"text": True}
    return {
        "scaling": fit_scaling(present),
        "flag_missing": len(present) < len(found),
        **kind,
    }


def numbers_in(series: pd.Series, column: Column, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, with NaN where there is none, and which cells hold something else."""
    if "date" in column:
        return dates.days(series, column["date"])
    found, is_text = values.numbers(series, decimal, column.get("unit", ""))
    is_vast = np.abs(found) > _VAST
    return np.where(is_vast, np.nan, found), is_text | is_vast


def checked_numbers(series: pd.Series, column: Column, decimal: str) -> np.ndarray:
    """The values. A text among them is refused, unless the run accepted texts in this column."""
    found, is_text = numbers_in(series, column, decimal)
    if column.get("text") or not is_text.any():
        return found
    if "date" in column:  # "never" and 0000-00-00 are gaps.
        is_text[is_text] = [bool(re.search("[1-9]", str(cell))) for cell in series[is_text]]
    if not is_text.any():
        return found
    row, cell = next(series[is_text].items())
    require(
        "date" in column or cells.number(cell, decimal) is None,
        f"The column {series.name} has an infinite value in row {row}. Replace it with a "
        "number, or leave the cell empty.",
    )
    mark = "" if "date" in column else "check --data.decimal, "
    raise PBPriorError(
        f"The column {series.name} holds {_holds(column)}, but row {row} has {cell!r}. Mend or "
        f"empty that cell, {mark}or in fit name the column in --data.categorical or --data.ignore."
    )


def _holds(column: Column) -> str:
    return "dates" if "date" in column else f"numbers {column.get('unit', '')}".strip()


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
    return more | {"categories": categories, "any_case": True}


def respellable(column: Column) -> dict[str, str]:
    """By their `_typed` key, the categories that KÖLN or Köln. stand for beyond doubt."""
    keys = {name: _typed(name) for name in column["categories"]} if column.get("any_case") else {}
    counts = Counter(keys.values())
    known = {key: name for name, key in keys.items() if key and counts[key] == 1}
    is_truth = known.keys() == {"false", "true"}  # Databases write those as 0 and 1.
    return known | ({"0": "false", "1": "true"} if is_truth else {})


def _typed(name: str) -> str:
    return normalize("NFKC", name).casefold().removesuffix(".")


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
    written = [
        c if isinstance(c, str) else n for c, n in zip(distinct.tolist(), names, strict=True)
    ]
    if known := respellable(column):
        names = [known.get(_typed(name), name) for name in names]
    return codes, names, written


def fit_scaling(present: np.ndarray) -> dict[str, float]:
    """`present` holds at least one number, and no NaN."""
    centre = float(np.median(present))
    width = float(np.abs(present - centre).mean()) or 1.0
    tamed = np.arcsinh((present - centre) / width)
    mean, std = float(tamed.mean()), float(tamed.std()) or 1.0
    return {"centre": centre, "width": width, "mean": mean, "std": std}


def scaled(found: np.ndarray, centre: float, width: float, mean: float, std: float) -> np.ndarray:
    """The asinh tames heavy tails. A NaN becomes the median."""
    tamed = np.arcsinh((found - centre) / width)
    tamed[np.isnan(tamed)] = 0
    return ((tamed - mean) / std).clip(-cells.LARGEST, cells.LARGEST)
