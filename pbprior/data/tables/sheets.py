"""Excel workbooks."""

import io
import re
import warnings
import zipfile
from itertools import chain
from typing import Any

import pandas as pd

from pbprior.base.errors import PBPriorError, require
from pbprior.data.tables import shape
from pbprior.data.tables.cells import from_value, key


def read(name: str, content: bytes, request: shape.Request) -> pd.DataFrame:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles, which do not matter here.
            sheets = {title: _rows(sheet) for title, sheet in _sheets(content, True).items()}
            title = _chosen(name, sheets, request)
            uncomputed = _uncomputed(content, title)
            merged = [] if request.earlier else _merged_down(content, title)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        message = f"Cannot read {name} as xlsx ({error}). Save it again."
        raise error if isinstance(error, PBPriorError) else PBPriorError(message) from None
    start, header = shape.header(name, sheets[title], request)
    used = request.uses(header)
    for cell in () if request.earlier else uncomputed:
        require(
            cell.row < start
            or cell.column > len(header)
            or not (used[cell.column - 1] or cell.row == start),
            f"{name} has formulas with no stored value, first in {cell.coordinate}. Open the file "
            "in a spreadsheet program and save it, or write the values themselves.",
        )
    rows, width = dict(sheets[title]), max(len(row) for _, row in sheets[title])
    last = max(line for line, row in rows.items() if shape.filled(row[: len(header)]))
    shape.require_size(name, last, width)
    frame = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    frame = frame.reindex(range(start + 1, last + 1)).where(pd.notna, "")
    for column, top, bottom in merged:
        if start < top <= last and column < width:
            frame.loc[top:bottom, column] = frame.loc[top, column]
    return shape.named(name, shape.examples(name, frame, header, request), header, request)


def _sheets(content: bytes, stored: bool) -> dict[str, Any]:
    """The sheets by title. With `stored`, a formula's cell holds its stored value."""
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=stored)
    for sheet in book:
        sheet.reset_dimensions()  # Some writers record a wrong size.
    return {sheet.title: sheet for sheet in book if sheet.sheet_state == "visible"}


def _rows(sheet: Any) -> shape.Rows:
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

    book, spanning = zipfile.ZipFile(io.BytesIO(content)), rb'ref="[A-Z]+(\d+):[A-Z]+(?!\1")'
    parts = (book.read(name) for name in book.namelist() if "sheets/" in name)
    if not any(re.search(rb"mergeCell " + spanning, part) for part in parts):
        return []  # The quick reader does not see merged cells, and this spares the slow one.
    ranges = openpyxl.load_workbook(io.BytesIO(content))[title].merged_cells.ranges
    return [(cells.min_col - 1, cells.min_row, cells.max_row) for cells in ranges]


def _chosen(name: str, sheets: dict[str, shape.Rows], request: shape.Request) -> str:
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
