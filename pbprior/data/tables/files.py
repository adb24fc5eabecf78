"""A table in any format, from a file or from Python, as a data frame of clean cells."""

import csv
import gzip
import io
import json
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pbprior.base.errors import PBPriorError, note, require
from pbprior.data.cells import clean, from_value, key
from pbprior.data.tables import dependence, shape
from pbprior.data.tables.shape import Table
from pbprior.data.tables.values import TEXT

ZIP, _GZIP, PARQUET = b"PK\x03\x04", b"\x1f\x8b", b"PAR1"
_NUMBERS = ("integer", "integer-na", "floating", "mixed-integer-float")
_SEPARATORS = "\t;|,"  # In a tie the comma loses, since it may be a decimal mark.
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
_BLANKS = " \xa0\ufeff"
_TOO_LARGE = "{} is over 1 GiB, packed or unpacked. Use a random part of it."
_SAVE_AS_TEXT = (
    "Save it as UTF-8 text, Parquet or xlsx, or name its encoding with --data.encoding. "
    "Excel on a Western Windows writes cp1252."
)

Header = tuple[int, list[str]]
"""Its line, and the names of the columns."""


def read(given: Path | pd.DataFrame, request: shape.Request, first_row: int = 0) -> Table:
    """A file's format is told by its content, and not by its name."""
    if isinstance(given, pd.DataFrame):
        return of_frame("the DataFrame", given, request, first_row)
    name = given.name
    with given.open("rb") as file:
        is_parquet = file.read(4) == PARQUET
    # Parquet is read by the column, so its size does not matter.
    content = PARQUET if is_parquet else _unpacked(given)
    if content.startswith(ZIP):
        return _workbook(name, content, request)
    require(request.sheet is None, f"data.sheet is set, and {name} is no xlsx file. Unset it.")
    if content.startswith(PARQUET):
        return _parquet(name, given if is_parquet else io.BytesIO(content), request)
    with decoding(name, request.encoding):
        text = content.decode(request.encoding or json.detect_encoding(content))
    text = without_nuls(name, text).removeprefix("\ufeff")
    if is_json(text):
        return of_frame(name, json_rows(name, text.strip()), request)
    return _delimited(name, text, request)


def of_frame(name: str, frame: pd.DataFrame, request: shape.Request, first_row: int = 1) -> Table:
    names = [clean(str(column)) for column in frame.columns]
    used = request.uses(names)
    shape.require_size(name, len(frame), sum(used))
    columns = {n: _cells(c) if used[n] else c.array for n, (_, c) in enumerate(frame.items())}
    cells = pd.DataFrame(columns, range(first_row, first_row + len(frame)), copy=False)
    return Table(name, shape.named(name, cells, names, request))


def _cells(column: pd.Series) -> np.ndarray:
    kind = column.dtype.kind
    if kind in "iuf" or pd.api.types.infer_dtype(column) in _NUMBERS:
        floats = column.to_numpy(float, na_value=np.nan)
        if kind == "f" or not (np.abs(floats) >= 2**53).any():  # Larger integers would be rounded.
            return floats
        if kind in "iu" and not column.hasnans:
            return column.to_numpy()
    if kind == "m":  # As pandas writes whole days to a CSV file.
        column = (column / pd.Timedelta(days=1)).map("{:f} days".format, na_action="ignore")
    try:
        codes, distinct = pd.factorize(column)
    except (TypeError, pa.ArrowException):  # Lists and dicts have no hash.
        codes, distinct = pd.factorize(column.map(str, na_action="ignore"))
    return np.array([*map(from_value, distinct.tolist()), ""], dtype=object)[codes]


def _unpacked(path: Path) -> bytes:
    require(path.stat().st_size <= shape.MOST_BYTES, _TOO_LARGE.format(path))
    with unpacking(path) as file:
        content = file.read(shape.MOST_BYTES + 1)
    require(len(content) <= shape.MOST_BYTES, _TOO_LARGE.format(path))
    return content


