"""Text with a separator. The top rows tell its dialect and header, and pyarrow parses the rest."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pbprior.base.caveats import caveat
from pbprior.data.readers.tables import shape
from pbprior.data.readers.tables.cells import TEXT, clean
from pbprior.errors import PBPriorError, require

_SEPARATORS = "\t;|,"  # In a tie the comma loses, since it may be a decimal mark.
_TOP = 2**21


def read(name: str, text: str, request: shape.Request) -> tuple[pd.DataFrame, str]:
    """The cells, indexed by line, and the separator."""
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    separator = max(_SEPARATORS, key=lambda candidate: _agreement(text, candidate))
    text = _without_spaces_around_quotes(text, separator)
    found = _rows(name, text[:_TOP], separator, strict=False)
    top = list(islice((row for row in found if shape.filled(row[1])), shape.HEADER_SEARCH))
    require(len(top) > 0, f"{name} is empty. Give a table with a header and rows.")
    place = shape.header_in(top, request)[1]
    header_line, header = top[place][0], shape.trimmed(top[place][1])
    breaks = text.count("\n")
    shape.require_size(name, breaks, len(header))

    widths = Counter(len(row) for _, row in top[place:] if len(row) >= len(header))
    frame, odd = _parsed(name, text, separator, widths.most_common(1)[0][0], breaks)
    frame = frame.loc[header_line + 1 :]
    if len(frame.columns) > len(header):
        beyond = frame[frame.iloc[:, len(header) :].ne("").any(axis=1)]
        odd += [(line, list(row)) for line, *row in beyond.iloc[:1].itertuples()]
        frame = frame.iloc[:, : len(header)]
    if fitting := _fitting(name, sorted(odd), header, header_line):
        more = pd.DataFrame(list(fitting.values()), list(fitting), dtype=TEXT)
        frame = pd.concat([frame, more]).sort_index()
    # Empty rows, and the header again where files were joined.
    frame = _without(_without(frame, [""] * len(header)), header)
    shape.require_no_total(name, frame)
    return shape.named(name, frame, header), separator


def _agreement(text: str, separator: str) -> int:
    """How many of the first rows share a width above 1."""
    rows = _reader(text[:120_000], separator, strict=False)
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _without_spaces_around_quotes(text: str, separator: str) -> str:
    if '"' not in text or ('" ' not in text and ' "' not in text):
        return text
    cell = rf'(?<![^{separator}\n]) *("[^"]*(?:""[^"]*)*") *(?![^{separator}\n])'
    return re.sub(cell, r"\1", text)


def _reader(text: str, separator: str, strict: bool) -> Any:
    return csv.reader(io.StringIO(text), delimiter=separator, strict=strict)


def _rows(
    name: str, text: str, separator: str, strict: bool = True, first: int = 1
) -> Iterator[tuple[int, list[str]]]:
    rows, line = _reader(text, separator, strict), first
    try:
        for row in rows:
            yield line, list(map(clean, row))
            line = first + rows.line_num
    except csv.Error as error:
        raise PBPriorError(f"{name}, line {line}: {error}. Check its quotation marks.") from error


def _parsed(
    name: str, text: str, separator: str, width: int, breaks: int
) -> tuple[pd.DataFrame, shape.Rows]:
    """The rows of this width, and the others."""
    odd: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text.encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=2**24, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowException as error:
        raise PBPriorError(f"Cannot read {name} ({error}). Check its quotation marks.") from error
    lines = np.arange(1, len(table) + len(odd) + 1)
    if len(lines) != breaks + (not text.endswith("\n")):
        # A cell spans lines. If that is a quote left open, only a strict reader says so.
        lines = np.array([line for line, _ in _rows(name, text, separator)])
    columns = {n: TEXT.__from_arrow__(_cleaned(column)) for n, column in enumerate(table.columns)}
    others = [row for n, t in odd.items() for row in _rows(name, t, separator, first=lines[n])]
    return pd.DataFrame(columns, np.delete(lines, list(odd))), others


def _cleaned(column: pa.ChunkedArray) -> pa.ChunkedArray:
    letters = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in column.chunks)
    if all(len(part) == 0 or 32 < part.min() <= part.max() < 127 for part in letters):
        return column  # Printable ASCII with no space, as numbers are.
    column = pc.ascii_trim(column, " ")
    plain = pc.and_not(pc.ascii_is_printable(column), pc.match_substring(column, "  "))
    odd = pc.unique(column.filter(pc.invert(plain)))
    if len(odd) == 0:
        return column
    cleaned = pa.array([clean(cell) for cell in odd.to_pylist()], column.type)
    return pc.coalesce(cleaned.take(pc.index_in(column, odd)), column)


def _fitting(name: str, odd: shape.Rows, header: list[str], start: int) -> dict[int, list[str]]:
    """The rows of another width that only differ by empty cells at their ends."""
    kept, comments, width = {}, [], len(header)
    for line, row in (pair for pair in odd if pair[0] > start and shape.filled(pair[1])):
        if len(row) < width and row[0].startswith("#"):
            comments.append(line)
            continue
        require(
            len(shape.trimmed(row)) <= width <= len(row),
            f"{name}, line {line} has {len(row)} cells, and the header on line {start} has "
            f"{width}. Mend or remove that line. Text that holds the separator needs quotes.",
        )
        kept[line] = row[:width]
    if comments:
        caveat(
            f"{name} has {len(comments)} short rows that begin with #, first on line "
            f"{comments[0]}. They are left out as comments."
        )
    return kept


def _without(frame: pd.DataFrame, row: list[str]) -> pd.DataFrame:
    same = np.ones(len(frame), dtype=bool)
    for number, cell in enumerate(row):
        same &= (frame[number] == cell).to_numpy(bool)
        if not same.any():
            return frame
    return frame[~same]
