"""A whole column as numbers or names. Plain numbers are converted at once, the rest one by one."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pbprior.data.readers.tables import cells

_PLAIN = {"point": r"^-?\d+(\.\d+)?([eE][-+]?\d+)?$", "comma": r"^-?\d+(,\d+)?([eE][-+]?\d+)?$"}
_BLOCK = 20_000

Converted = Mapping[str, np.ndarray]
"""The columns of text whose every cell is a plain number, if the decimal mark is a point."""


def names(column: pd.Series, decimal: str, keep_missing: bool) -> tuple[np.ndarray, list[str]]:
    """Each cell's place in a list of names. Unless it is kept, a word such as None becomes ""."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return codes, [
        cells.name(cell, decimal) if keep_missing or not cells.is_missing(cell) else ""
        for cell in distinct.tolist()
    ]


def counts(codes: np.ndarray, names: list[str]) -> Counter[str]:
    """Two spellings, such as 1 and 1.0, may have one name."""
    found: Counter[str] = Counter()
    for name, count in zip(names, np.bincount(codes).tolist(), strict=True):
        found[name] += count
    return found


def numbers(column: pd.Series, decimal: str, unit: str = "") -> tuple[np.ndarray, np.ndarray]:
    """The values, with NaN where there is none, and which cells hold text."""
    values, plain = _plain_numbers(column, decimal)
    is_text = np.zeros(len(column), dtype=bool)
    if not plain.all():
        codes, distinct = pd.factorize(column[~plain], use_na_sentinel=False)
        parsed = [cells.number(cells.without(unit, cell), decimal) for cell in distinct.tolist()]
        values[~plain] = np.array(parsed, dtype=float)[codes]
        is_text[~plain] = np.array([value is None for value in parsed])[codes]
    return values, is_text


def converted(frame: pd.DataFrame) -> Converted:
    """Converting is slow, and both the decimal mark and the inputs need it."""
    found = (
        (name, *_plain_numbers(column, "point"))
        for name, column in frame.items()
        if column.dtype != float and _plain_numbers(column.iloc[:100], "point")[1].all()
    )
    return {name: values for name, values, plain in found if plain.all()}


def _plain_numbers(column: pd.Series, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The values of the cells that are plain numbers, and which cells those are."""
    if column.dtype == float:
        return column.to_numpy(), np.ones(len(column), dtype=bool)
    if column.dtype == object:
        return np.full(len(column), np.nan), np.zeros(len(column), dtype=bool)
    texts = pa.array(column)
    if decimal == "point":
        try:
            return np.array(pc.cast(texts, pa.float64())), np.ones(len(column), dtype=bool)
        except pa.ArrowInvalid:
            pass
    plain = pc.match_substring_regex(texts, _PLAIN[decimal])
    texts = pc.if_else(plain, texts, "nan")
    texts = pc.replace_substring(texts, ",", ".") if decimal == "comma" else texts
    return np.array(pc.cast(texts, pa.float64())), np.array(plain)


def decimal_mark(
    frame: pd.DataFrame,
    skipped: Sequence[str],
    separator: str,
    usual: str = "point",
    converted: Container[str] = (),
) -> str:
    texts = (
        (name, cell)
        for name, column in frame.items()
        if name not in skipped and column.dtype != float and _mostly_numbers(column)
        for cell in _telling_cells(column, name in converted)
    )
    return cells.decimal_mark(texts, separator, usual)


def _telling_cells(column: pd.Series, all_plain: bool) -> Iterator[str]:
    """Plain numbers with one mark cannot speak for the other, so their first proof is enough."""
    for decimal, mark, other in (("point", ".", "comma"), ("comma", ",", "point")):
        plain = (
            np.ones(len(column), dtype=bool) if all_plain else _plain_numbers(column, decimal)[1]
        )
        if plain.any():
            found = column if plain.all() else column[plain]
            for cell in _containing(found, mark):
                yield cell
                if cells.number(cell, other) is None:
                    break
        column = column[~plain]
    yield from (cells.amount_in(cell) for cell in column.unique() if isinstance(cell, str))


def _containing(column: pd.Series, mark: str) -> Iterator[str]:
    """A block at a time, since the first such cell is usually enough."""
    for start in range(0, len(column), _BLOCK):
        block = column.iloc[start : start + _BLOCK]
        yield from block[block.str.contains(mark, regex=False)]


def _mostly_numbers(column: pd.Series) -> bool:
    first = [cells.amount_in(cell) for cell in column.iloc[:_BLOCK].unique()[:100]]
    marks = ("point", "comma")
    return sum(any(cells.number(c, m) is not None for m in marks) for c in first) > len(first) / 2