@contextmanager
def unpacking(path: Path) -> Iterator[Any]:
    """The content as a binary file. A workbook is a zip file too, and stays packed."""
    with path.open("rb") as file:
        content: Any = file
        try:
            if file.peek(4).startswith(_GZIP):
                content = gzip.GzipFile(fileobj=file)
            elif file.peek(4).startswith(ZIP):
                archive = zipfile.ZipFile(file)
                names = [n for n in archive.namelist() if not (n[-1] == "/" or "__MACOSX" in n)]
                if len(names) == 1:
                    content = archive.open(names[0])
                elif "[Content_Types].xml" not in names:
                    raise zipfile.BadZipFile(f"it holds {len(names)} files, and not one table")
                else:
                    size = sum(entry.file_size for entry in archive.infolist())
                    require(size <= 2 * shape.MOST_BYTES, _TOO_LARGE.format(path))
                    file.seek(0)
            yield content
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise PBPriorError(
                f"Cannot read {path} as xlsx, zip or gzip ({error}). Save the table again, on its "
                "own."
            ) from error


@contextmanager
def decoding(name: str, encoding: str | None) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, LookupError) as error:
        raise PBPriorError(
            f"{name} is not text in {encoding or 'Unicode'}. {_SAVE_AS_TEXT}"
        ) from error


def without_nuls(name: str, text: str) -> str:
    text = text.rstrip("\0")
    require("\0" not in text, f"{name} has NUL bytes, so it is not text. {_SAVE_AS_TEXT}")
    return text


def _parquet(name: str, source: Path | io.BytesIO, request: shape.Request) -> Table:
    """Of an unused column only the name is read, unless its first rows suggest related rows."""
    with parquet_file(name, source) as file:
        rows, fields = file.metadata.num_rows, file.schema_arrow
        wanted = set(compress(fields.names, request.uses(fields.names)))
        shape.require_size(name, rows, len(wanted))
        plain = [f.name for f in fields if not re.search("<|binary", str(f.type))]
        for top in islice(file.iter_batches(500, columns=plain), 1):
            wanted |= {n for n in plain if dependence.is_suspect(n, top[n].to_pandas())}
        table = file.read([column for column in fields.names if column in wanted])
        frame = table.to_pandas(ignore_metadata=True, types_mapper=pd.ArrowDtype)
    unread = [column for column in fields.names if column not in wanted]
    return replace(of_frame(name, frame, request), unread=unread)


@contextmanager
def parquet_file(name: str, source: Path | io.BytesIO) -> Iterator[Any]:
    from pyarrow import parquet  # Slow to import.

    try:
        with parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise PBPriorError(f"Cannot read {name} as Parquet ({error}). Save it again.") from error


def is_json(text: str) -> bool:
    return "".join(text[:200].split()).startswith(('{"', '[{"'))


def json_rows(name: str, text: str) -> pd.DataFrame:
    """A row on each line, a list of rows, or an object of columns, as pandas writes by default."""
    try:
        found, end = json.JSONDecoder().raw_decode(text)
        if end < len(text):
            found = [json.loads(line) for line in text.split("\n") if line.strip()]
        elif isinstance(found, dict) and any(map(pd.api.types.is_scalar, found.values())):
            found = [found]
        return pd.DataFrame(found, dtype=object)
    except (ValueError, AttributeError, TypeError) as error:
        raise PBPriorError(
            f"Cannot read {name} as JSON ({error}). Write one object for each row, each on a line."
        ) from error


# Text with a separator.


def _delimited(name: str, text: str, request: shape.Request) -> Table:
    """The top rows tell the separator and the header, and pyarrow parses the rest."""
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    separator = separator_of(name, text, request)
    frame, (_, names) = split(name, text, separator, request)
    frame = shape.examples(name, frame, names, request)
    return Table(name, shape.named(name, frame, names, request), separator)


def separator_of(name: str, text: str, request: shape.Request) -> str:
    return max(_SEPARATORS, key=lambda each: _separator_score(name, text, each, request))


