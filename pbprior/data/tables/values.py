"""What a whole column holds: its numbers, its decimal mark, or texts and dates."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pbprior.base.errors import PBPriorError, require
from pbprior.data import cells
from pbprior.data.tables import dates

TEXT = pd.StringDtype("pyarrow")
PROBED_ROWS = 5000
"""So many rows show a table's layout."""
MARKS = ("point", "comma")
_PLAIN = {"point": r"^-?\d+(\.\d+)?([eE][-+]?\d+)?$", "comma": r"^-?\d+(,\d+)?([eE][-+]?\d+)?$"}
_BLOCK = 20_000
# 1.250 and 1,250 are numbers under either mark.
_EITHER = r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}(?:[eE][-+]?\d+)?[^\d.,]*"


def numbers(column: pd.Series, decimal: str, unit: str = "") -> tuple[np.ndarray, np.ndarray]:
    """The values, with NaN where there is none, and which cells hold text.

    Plain numbers are converted at once, and each other distinct cell on its own.
    """
    values, plain = _plain_numbers(column, decimal)
    is_text = np.zeros(len(column), dtype=bool)
    if not plain.all():
        codes, distinct = pd.factorize(column[~plain], use_na_sentinel=False)
        parsed = [cells.number(cells.amount_in(cell, unit), decimal) for cell in distinct.tolist()]
        values[~plain] = np.array(parsed, dtype=float)[codes]
        is_text[~plain] = np.array([value is None for value in parsed])[codes]
    return values, is_text


def _plain_numbers(column: pd.Series, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The values of the cells that are plain numbers, and which cells those are."""
    if column.dtype.kind in "iuf":
        return column.to_numpy(float), np.ones(len(column), dtype=bool)
    if column.dtype == object:
        return np.full(len(column), np.nan), np.zeros(len(column), dtype=bool)
    texts = pa.array(column)
    if decimal == "point":
        with suppress(pa.ArrowInvalid):
            return np.array(pc.cast(texts, pa.float64())), np.ones(len(column), dtype=bool)
    plain = pc.match_substring_regex(texts, _PLAIN[decimal])
    texts = pc.if_else(plain, texts, "nan")
    texts = pc.replace_substring(texts, ",", ".") if decimal == "comma" else texts
    # Copied, since a column in one chunk would be a read-only view.
    return np.array(pc.cast(texts, pa.float64())).copy(), np.array(plain)


def decimal_mark(
    frame: pd.DataFrame, separator: str, usual: str | None = None, rest: pd.DataFrame | None = None
) -> str:
    """The file's mark, which describes its format and not S. `rest` has the unused columns.

    A new file follows `usual`, the training file's mark, wherever a cell could be two numbers.
    So no row changes how another is read.
    """
    proof, open_columns = _proof(frame)
    if open_columns and rest is not None:
        proof = _proof(rest)[0] | proof
    if len(proof) == 2:
        raise PBPriorError(
            f"The table has two decimal marks: {', and '.join(proof.values())}. Use one "
            "throughout, or choose with --data.decimal point or comma."
        )
    shown = next(iter(proof), None)
    has_changed = bool(usual and shown and shown != usual)
    if shown and shown == usual:
        return shown
    changed = f", and the training data had a decimal {usual}" if has_changed else ""
    for name in frame.columns if has_changed else open_columns:
        texts = _texts(frame[name])
        doubts = texts[texts.str.fullmatch(_EITHER)]
        if len(doubts) == 0:
            continue
        has_point = "." in doubts.iloc[0]
        if usual == "comma":
            is_clear = not (separator == "," and has_point)
        elif usual:
            is_clear = separator == "," or (has_point and separator != ";")
        else:
            # What writes the fraction 1.250 would write 950.000, and not 950.
            is_grouped = doubts.str.contains(r"\.\d\d0").any() and texts.str.isdigit().any()
            is_clear = shown == "comma" or ((shown or separator == ",") and not is_grouped)
        require(
            bool(is_clear) and not has_changed,
            f"{doubts.iloc[0]} in the column {name} could have a decimal mark or a thousands "
            f"separator{changed}. Say which is the decimal mark, with --data.decimal point or "
            "comma.",
        )
    return shown or usual or "point"


def telling(column: pd.Series, before: list[str]) -> list[str]:
    """The cells that `decimal_mark` goes by, in this part of a column and in those `before` it."""
    texts = _texts(column)
    doubt = texts[texts.str.fullmatch(_EITHER)].iloc[:1].tolist()
    by_marks: dict[tuple[bool, ...], str] = {}
    for cell in (*before, *doubt, *(() if before else _with_marks(column))):
        fits = tuple(cells.number(cells.amount_in(cell), mark) is not None for mark in MARKS)
        by_marks.setdefault(fits, cell)
    return [cell for fits, cell in by_marks.items() if any(fits)]


def _proof(frame: pd.DataFrame) -> tuple[dict[str, str], list[str]]:
    """For each mark a cell that fits it alone, and the columns whose marks leave it open."""
    proof: dict[str, str] = {}
    open_columns = []
    for name, column in frame.items():
        marked, own = _with_marks(column), {}
        for cell in reversed(marked):
            fits = [mark for mark in MARKS if cells.number(cell, mark) is not None]
            if len(fits) == 1:
                own[fits[0]] = f"{cell} in the column {name}"
        if marked and not own:
            open_columns.append(name)
        proof = own | proof
    return proof, open_columns


def _texts(column: pd.Series) -> pd.Series:
    if column.dtype == TEXT:
        return column
    return pd.Series([cell for cell in column.tolist() if isinstance(cell, str)], dtype=TEXT)


def _with_marks(column: pd.Series) -> list[str]:
    """Some amounts with a point or a comma. Another that disagrees is later refused as text."""
    if column.dtype.kind not in "OU":
        return []
    first = [cells.amount_in(cell) for cell in _texts(column.iloc[:_BLOCK]).unique()[:100]]
    numeric = sum(any(cells.number(cell, mark) is not None for mark in MARKS) for cell in first)
    if 2 * numeric <= len(first):
        return []
    column = _texts(column)
    blocks = (column.iloc[start : start + _BLOCK] for start in range(0, len(column), _BLOCK))
    marked = (b[b.str.contains("[.,]")].tolist() for b in blocks if not b.str.isdigit().all())
    found: list[str] = next(filter(None, marked), [])
    return list(map(cells.amount_in, found[:: 1 + len(found) // 300]))


# Quick looks at any column, also one that is no input and has not been cleaned.


def spread(rows: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
    """At most PROBED_ROWS rows, from all over the table."""
    return rows.iloc[:: 1 + len(rows) // PROBED_ROWS]


def cleaned(column: pd.Series) -> pd.Series:
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"
    if is_plain or column.dtype == TEXT:
        return column
    return column.astype(object).map(cells.from_value).astype(object)


def any_numbers(column: pd.Series) -> np.ndarray:
    """The values under whichever decimal mark fits, with NaN for a text."""
    column = cleaned(column)
    found, is_text = numbers(column, "point")
    return numbers(column, "comma")[0] if is_text.any() else found


def has_fractions(column: pd.Series) -> bool:
    return bool((any_numbers(column) % 1 > 0).any())


def are_dates(column: pd.Series) -> bool:
    present = [cell for cell in cleaned(column.iloc[:50]) if not cells.is_missing(cell)]
    return sum(map(dates.is_date, present)) > 0.75 * len(present)


def are_texts(column: pd.Series) -> bool:
    return bool(np.isnan(any_numbers(column.iloc[:20])).all())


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
