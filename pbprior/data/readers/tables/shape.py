"""Where a table's header is, which columns count, and how large it may be."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pbprior.base.caveats import caveat
from pbprior.data.readers.tables.cells import key
from pbprior.errors import require

MOST_BYTES, MOST_CELLS, MOST_COLUMNS = 2**30, 100_000_000, 10_000
HEADER_SEARCH = 50
_TOTAL = re.compile(r"(?:grand )?(?:totals?|sum|summe)\b[:. ]*(.*)", re.IGNORECASE)

Rows = list[tuple[int, list[Any]]]
"""Each with the line that a person would see."""


@dataclass(frozen=True)
class Request:
    """
    Attributes:
        expected: Column names by which the header is found.
        first_reader: Read the file as version 0.1 did, for a run that it stored.
    """

    expected: Sequence[str] = ()
    encoding: str | None = None
    sheet: str | None = None
    first_reader: bool = False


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


def require_no_total(name: object, frame: pd.DataFrame) -> None:
    """A last row that begins "Total loss" is an example, unless it also has gaps."""
    if len(frame) > 1 and (total := _TOTAL.fullmatch(last := str(frame.iat[-1, 0]))):
        has_gaps = any(cell == "" for cell in frame.iloc[-1])
        require(
            (frame.iloc[:, 0] == last).sum() > 1 or (bool(total[1]) and not has_gaps),
            f"{name}, line {frame.index[-1]} ({last}) looks like a total. Remove that line.",
        )


def named(name: object, frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """A column with no name is a saved row index, which in a sorted file gives the label away."""
    kept = [i for i, n in enumerate(names) if not re.fullmatch(r"|Unnamed: \d+|__index_.*__", n)]
    if any(frame[i].ne("").any() for i in set(frame.columns) - set(kept)):
        caveat(f"{name} has a column with no name. It is left out.")
    repeated = [column for column, n in Counter(key(names[i]) for i in kept).items() if n > 1]
    require(not repeated, f"{name} has several columns named {', '.join(repeated)}. Rename them.")
    return frame[kept].set_axis([names[i] for i in kept], axis=1)