def split(
    name: str,
    text: str,
    separator: str,
    request: shape.Request,
    header: Header | None = None,
    above: int = 0,
) -> tuple[pd.DataFrame, Header]:
    """The cells below the header, by line and by place.

    A later part of a file has so many lines `above` it, and its first line stands for the `header`.
    """
    is_tidy = has_only_whole_quotes(text, separator)
    if not is_tidy:  # Spaces around a quoted cell are common.
        text = re.sub(rf"(?<![^{separator}\n]) *({_QUOTED}) *(?![^{separator}\n])", r"\1", text)
    header = header or shape.header(name, _top_rows(name, text, separator), request)
    start, width, used = max(header[0] - above, 1), len(header[1]), request.uses(header[1])
    lines = above + np.arange(start, text.count("\n", 0, -1) + 2)
    shape.require_size(name, len(lines), sum(used))
    table = _parsed(text, separator, width, start - 1)
    if table is not None and len(table) != len(lines) and is_tidy:
        lines = above + _first_lines(table, text, start)
    if table is None or len(table) != len(lines):
        lines, text = _mended(name, text, separator, header, above, request.as_is)
        table = _parsed(text, separator, width, 0)
    require(table is not None, f"Cannot read {name}: a row is over 16 MiB. Shorten its cells.")
    columns = {
        number: TEXT.__from_arrow__(
            _cleaned(column) if used[number] else pc.utf8_trim(column, _BLANKS)
        )
        for number, column in enumerate(table.columns)
    }
    return pd.DataFrame(columns, lines).iloc[1:], header


def has_only_whole_quotes(text: str, separator: str) -> bool:
    if '"' not in text:
        return True
    cell = rf'({_QUOTED}|[^"\n{separator}]*)'
    whole = pa.scalar(text.encode(), pa.large_binary())
    return pc.match_substring_regex(whole, rf"^({cell}[\n{separator}])*{cell}$").as_py()


def _first_lines(table: pa.Table, text: str, start: int) -> np.ndarray:
    """The line on which each row starts, where some lines are blank or cells span lines."""
    spans = 1 + sum(np.array(pc.count_substring_regex(column, "\n+")) for column in table.columns)
    filled = np.flatnonzero(list(map(len, text.split("\n")[start - 1 :]))) + start
    return filled[np.cumsum(spans) - spans]


def _separator_score(
    name: str, text: str, separator: str, request: shape.Request
) -> tuple[int, int]:
    """Scores a separator: the expected names that it finds, then the lines it splits alike."""
    lines = re.sub(_QUOTED, "", text[:120_000]).split("\n")
    alike = Counter(line.count(separator) for line in lines if separator in line)
    return shape.header_in(_top_rows(name, text, separator), request)[0], max(
        alike.values(), default=0
    )


def _top_rows(name: str, text: str, separator: str) -> shape.Rows:
    rows = (
        (n, list(map(clean, row)))
        for n, row in _csv_rows(name, text[: 2**21], separator, strict=False)
    )
    return list(islice((row for row in rows if shape.filled(row[1])), shape.HEADER_SEARCH))


def _csv_rows(
    name: str, text: str, separator: str, strict: bool, above: int = 0
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(io.StringIO(text), delimiter=separator, strict=strict)
    line = above + 1
    try:
        for row in rows:
            yield line, row
            line = above + 1 + rows.line_num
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
    name: str, text: str, separator: str, header: Header, above: int, as_is: bool
) -> tuple[np.ndarray, str]:
    """Each row's line, and the text with rows of one width. A quote left open is found here."""
    start, width = header[0], len(header[1])
    lines, comments, mended = [], [], io.StringIO()
    writer = csv.writer(mended, delimiter=separator)
    for line, row in _csv_rows(name, text, separator, strict=True, above=above):
        if line < start or (len(row) < width and not any(map(clean, row))):
            continue
        is_cut_short = len(row) > 1 and re.match(r"#\d", clean(row[0]))  # As in #1042,Smith.
        if len(row) < width and clean(row[0]).startswith("#") and (as_is or not is_cut_short):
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
    """`clean` for every cell. Python sees only the distinct cells that it would change."""
    letters = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in column.chunks)
    if all(len(part) == 0 or 32 < part.min() <= part.max() < 127 for part in letters):
        return column  # Printable ASCII with no space, as numbers are.
    column = pc.ascii_trim(column, " ")
    plain = pc.and_not(pc.ascii_is_printable(column), pc.match_substring(column, "  "))
    odd = pc.unique(column.filter(pc.invert(plain)))
    cleaned = pa.array([clean(cell) for cell in odd.to_pylist()], column.type)
    return pc.coalesce(cleaned.take(pc.index_in(column, odd)), column)


# Excel workbooks.


