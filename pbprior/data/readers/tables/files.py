"""A table, from a file or from Python, as a data frame of clean cells."""

import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow

from pbprior.base.caveats import caveat
from pbprior.data.readers.tables import delimited, shape, sheets
from pbprior.data.readers.tables.cells import clean, from_value, key
from pbprior.errors import PBPriorError, require

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_ZIP, _GZIP = b"PK\x03\x04", b"\x1f\x8b"
_OTHER_FORMATS = (b"\xd0\xcf", b"\x93NUM", b"\x89PNG", b"%PDF", b"BZh9", b"\xfd7zX", b"ARROW1")


@dataclass(frozen=True)
class Table:
    """A column holds floats or text, or from a sheet both. A file's rows are indexed by line."""

    name: str
    frame: pd.DataFrame
    separator: str = ""

    @property
    def listing(self) -> str:
        return f"The columns of {self.name} are: {', '.join(self.frame.columns)}."

    def find(self, option: str, wanted: Sequence[str]) -> list[str]:
        present = {key(name): name for name in self.frame.columns}
        for name in wanted:
            require(
                key(name) in present,
                f"{option} names the column {name}, which is missing. {self.listing}",
            )
        return [present[key(name)] for name in wanted]


def read(path: Path, request: shape.Request) -> Table:
    name, content = path.name, _unpacked(path)
    if content.startswith(_ZIP):
        return Table(name, sheets.read(name, content, request))
    require(request.sheet is None, f"data.sheet is set, and {name} is no xlsx file. Unset it.")
    if content.startswith(b"PAR1"):
        return of_frame(_parquet(name, content), name, first_row=1)
    require(
        not content.startswith(_OTHER_FORMATS),
        f"{name} is not a CSV, TSV, JSON Lines, Parquet or xlsx file. Save it as one of those.",
    )
    text = _decoded(name, content, request)
    if "".join(text[:200].split()).startswith(('{"', '[{"')):
        return of_frame(_json(name, text), name, first_row=1)
    return Table(name, *delimited.read(name, text, request))


def of_frame(frame: pd.DataFrame, name: str = "the DataFrame", first_row: int = 0) -> Table:
    shape.require_size(name, *frame.shape)
    columns = {number: _cells(frame.iloc[:, number]) for number in range(frame.shape[1])}
    cells = pd.DataFrame(columns, range(first_row, first_row + len(frame)))
    return Table(name, shape.named(name, cells, [clean(str(column)) for column in frame.columns]))


def _cells(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "iuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype.kind == "m":  # As pandas writes whole days to a CSV file.
        column = (column / pd.Timedelta(days=1)).map("{:f} days".format, na_action="ignore")
    try:
        codes, distinct = pd.factorize(column)
    except (TypeError, pyarrow.ArrowException):  # Lists and dicts have no hash.
        codes, distinct = pd.factorize(column.map(str, na_action="ignore"))
    return np.array([*map(from_value, distinct.tolist()), ""], dtype=object)[codes]


def _unpacked(path: Path) -> bytes:
    """A workbook is a zip file too, and stays packed."""
    too_large = f"{path} is over 1 GiB, packed or unpacked. Use a random part of it."
    require(path.stat().st_size <= shape.MOST_BYTES, too_large)
    content, size = path.read_bytes(), 0
    try:
        if content.startswith(_GZIP):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(shape.MOST_BYTES + 1)
        elif content.startswith(_ZIP):
            archive = zipfile.ZipFile(io.BytesIO(content))
            size = sum(entry.file_size for entry in archive.infolist())
            names = [n for n in archive.namelist() if not (n[-1] == "/" or "__MACOSX" in n)]
            if len(names) == 1:
                content = archive.open(names[0]).read(shape.MOST_BYTES + 1)
            elif "[Content_Types].xml" not in names:
                raise zipfile.BadZipFile(f"it holds {len(names)} files, and not one table")
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise PBPriorError(
            f"Cannot read {path} as xlsx, zip or gzip ({error}). Save the table again, on its own."
        ) from error
    require(len(content) <= shape.MOST_BYTES and size <= 2 * shape.MOST_BYTES, too_large)
    return content


def _decoded(name: str, content: bytes, request: shape.Request) -> str:
    import charset_normalizer

    encoding = request.encoding
    if encoding is None:
        # Unrestricted guessing misreads Spanish and "£".
        matches = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS)
        # Its ranking puts cp1252's "â‚¹" above UTF-8's "₹". Valid UTF-8 is never chance.
        found = min(matches, key=lambda m: "utf_8" not in m.could_be_from_charset, default=None)
        encoding = found.encoding if found else "cp1252" if request.first_reader else None
        if encoding == "cp1252":
            caveat(f"{name} is not Unicode, and was read as Windows-1252. See --data.encoding.")
    remedy = "Save it as UTF-8, or name its encoding with --data.encoding."
    if encoding is None:
        raise PBPriorError(f"{name} is not text in Unicode or Windows-1252. {remedy}")
    try:
        text = content.decode(encoding).removeprefix("\ufeff").rstrip("\0")
    except (UnicodeError, LookupError) as error:
        raise PBPriorError(f"{name} is not text in {encoding}. {remedy}") from error
    require("\0" not in text, f"{name} is not text in {encoding}. {remedy}")
    return text


def _parquet(name: str, content: bytes) -> pd.DataFrame:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        shape.require_size(name, file.metadata.num_rows, file.metadata.num_columns)
        return file.read().to_pandas(ignore_metadata=True, types_mapper=pd.ArrowDtype)
    except (pyarrow.ArrowException, OSError) as error:
        raise PBPriorError(f"Cannot read {name} as Parquet ({error}). Save it again.") from error


def _json(name: str, text: str) -> pd.DataFrame:
    try:
        documents = [text] if text.lstrip()[0] == "[" else filter(str.strip, text.split("\n"))
        parsed = [json.loads(document) for document in documents]
        return pd.DataFrame(parsed[0] if isinstance(parsed[0], list) else parsed)
    except (ValueError, AttributeError, TypeError) as error:
        raise PBPriorError(
            f"Cannot read {name} as JSON Lines ({error}). Write one object on each line."
        ) from error
