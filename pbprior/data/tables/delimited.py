"""Text with a separator. The top rows tell its dialect and header, and pyarrow parses the rest."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pbprior.base.errors import PBPriorError, note, require
from pbprior.data.tables import shape
from pbprior.data.tables.cells import clean
from pbprior.data.tables.values import TEXT

_SEPARATORS = "\t;|,"  # In a tie the comma loses, since it may be a decimal mark.
_QUOTED, _BLANKS = r'"[^"]*(?:""[^"]*)*"', " \xa0\ufeff"


def read(name: str, text: str, request: shape.Request) -> tuple[pd.DataFrame, str]:
    """The cells, indexed by line, and the separator."""
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    separator = max(_SEPARATORS, key=lambda candidate: _fit(name, text, candidate, request))
    is_tidy = '"' not in text or _has_only_whole_quotes(text, separator)
    if not is_tidy:  # Spaces around a quoted cell are common.
        text = re.sub(rf"(?<![^{separator}\n]) *({_QUOTED}) *(?![^{separator}\n])", r"\1", text)
    start, header = shape.header(name, _top(name, text, separator), request)
    lines, used = np.arange(start, text.count("\n", 0, -1) + 2), request.uses(header)
    shape.require_size(name, len(lines), sum(used))
    table = _parsed(text, separator, len(header), start - 1)
    if table is not None and len(table) != len(lines) and is_tidy:
        lines = _first_lines(table, text, start)
    if table is None or len(table) != len(lines):
        lines, text = _mended(name, text, separator, len(header), start, request.earlier)
        table = _parsed(text, separator, len(header), 0)
    require(table is not None, f"Cannot read {name}: a row is over 16 MiB. Shorten its cells.")
    columns = {
        number: TEXT.__from_arrow__(
            _cleaned(column) if used[number] else pc.utf8_trim(column, _BLANKS)
        )
        for number, column in enumerate(table.columns)
    }
    frame = shape.examples(name, pd.DataFrame(columns, lines).iloc[1:], header, request)
    return shape.named(name, frame, header, request), separator


def _has_only_whole_quotes(text: str, separator: str) -> bool:
    cell = rf'({_QUOTED}|[^"\n{separator}]*)'
    whole = pa.scalar(text.encode(), pa.large_binary())
    return pc.match_substring_regex(whole, rf"^({cell}[\n{separator}])*{cell}$").as_py()


def _first_lines(table: pa.Table, text: str, start: int) -> np.ndarray:
    """The line on which each row starts, where some lines are blank or cells span lines."""
    spans = 1 + sum(np.array(pc.count_substring_regex(column, "\n+")) for column in table.columns)
    filled = np.flatnonzero(list(map(len, text.split("\n")[start - 1 :]))) + start
    return filled[np.cumsum(spans) - spans]


def _fit(name: str, text: str, separator: str, request: shape.Request) -> tuple[int, int]:
    """Scores a separator: the expected names that it finds, then the lines it splits alike."""
    lines = re.sub(_QUOTED, "", text[:120_000]).split("\n")
    alike = Counter(line.count(separator) for line in lines if separator in line)
    return shape.header_in(_top(name, text, separator), request)[0], max(alike.values(), default=0)


def _top(name: str, text: str, separator: str) -> shape.Rows:
    rows = ((n, list(map(clean, row))) for n, row in _rows(name, text[: 2**21], separator, False))
    return list(islice((row for row in rows if shape.filled(row[1])), shape.HEADER_SEARCH))


def _rows(name: str, text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows, line = csv.reader(io.StringIO(text), delimiter=separator, strict=strict), 1
    try:
        for row in rows:
            yield line, row
            line = 1 + rows.line_num
    except csv.Error as error:
        raise PBPriorError(f"{name}, line {line}: {error}. Check its quotation marks.") from error


def _parsed(text: str, separator: str, width: int, skipped: int) -> pa.Table:
    """The cells as text, or None if a row has another width."""
    names = list(map(str, range(width)))
    with suppress(pa.ArrowInvalid):
        return pyarrow.csv.read_csv(
            pa.BufferReader(text.encode()),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=2**24, column_names=names, skip_rows=skipped
            ),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )


def _mended(
    name: str, text: str, separator: str, width: int, start: int, earlier: bool
) -> tuple[np.ndarray, str]:
    """Each row's line, and the text with rows of one width. A quote left open is found here."""
    lines, comments, mended = [], [], io.StringIO()
    writer = csv.writer(mended, delimiter=separator)
    for line, row in _rows(name, text, separator, strict=True):
        if line < start or (len(row) < width and not any(map(clean, row))):
            continue
        is_cut_short = len(row) > 1 and re.match(r"#\d", clean(row[0]))  # As in #1042,Smith.
        if len(row) < width and clean(row[0]).startswith("#") and (earlier or not is_cut_short):
            comments.append(line)
            continue
        if len(row) < width or any(map(clean, row[width:])):
            raise PBPriorError(
                f"{name}, line {line} has {len(row)} cells, and the header on line {start} has "
                f"{width}. Mend or remove that line. Text that holds the separator needs quotes."
            )
        lines.append(line)
        writer.writerow(row[:width])
    if comments:
        note(
            f"{name} has {len(comments)} short rows that begin with #, first on line "
            f"{comments[0]}. They are left out as comments."
        )
    return np.array(lines), mended.getvalue()


def _cleaned(column: pa.ChunkedArray) -> pa.ChunkedArray:
    letters = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in column.chunks)
    if all(len(part) == 0 or 32 < part.min() <= part.max() < 127 for part in letters):
        return column  # Printable ASCII with no space, as numbers are.
    column = pc.ascii_trim(column, " ")
    plain = pc.and_not(pc.ascii_is_printable(column), pc.match_substring(column, "  "))
    odd = pc.unique(column.filter(pc.invert(plain)))
    cleaned = pa.array([clean(cell) for cell in odd.to_pylist()], column.type)
    return pc.coalesce(cleaned.take(pc.index_in(column, odd)), column)
