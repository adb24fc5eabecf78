"""A table file as a data frame of clean cells, indexed by the line that a person would see."""

import codecs
import csv
import gc
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd

from pbprior.base.caveats import caveat
from pbprior.data.readers.tables.cells import clean, key
from pbprior.errors import PBPriorError, require

MOST_BYTES, MOST_CELLS, MOST_COLUMNS = 2**30, 100_000_000, 10_000
_SEPARATORS = "\t;|,"  # In a tie the comma loses, since it may be a decimal mark.
_HEADER_SEARCH = 50
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe)\b.*", re.IGNORECASE)

Rows = list[tuple[int, list[Any]]]


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    separator: str = ""


@contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector would scan the growing list of rows again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collection()
def read(path: Path, expected: Sequence[str], encoding: str | None = None) -> Table:
    """The header is the row near the top that has the most of the `expected` column names."""
    require(path.stat().st_size <= MOST_BYTES, f"{path} is over 1 GiB. Use a random part of it.")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return Table(_parquet(path))
    if magic == b"PK\x03\x04":
        return Table(_frame(path, _sheet(path, expected), expected))
    require(
        not magic.startswith((b"\xd0\xcf", b"\x1f\x8b", b"\x93NUM", b"\x89PNG", b"%PDF")),
        f"{path} is not a CSV, TSV, Parquet or xlsx file. Unpack it, or save it as one of those.",
    )
    rows, separator = _delimited(path, _decode(path, encoding))
    return Table(_frame(path, rows, expected), separator)


def _require_size(path: Path, rows: int, columns: int) -> None:
    require(
        columns <= MOST_COLUMNS and rows * columns <= MOST_CELLS,
        f"{path} has about {rows:,} rows and {columns:,} columns. The limits are "
        f"{MOST_COLUMNS:,} columns and {MOST_CELLS:,} cells. Use a random part of it.",
    )


def _decode(path: Path, encoding: str | None) -> str:
    content = path.read_bytes()
    if encoding:
        candidates = [encoding]
    elif content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        candidates = ["utf-32"]
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        candidates = ["utf-16"]
    elif b"\0" in content[:2]:
        candidates = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    else:
        candidates = ["utf-8-sig", "cp1252"]
    for candidate in candidates:
        try:
            text = content.decode(candidate).rstrip("\0")
        except (UnicodeError, LookupError):
            continue
        if "\0" not in text:
            return text
    raise PBPriorError(
        f"{path} is not text in {' or '.join(candidates)}. Save it as UTF-8, "
        "or name its encoding with --data.encoding."
    )


def _delimited(path: Path, text: str) -> tuple[Rows, str]:
    def reader(part: str, separator: str, strict: bool) -> Any:
        lines = io.StringIO(part, newline="")
        return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)

    def agreement(separator: str) -> tuple[int, int]:
        """How many of the first rows share a width above 1, and that width."""
        widths = Counter(len(row) for row in reader(text[:120_000], separator, False))
        return max(((rows, width) for width, rows in widths.items() if width > 1), default=(0, 1))

    separator = max(_SEPARATORS, key=lambda candidate: agreement(candidate)[0])
    _require_size(path, text.count("\n"), agreement(separator)[1])
    text = re.sub(rf'" +(?=[{separator}\r\n]|$)', '"', text)  # Spaces after a closing quote.
    cleaned = lru_cache(2**16)(clean)
    parsed, rows, line = reader(text, separator, True), [], 1
    try:
        for row in parsed:
            rows.append((line, list(map(cleaned, row))))
            line = parsed.line_num + 1
    except csv.Error as error:
        raise PBPriorError(f"{path}, line {line}: {error}. Check its quotation marks.") from error
    return rows, separator


