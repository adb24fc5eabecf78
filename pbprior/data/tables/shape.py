"""Where a table's header is, which columns count, and how large it may be."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import pandas as pd

from pbprior.base.errors import note, require
from pbprior.data.tables import dates, totals
from pbprior.data.tables.cells import amount_in, is_missing, key, number
from pbprior.data.tables.values import TEXT

MOST_BYTES, MOST_CELLS, MOST_COLUMNS = 2**30, 100_000_000, 10_000
HEADER_SEARCH = 50
INDEX = "_index"

Rows = list[tuple[int, list[Any]]]
"""Each row's line number in the file, and its cells."""


@dataclass(frozen=True)
class Request:
    """
    Attributes:
        expected: Column names by which the header is found.
        first_reader: Read the file by the rules of format 1, for a run of that format.
        only: No other column is used. One that is not used is left as it was parsed, or unread.
        earlier: Keep the rows that a run before format 4 kept, and accept what it accepted.
        keeps_gaps: A row of empty cells between others is an input, and gets its answer.
    """

    expected: Sequence[str] = ()
    encoding: str | None = None
    sheet: str | None = None
    first_reader: bool = False
    only: bool = False
    ignored: Sequence[str] = ()
    earlier: bool = False
    keeps_gaps: bool = False

    def uses(self, names: Sequence[Any]) -> list[bool]:
        expected, ignored = set(map(key, self.expected)), set(map(key, self.ignored))
        keys = (key(str(name)) for name in names)
        return [name in expected or not (self.only or name in ignored) for name in keys]


def require_size(name: object, rows: int, columns: int) -> None:
    require(
        columns <= MOST_COLUMNS and rows * columns <= MOST_CELLS,
        f"{name} has about {rows:,} rows and {columns:,} columns. The limits are "
        f"{MOST_COLUMNS:,} columns and {MOST_CELLS:,} cells. Use a random part of it.",
    )


def filled(row: list[Any]) -> int:
    return len(row) - row.count("")


def trimmed(row: list[Any]) -> list[Any]:
    return row[: max((number for number, cell in enumerate(row, 1) if cell != ""), default=0)]


def header_in(rows: Rows, request: Request) -> tuple[int, int]:
    """How many expected names the likeliest header has, and where it is in `rows`."""
    keys, top = {key(name) for name in request.expected}, [row for _, row in rows[:HEADER_SEARCH]]
    matches = [len(keys & {key(str(cell)) for cell in row}) for row in top]
    most = max(matches, default=0)
    widths = {place: filled(row) for place, row in enumerate(top) if matches[place] == most}
    widest = max(widths.values(), default=0)
    # A title is narrow. A header may lack a name or two, as above a saved row index.
    least = widest if request.first_reader else max(widest / 2 + 0.5, widest - 2)
    return most, next((place for place, width in widths.items() if width >= least), 0)


def header(name: str, rows: Rows, request: Request) -> tuple[int, list[str]]:
    """The header's line number, and its column names."""
    require(len(rows) > 0, f"{name} is empty. Give a table with a header and rows.")
    matches, place = header_in(rows, request)
    line, names = rows[place]
    below = [row for _, row in rows[place + 1 : place + HEADER_SEARCH]]
    for above, row in rows[:place] if matches and not request.earlier else ():
        require(
            not _is_example(row, below, filled(names)),
            f"{name} has its header on line {line}, and line {above} looks like a row of data. "
            "Move the header to the top, or remove the lines above it.",
        )
    if any(filled(row) >= filled(names) > 1 for _, row in rows[:place]):
        note(f"The header of {name} is on line {line}. The titles above it are left out.")
    return line, list(map(str, trimmed(names)))


def _is_example(row: list[Any], below: list[list[Any]], width: int) -> bool:
    """A title has few values, and no word that recurs in its column."""
    cells = {place: cell for place, cell in enumerate(row) if not is_missing(cell)}
    words = {place: cell for place, cell in cells.items() if not _is_value(cell)}
    recurs = any(other[place : place + 1] == [words[place]] for other in below for place in words)
    return 2 * len(cells) > width and (recurs or 2 * (len(cells) - len(words)) > width)


def _is_value(cell: Any) -> bool:
    marks = ("point", "comma")
    return any(number(amount_in(cell), mark) is not None for mark in marks) or dates.is_date(cell)


def examples(name: str, frame: pd.DataFrame, names: list[str], request: Request) -> pd.DataFrame:
    """Without empty rows, rows of totals, and the header again where files were joined."""
    empty, same = _equal_to(frame, [""] * len(names)), _equal_to(frame, names)
    if request.keeps_gaps and len(empty) < len(frame):
        is_below = empty > frame.index.difference(empty).max()
        if len(gaps := empty[~is_below]):
            note(f"{len(gaps):,} empty rows of {name} get an answer too, from line {gaps[0]}.")
        empty = empty[is_below]
    if len(empty):
        note(f"Left out: {len(empty):,} empty rows of {name}, from line {empty[0]}.")
        frame = frame.drop(empty)
    # Under the header 0,1 the row 0,1 is an example, and so it is if its words are in other rows.
    words = [(i, word) for i, word in enumerate(names) if len(same) and not word.isdigit()]
    if 2 * sum((frame[i] == word).sum() == len(same) for i, word in words) > len(words):
        note(f"Left out: {len(same):,} copies of {name}'s header, from line {same[0]}.")
        frame = frame.drop(same)
    # New rows each get an answer, or those below would shift.
    if not (request.earlier or request.keeps_gaps) and len(summed := totals.rows(frame)):
        note(f"Left out: {len(summed):,} rows of totals in {name}, from line {summed[0]}.")
        frame = frame.drop(summed)
    return frame


def _equal_to(frame: pd.DataFrame, row: list[str]) -> pd.Index:
    for place, cell in enumerate(row):
        frame = frame[frame[place].astype(TEXT) == cell] if len(frame) else frame
    return frame.index


def named(name: str, frame: pd.DataFrame, names: list[str], request: Request) -> pd.DataFrame:
    """A column with no name is a saved index. It is no input, but may hold dates or identifiers."""
    kept = [i for i, n in enumerate(names) if not re.fullmatch(r"|Unnamed: \d+|__index_.*__", n)]
    index = [i for i in sorted(set(frame.columns) - set(kept)) if frame[i].ne("").any()][:1]
    if index and not request.only:
        note(f"{name} has a column with no name. It is left out.")
    counts = Counter(key(names[i]) for i in kept)
    repeated = [n for n in compress(counts, request.uses(list(counts))) if counts[n] > 1]
    require(not repeated, f"{name} has several columns named {', '.join(repeated)}. Rename them.")
    return frame[kept + index].set_axis([names[i] for i in kept] + [INDEX] * len(index), axis=1)
