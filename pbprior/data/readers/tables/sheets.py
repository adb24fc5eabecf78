"""Excel workbooks."""

import io
import warnings
import zipfile

import pandas as pd

from pbprior.data.readers.tables import shape
from pbprior.data.readers.tables.cells import from_value, key
from pbprior.errors import PBPriorError, require


def read(name: str, content: bytes, request: shape.Request) -> pd.DataFrame:
    rows = _chosen(name, _sheets(name, content), request)
    require(len(rows) > 0, f"{name} is empty. Give a table with a header and rows.")
    place = shape.header_in(rows, request)[1]
    header, width = rows[place][1], max(len(row) for _, row in rows)
    shape.require_size(name, len(rows), width)
    kept = {n: row + [""] * (width - len(row)) for n, row in rows[place + 1 :] if row != header}
    frame = pd.DataFrame(list(kept.values()), list(kept), range(width), dtype=object)
    frame = frame[frame.iloc[:, : len(header)].ne("").any(axis=1)]  # A note is not a row.
    shape.require_no_total(name, frame)
    return shape.named(name, frame, [str(cell) for cell in header])


def _sheets(name: str, content: bytes) -> dict[str, shape.Rows]:
    import openpyxl

    sheets = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles, which do not matter here.
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            for sheet in (sheet for sheet in book if sheet.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some writers record a wrong size.
                rows = (shape.trimmed(list(map(from_value, row))) for row in sheet.values)
                sheets[sheet.title] = [(n, row) for n, row in enumerate(rows, start=1) if row]
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise PBPriorError(f"Cannot read {name} as xlsx ({error}). Save it again.") from error
    require(len(sheets) > 0, f"{name} has no visible sheet. Unhide the one with the data.")
    return sheets


def _chosen(name: str, sheets: dict[str, shape.Rows], request: shape.Request) -> shape.Rows:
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
    return sheets[fitting[0]] if fitting else max(sheets.values(), key=len)
