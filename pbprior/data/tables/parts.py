"""A file of new rows in parts, which have the rows and the lines that `files.read` gives."""

import io
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import pandas as pd

from pbprior.data.cells import key
from pbprior.data.tables import dates, files, shape, values
from pbprior.data.tables.shape import Request, Table

CHARACTERS = 2**22
"""Of a part. That is more than the top of a file, which shows its separator and its header."""
CELLS = 500_000
_BATCH = 500  # Parts hold whole batches, since a network's rounding may depend on the batch.
_LONGEST_ROW = 2**24


def read(path: Path, request: Request) -> Iterator[Table]:
    """A small file is one part. So is a workbook, packed Parquet, or JSON that is not in lines."""
    with path.open("rb") as file:
        is_parquet = file.read(4) == files.PARQUET
    parts = (_parquet if is_parquet else _text)(path, request)
    first = next(parts, None) if request.sheet is None else None
    yield from chain([first], parts) if first else [files.read(path, request)]


def format_of(
    parts: Iterable[Table], numbers: Sequence[str], days: Sequence[str], request: Request
) -> tuple[Table, int]:
    """A table of the few cells that show the whole file's format, and the file's number of rows.

    It has every column of every part. Only those of `numbers` and `days` have cells in it.
    """
    telling: dict[str, list[str]] = {}
    tellers = dict.fromkeys(map(key, numbers), values.telling)
    tellers |= dict.fromkeys(map(key, days), dates.telling)
    rows = 0
    for part in parts:
        rows += len(part.frame)
        for name, column in part.frame.items():
            before = telling.setdefault(name, [])
            if key(name) in tellers and column.dtype.kind in "OU":
                telling[name] = tellers[key(name)](column, before)
    frame = pd.DataFrame({name: pd.Series(found, dtype=object) for name, found in telling.items()})
    table = files.of_frame(part.name, frame, request)
    return replace(table, separator=part.separator, unread=part.unread), rows


def _rows_of_a_part(width: int) -> int:
    return _BATCH * max(CELLS // max(width, 10) // _BATCH, 1)


def _parquet(path: Path, request: Request) -> Iterator[Table]:
    with files.parquet_file(path.name, path) as file:
        names = file.schema_arrow.names
        wanted = list(compress(names, request.uses(names)))
        unread = [name for name in names if name not in wanted]
        size = _rows_of_a_part(len(wanted))
        if not wanted or file.metadata.num_rows <= size:
            return
        first_row = 1
        for batch in file.iter_batches(size, columns=wanted, use_threads=False):
            frame = batch.to_pandas(ignore_metadata=True, types_mapper=pd.ArrowDtype)
            yield replace(files.of_frame(path.name, frame, request, first_row), unread=unread)
            first_row += len(frame)


def _text(path: Path, request: Request) -> Iterator[Table]:
    with files.unpacking(path) as file:
        if file.peek(4).startswith((files.ZIP, files.PARQUET)):
            return
        blocks = _blocks(path.name, file, request.encoding)
        top = next(blocks, "").removeprefix("\ufeff")
        if len(top) < CHARACTERS:
            return
        if not files.is_json(top):
            yield from _delimited(path.name, top, blocks, request)
        elif re.match(r"\s*\{.*\}\s*\n\s*\{", top):
            yield from _json_lines(path.name, top, blocks, request)


def _blocks(name: str, file: Any, encoding: str | None) -> Iterator[str]:
    """Each ends with a line."""
    with files.decoding(name, encoding):
        detected = json.detect_encoding(file.peek(4)[:4])
        text = io.TextIOWrapper(file, encoding or detected)
        while block := text.read(CHARACTERS) + text.readline(shape.MOST_BYTES):
            yield files.without_nuls(name, block)


def _json_lines(name: str, top: str, blocks: Iterator[str], request: Request) -> Iterator[Table]:
    lines = (line for block in chain([top], blocks) for line in block.split("\n") if line.strip())
    size, first_row = _BATCH * (1 + top.count("\n") // _BATCH), 1
    while some := list(islice(lines, size)):
        frame = files.json_rows(name, "\n".join(some).strip())
        yield files.of_frame(name, frame, request, first_row)
        first_row += len(some)


def _delimited(name: str, top: str, blocks: Iterator[str], request: Request) -> Iterator[Table]:
    separator = files.separator_of(name, top, request)
    header, lines = None, 0

    def table(frame: pd.DataFrame) -> Table:
        return Table(name, shape.named(name, frame, names, request), separator)

    for text in _whole_rows(chain([top], blocks), separator):
        if header is None:
            frame, header = files.split(name, text, separator, request)
            names = header[1]
            undecided = ready = frame.iloc[:0]
        else:
            titles = separator.join("x" * len(names))
            frame, _ = files.split(name, f"{titles}\n{text}", separator, request, header, lines - 1)
        lines += text.count("\n")
        # An empty row gets an answer only if a filled one follows.
        filled = frame.ne("").any(axis=1).to_numpy().nonzero()[0]
        undecided = pd.concat([undecided, frame])
        if len(filled):
            end = len(undecided) - len(frame) + filled[-1] + 1
            ready = pd.concat([ready, shape.examples(name, undecided.iloc[:end], names, request)])
            undecided = undecided.iloc[end:]
        if end := len(ready) // _BATCH * _BATCH:
            yield table(ready.iloc[:end])
            ready = ready.iloc[end:]
    shape.examples(name, undecided, names, request)  # It says that they are left out.
    if len(ready):
        yield table(ready)


def _whole_rows(blocks: Iterator[str], separator: str) -> Iterator[str]:
    """The same text, cut only at line breaks outside quotation marks."""
    quoted = re.compile(rf'(?<![^{separator}\n]) *"[^"]*(?:""[^"]*)*"?')
    rest = ""
    for block in blocks:
        text = rest + block
        end = len(text)
        cells = () if files.has_only_whole_quotes(text, separator) else quoted.finditer(text)
        for cell in reversed(deque(cells, maxlen=2**16)):
            if cell.start() < end <= cell.end():
                end = text.rfind("\n", 0, cell.start()) + 1
        if len(text) - end > _LONGEST_ROW:  # A quote was left open, which the parser will name.
            end = len(text)
        if end:
            yield text[:end]
        rest = text[end:]
    if rest:
        yield rest