def _workbook(name: str, content: bytes, request: shape.Request) -> Table:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles, which do not matter here.
            sheets = {
                title: _sheet_rows(sheet) for title, sheet in _sheets(content, stored=True).items()
            }
            title = _chosen_sheet(name, sheets, request)
            uncomputed = [] if request.as_is else _uncomputed(content, title)
            merged = [] if request.as_is else _merged_down(content, title)
    except PBPriorError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise PBPriorError(f"Cannot read {name} as xlsx ({error}). Save it again.") from None
    start, header = shape.header(name, sheets[title], request)
    used = request.uses(header)
    for cell in uncomputed:
        require(
            cell.row < start
            or cell.column > len(header)
            or not (used[cell.column - 1] or cell.row == start),
            f"{name} has formulas with no stored value, first in {cell.coordinate}. Open the file "
            "in a spreadsheet program and save it, or write the values themselves.",
        )
    rows = dict(sheets[title])
    width = max(map(len, rows.values()))
    last = max(line for line, row in rows.items() if shape.filled(row[: len(header)]))
    shape.require_size(name, last, width)
    padded = [row + [""] * (width - len(row)) for row in rows.values()]
    frame = pd.DataFrame(padded, list(rows), dtype=object)
    frame = frame.reindex(range(start + 1, last + 1)).where(pd.notna, "")
    for column, top, bottom in merged:
        if start < top <= last and column < width:
            frame.loc[top:bottom, column] = frame.loc[top, column]
    frame = shape.examples(name, frame, header, request)
    return Table(name, shape.named(name, frame, header, request))


def _sheets(content: bytes, stored: bool) -> dict[str, Any]:
    """The sheets by title. With `stored`, a formula's cell holds its stored value."""
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=stored)
    for sheet in book:
        sheet.reset_dimensions()  # Some writers record a wrong size.
    return {sheet.title: sheet for sheet in book if sheet.sheet_state == "visible"}


def _sheet_rows(sheet: Any) -> shape.Rows:
    rows = (shape.trimmed(list(map(from_value, row))) for row in sheet.values)
    return [(line, row) for line, row in enumerate(rows, start=1) if row]


def _uncomputed(content: bytes, title: str) -> list[Any]:
    """A program that writes a formula stores no value for it, or 0 and a request to compute it."""
    book = zipfile.ZipFile(io.BytesIO(content))
    if not any(re.search(rb"[<:]f[ >]", book.read(n)) for n in book.namelist() if "sheets/" in n):
        return []  # No formulas, so the workbook need not be read again.
    views = (chain.from_iterable(_sheets(content, stored)[title]) for stored in (False, True))
    found = [pair for pair in zip(*views, strict=True) if pair[0].data_type == "f"]
    is_stale = any(
        b"fullCalcOnLoad" in book.read(n) for n in book.namelist() if n.endswith("workbook.xml")
    )
    all_zero = is_stale and all(value.value in (0, None) for _, value in found)
    return [
        cell
        for cell, value in found
        if value.data_type == "n" and (all_zero or value.value is None)
    ]


def _merged_down(content: bytes, title: str) -> list[tuple[int, int, int]]:
    """The column and the first and last row of each cell that spans rows. Its value is in all."""
    import openpyxl

    book = zipfile.ZipFile(io.BytesIO(content))
    spanning = rb'ref="[A-Z]+(\d+):[A-Z]+(?!\1")'
    parts = (book.read(name) for name in book.namelist() if "sheets/" in name)
    if not any(re.search(rb"mergeCell " + spanning, part) for part in parts):
        return []  # The quick reader does not see merged cells, and this spares the slow one.
    ranges = openpyxl.load_workbook(io.BytesIO(content))[title].merged_cells.ranges
    return [(cells.min_col - 1, cells.min_row, cells.max_row) for cells in ranges]


def _chosen_sheet(name: str, sheets: dict[str, shape.Rows], request: shape.Request) -> str:
    require(len(sheets) > 0, f"{name} has no visible sheet. Unhide the one with the data.")
    if request.sheet is not None:
        fitting = [title for title in sheets if key(title) == key(request.sheet)]
        require(
            len(fitting) == 1,
            f"data.sheet is {request.sheet}, and the sheets of {name} are {', '.join(sheets)}.",
        )
    else:
        fitting = [title for title, rows in sheets.items() if shape.header_in(rows, request)[0]]
        require(
            len(fitting) < 2,
            f"In {name}, the sheets {', '.join(fitting)} all fit. Pick one with --data.sheet.",
        )
    return fitting[0] if fitting else max(sheets, key=lambda title: len(sheets[title]))