def _cell(value: Any) -> Any:
    """Numbers stay numbers, and everything else becomes text."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return "" if value is None else clean(str(value))


def _sheet(path: Path, expected: Sequence[str]) -> Rows:
    import openpyxl

    sheets: dict[str, Rows] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(entry.file_size for entry in archive.infolist())
        if unpacked <= 2 * MOST_BYTES:
            with warnings.catch_warnings(), path.open("rb") as file:
                warnings.simplefilter("ignore")  # About styles, which do not matter here.
                for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True):
                    sheet.reset_dimensions()  # Some writers record a wrong size.
                    cells = ([_cell(value) for value in row] for row in sheet.values)
                    if sheet.sheet_state == "visible":
                        sheets[sheet.title] = list(enumerate(cells, start=1))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise PBPriorError(f"Cannot read {path} as xlsx ({error}). Save it again.") from error
    require(len(sheets) > 0, f"{path} unpacks to over 2 GiB, or has no visible sheet. Use a part.")
    fitting = [title for title, rows in sheets.items() if _header(rows, expected)[0]]
    require(
        len(fitting) < 2,
        f"In {path}, the sheets {', '.join(fitting)} all fit. Save the one you mean on its own.",
    )
    rows = sheets[fitting[0]] if fitting else max(sheets.values(), key=len)
    width = max((len(row) for _, row in rows), default=0)
    _require_size(path, len(rows), width)
    return [(line, row + [""] * (width - len(row))) for line, row in rows]


def _parquet(path: Path) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        _require_size(path, file.metadata.num_rows, file.metadata.num_columns)
        table = file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise PBPriorError(f"Cannot read {path} as Parquet ({error}). Save it again.") from error
    columns = {}
    for number, column in enumerate(table.columns):
        numeric = pyarrow.types.is_floating(column.type) or pyarrow.types.is_integer(column.type)
        values = column.to_pandas() if numeric else [_cell(v) for v in column.to_pylist()]
        columns[number] = pd.Series(values, dtype=float if numeric else object)
    frame = pd.DataFrame(columns)
    frame.index += 1
    return _named(path, frame, [clean(name) for name in table.column_names])


def _filled(row: list[Any]) -> int:
    return len(row) - row.count("")


def _header(rows: Rows, expected: Sequence[str]) -> tuple[int, int]:
    """How many expected names the likeliest header has, and where it is in `rows`."""
    keys = {key(name) for name in expected}
    scores = [
        (len(keys & {key(str(cell)) for cell in row}), _filled(row), -place)
        for place, (_, row) in enumerate(rows[:_HEADER_SEARCH])
    ]
    matches, _, place = max(scores, default=(0, 0, 0))
    return matches, -place


def _frame(path: Path, rows: Rows, expected: Sequence[str]) -> pd.DataFrame:
    rows = [(line, row) for line, row in rows if _filled(row)]
    require(len(rows) > 0, f"{path} is empty. Give a table with a header and rows.")
    _, place = _header(rows, expected)
    header = rows[place][1]
    width = max(number for number, name in enumerate(header, start=1) if name != "")
    header = header[:width]
    kept = {}
    for line, row in rows[place + 1 :]:
        if row[:width] == header or (len(row) < width and str(row[0]).startswith("#")):
            continue  # The header again, where files were joined, or a comment.
        if len(row) != width and (len(row) < width or _filled(row[width:])):
            raise PBPriorError(
                f"{path}, line {line} has {len(row)} cells, and the header on line "
                f"{rows[place][0]} has {width}. Mend or remove that line. Text that holds the "
                "separator needs quotes."
            )
        kept[line] = row if len(row) == width else row[:width]
    frame = pd.DataFrame(list(kept.values()), list(kept), range(width), dtype=object)
    if len(frame) > 1 and _TOTAL.fullmatch(last := str(frame.iat[-1, 0])):
        require(
            (frame[0] == last).sum() > 1,
            f"{path}, line {frame.index[-1]} ({last}) looks like a total. Remove that line.",
        )
    return _named(path, frame, [str(name) for name in header])


def _named(path: Path, frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """A column with no name is a saved row index, which in a sorted file gives the label away."""
    named = [i for i, n in enumerate(names) if not re.fullmatch(r"|Unnamed: \d+|__index_.*__", n)]
    if any(frame[i].ne("").any() for i in set(range(len(names))) - set(named)):
        caveat(f"{path.name} has a column with no name. It is left out.")
    repeated = [name for name, count in Counter(key(names[i]) for i in named).items() if count > 1]
    require(not repeated, f"{path} has several columns named {', '.join(repeated)}. Rename them.")
    return frame[named].set_axis([names[i] for i in named], axis=1)


def listing(path: Path, frame: pd.DataFrame) -> str:
    return f"The columns of {path} are: {', '.join(frame.columns)}."


def find(path: Path, frame: pd.DataFrame, option: str, wanted: Sequence[str]) -> list[str]:
    present = {key(name): name for name in frame.columns}
    for name in wanted:
        require(
            key(name) in present,
            f"{option} names the column {name}, which is missing. {listing(path, frame)}",
        )
    return [present[key(name)] for name in wanted]
