"""A table, from a file or from Python, as a data frame of clean cells."""

import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow

from pbprior.base.errors import PBPriorError, require
from pbprior.data.tables import delimited, dependence, shape, sheets
from pbprior.data.tables.cells import clean, from_value, key

_ZIP, _GZIP, _PARQUET = b"PK\x03\x04", b"\x1f\x8b", b"PAR1"
_NUMBERS = ("integer", "integer-na", "floating", "mixed-integer-float")


@dataclass(frozen=True)
class Table:
    """A column holds numbers or text, or from a sheet both. A file's rows are indexed by line."""

    name: str
    frame: pd.DataFrame
    separator: str = ""
    unread: Sequence[str] = ()

    @property
    def listing(self) -> str:
        return f"The columns of {self.name} are: {', '.join([*self.frame, *self.unread][:200])}."

    def find(self, option: str | None, wanted: Sequence[str]) -> list[str]:
        present = {key(name): name for name in (*self.unread, *self.frame)}
        missing = ", ".join(name for name in wanted if key(name) not in present)
        fault = f"{option} names the column {missing}, which is missing."
        fault = fault if option else f"The table lacks the column {missing}."
        require(not missing, f"{fault} {self.listing}")
        return [present[key(name)] for name in wanted]

    def select(self, wanted: Sequence[str]) -> pd.DataFrame:
        """The wanted columns, under the names that the training table gave them."""
        return self.frame[self.find(None, wanted)].set_axis(wanted, axis=1)


def read(path: Path, request: shape.Request) -> Table:
    with path.open("rb") as file:  # Parquet is read by the column, so its size does not matter.
        name, content = path.name, _PARQUET if file.read(4) == _PARQUET else _unpacked(path)
    if content.startswith(_ZIP):
        return Table(name, sheets.read(name, content, request))
    require(request.sheet is None, f"data.sheet is set, and {name} is no xlsx file. Unset it.")
    if content.startswith(_PARQUET):
        return _parquet(name, path if content == _PARQUET else io.BytesIO(content), request)
    text = _decoded(name, content, request.encoding)
    if "".join(text[:200].split()).startswith(('{"', '[{"')):
        return of_frame(_json(name, text.strip()), request, name, first_row=1)
    return Table(name, *delimited.read(name, text, request))


def of_frame(
    frame: pd.DataFrame, request: shape.Request, name: str = "the DataFrame", first_row: int = 0
) -> Table:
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


def _decoded(name: str, content: bytes, encoding: str | None) -> str:
    remedy = (
        "Save it as UTF-8 text, Parquet or xlsx, or name its encoding with --data.encoding. "
        "Excel on a Western Windows writes cp1252."
    )
    try:
        text = content.decode(encoding or json.detect_encoding(content)).rstrip("\0")
    except (UnicodeError, LookupError) as error:
        raise PBPriorError(f"{name} is not text in {encoding or 'Unicode'}. {remedy}") from error
    require("\0" not in text, f"{name} has NUL bytes, so it is not text. {remedy}")
    return text.removeprefix("\ufeff")


def _parquet(name: str, source: Path | io.BytesIO, request: shape.Request) -> Table:
    """Of an unused column only the name is read, unless its first rows suggest related rows."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file:
            rows, fields = file.metadata.num_rows, file.schema_arrow
            wanted = set(compress(fields.names, request.uses(fields.names)))
            shape.require_size(name, rows, len(wanted))
            plain = [f.name for f in fields if not re.search("<|binary", str(f.type))]
            for top in islice(file.iter_batches(500, columns=plain), 1):
                wanted |= {n for n in plain if dependence.is_suspect(n, top[n].to_pandas())}
            table = file.read([column for column in fields.names if column in wanted])
        frame = table.to_pandas(ignore_metadata=True, types_mapper=pd.ArrowDtype)
    except (pyarrow.ArrowException, OSError) as error:
        raise PBPriorError(f"Cannot read {name} as Parquet ({error}). Save it again.") from error
    unread = [column for column in fields.names if column not in wanted]
    return replace(of_frame(frame, request, name, first_row=1), unread=unread)


def _json(name: str, text: str) -> pd.DataFrame:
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
