"""From a table's cells to a network's inputs: for training, and for new rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pbprior.base.errors import PBPriorError, note, require
from pbprior.data.examples import Examples, Source
from pbprior.data.groups import Layout, group_numbers, subgroups_of
from pbprior.data.labels import DECLARED_BY_THE_DATA, read_labels
from pbprior.data.reading import Reading
from pbprior.data.split import Shuffle
from pbprior.data.tables import columns, dates, dependence, files, parts, values
from pbprior.data.tables.columns import Column
from pbprior.data.tables.shape import Request, Table

_TRUTHS = {"false": "0", "False": "0", "FALSE": "0", "true": "1", "True": "1", "TRUE": "1"}


def load(
    given: Path | pd.DataFrame,
    reading: Reading,
    test: pd.DataFrame | None = None,
    groups: Any = None,
    by: Any = None,
) -> Source:
    """A table with a label column. `groups` and `by` have each row's value, if no column does."""
    wanted = [reading.label] if isinstance(reading.label, str) else reading.label or []
    table = opened(given, reading, expected=[name for name in (*wanted, reading.group) if name])
    rows, spelling = len(table.frame), reading.spelling
    titles = _label_columns(table, wanted, reading)
    subgroups = None
    if reading.by and by is not None:
        subgroups = subgroups_of(by, rows, spelling, reading.by)
    elif reading.by:
        (name,) = table.find("by", [reading.by])
        subgroups = subgroups_of(table.frame[name], rows, spelling, name, decimal="point")
    if groups is not None:
        groups = group_numbers(groups, rows, spelling)
    layout, groups = dependence.layout_of(table, reading, reading.group or groups, titles)
    leading = Shuffle.of(reading, groups, layout.times).leading_slice(rows).numpy()

    if reading.stored is not None and reading.stored["kind"] == "table":
        preprocessing = reading.stored
    else:
        typed = given.select_dtypes("category") if isinstance(given, pd.DataFrame) else ()
        categorical = table.find("data.categorical", [*reading.categorical, *map(str, typed)])
        preprocessing, layout = _fitted(table, leading, layout, titles, categorical, reading)
    fitted, decimal = preprocessing["columns"], preprocessing["decimal"]
    labels, classes = _labels(table.frame[titles], "The label", reading, decimal)
    train = encode(table.select([c["name"] for c in fitted]), fitted, decimal, is_new=False)
    train.labels = labels
    tests = None
    if test is not None:
        other = files.read(test, _request(reading, expected=titles))
        tests = _new_rows(other, other, preprocessing, reading)
        what = "The test set's label"
        tests.labels, _ = _labels(other.select(titles), what, reading, decimal, classes)
    return Source(
        name=table.name,
        train=train,
        test=tests,
        classes=classes,
        preprocessing=preprocessing,
        set_aside=len(leading),
        assumptions=(DECLARED_BY_THE_DATA,) if reading.labels == "class" else (),
        groups=groups,
        label=", ".join(titles),
        subgroups=subgroups,
        layout=layout,
    )


def opened(given: Path | pd.DataFrame, reading: Reading, expected: Sequence[str] = ()) -> Table:
    """A training table, with its index as columns."""
    table = files.read(given, _request(reading, expected))
    return table.with_index(getattr(given, "index", None))


def _request(reading: Reading, expected: Sequence[str]) -> Request:
    return Request(
        expected=expected,
        encoding=reading.encoding,
        sheet=reading.sheet,
        ignored=reading.ignore,
        widest_header=(reading.stored or {}).get("widest_header", False),
        as_is=reading.as_is,
    )


def _label_columns(table: Table, wanted: Sequence[str], reading: Reading) -> list[str]:
    require(
        len(wanted) > 0,
        "Name the column that holds the label, with --data.label (in Python, label=). "
        + table.listing,
    )
    titles = list(dict.fromkeys(table.find("data.label", wanted)))
    require(
        len(titles) == 1 or reading.labels == "flags",
        "data.label names several columns. If each is a yes-or-no label, add --risk.kind hamming "
        '(in Python, risk="hamming"). Otherwise name one.',
    )
    return titles


def _fitted(
    table: Table,
    leading: np.ndarray,
    layout: Layout,
    titles: list[str],
    categorical: list[str],
    reading: Reading,
) -> tuple[dict[str, Any], Layout]:
    """The preprocessing, and the layout with what the columns that were left out show."""
    row_numbers = [name for name in layout.row_numbers if name not in categorical]
    if row_numbers:
        note(f"Left out, because they only number the rows: {', '.join(row_numbers)}.")
    unused = [*layout.ignored, *table.aside, *layout.dates, *row_numbers]
    inputs = table.frame.drop(columns=unused, errors="ignore")  # Parquet leaves some unread.
    amounts = inputs.drop(columns=categorical, errors="ignore")
    if reading.labels == "number":
        amounts = amounts.join(table.frame[titles])
    decimal = reading.decimal or values.decimal_mark(amounts, table.separator)
    fitted = columns.fit(inputs, leading, decimal, categorical, reading.date_order)
    names = list(inputs.columns.intersection([column["name"] for column in fitted], sort=False))
    left_out = inputs.drop(columns=names)
    told_apart = any(column.nunique() > 0.9 * len(column) for _, column in left_out.items())
    preprocessing = {"kind": "table", "decimal": decimal, "columns": fitted, "names": names}
    return preprocessing | layout.record, replace(layout, told_apart=told_apart)


def _labels(
    frame: pd.DataFrame,
    what: str,
    reading: Reading,
    decimal: str,
    classes: tuple[str, ...] | None = None,
) -> tuple[Tensor, tuple[str, ...]]:
    given = frame
    if reading.labels != "flags":
        given, what = frame.iloc[:, 0], f"{what} {frame.columns[0]}"
    labels, classes = read_labels(given, reading.labels, what, reading.spelling, decimal, classes)
    return torch.from_numpy(labels), classes


# New rows. Their columns may come in any order, and others are ignored.


NewRows = tuple[Examples | np.ndarray, list[int]]
"""The inputs and each row's line. A network that took a DataFrame as it was gets an array."""


def read_new(
    given: Path | pd.DataFrame, preprocessing: dict[str, Any], reading: Reading, first_row: int = 0
) -> NewRows:
    """A DataFrame's rows are numbered from `first_row`."""
    table = files.read(given, _new_request(preprocessing, reading), first_row)
    return _new_part(table, table, preprocessing, reading)


def read_new_in_parts(
    path: Path, preprocessing: dict[str, Any], reading: Reading
) -> Iterator[tuple[NewRows, int]]:
    """Each part, with the file's number of rows. A first pass finds that, and the file's format."""
    request = _new_request(preprocessing, reading)
    tables = parts.read(path, request)
    first = list(islice(tables, 2))
    if len(first) == 1:
        yield _new_part(first[0], first[0], preprocessing, reading), len(first[0].frame)
        return
    fitted = preprocessing.get("columns", ()) if preprocessing["kind"] == "table" else ()
    numbers = [c["name"] for c in fitted if "scaling" in c] if fitted else request.expected
    days = [column["name"] for column in fitted if "date" in column]
    whole, rows = parts.format_of(chain(first, tables), numbers, days, request)
    last: list[int] = []
    for table in parts.read(path, request):
        # In JSON Lines, no row of a part need have a key that the others have.
        absent = {name: np.nan for name in whole.frame if name not in table.frame}
        filled = replace(table, frame=table.frame.assign(**absent))
        found, lines = _new_part(filled, whole, preprocessing, reading, last)
        yield (found, lines), rows
        last = lines[-1:]


def _new_request(preprocessing: dict[str, Any], reading: Reading) -> Request:
    return Request(
        expected=preprocessing.get("names") or [c["name"] for c in preprocessing["columns"]],
        encoding=reading.encoding,
        sheet=reading.sheet,
        only=True,
        keeps_gaps=True,
        widest_header=preprocessing.get("widest_header", False),
    )


def _new_part(
    table: Table,
    whole: Table,
    preprocessing: dict[str, Any],
    reading: Reading,
    above: Sequence[int] = (),
) -> NewRows:
    """`whole` shows the file's format. `above` has the line of the row before this part."""
    lines = table.frame.index.tolist()
    if table.frame.shape[1] == 1:
        for line, following in pairwise([*above, *lines]):
            if following > line + 1:
                raise PBPriorError(
                    f"Line {line + 1} of {table.name} starts no row. In a file of one column, a "
                    "blank line may be a missing value. Write NA there, or remove the line."
                )
    if preprocessing["kind"] == "table":
        return _new_rows(table, whole, preprocessing, reading), lines
    return _new_numbers(table, whole, preprocessing["names"], reading), lines


def _new_rows(
    table: Table, whole: Table, preprocessing: dict[str, Any], reading: Reading
) -> Examples:
    fitted, usual = preprocessing["columns"], preprocessing["decimal"]
    frame, telling = (t.select([column["name"] for column in fitted]) for t in (table, whole))
    require(len(frame) > 0, f"{table.name} has no rows below its header. Give at least one.")
    amounts = telling[[column["name"] for column in fitted if "scaling" in column]]
    decimal = reading.decimal or values.decimal_mark(amounts, table.separator, usual)
    order_of = partial(dates.order_of, declared=reading.date_order, is_new=True)
    fitted = [
        c | {"date": order_of(telling[c["name"]], usual=c["date"])} if "date" in c else c
        for c in fitted
    ]
    return encode(frame, fitted, decimal)


def _new_numbers(table: Table, whole: Table, names: Sequence[str], reading: Reading) -> np.ndarray:
    frame, telling = (
        t.select(names).apply(lambda series: series.replace(_TRUTHS)) for t in (table, whole)
    )
    decimal = reading.decimal or values.decimal_mark(telling, table.separator, "point")
    found = np.stack([columns.checked_numbers(frame[n], {}, decimal) for n in names], axis=1)
    gaps = np.argwhere(np.isnan(found))
    if len(gaps):
        row, place = gaps[0]
        raise PBPriorError(
            f"The column {names[place]} is empty in row {frame.index[row]}, and this network takes "
            "no missing values. Fill them in."
        )
    return found


# From fitted columns to inputs.


def encode(
    frame: pd.DataFrame,
    fitted: Sequence[Column],
    decimal: str,
    is_new: bool = True,
) -> "Encoded":
    """The cells of new rows are checked. Those of others have been, by `columns.fit`."""
    parts: list[tuple[np.ndarray, np.ndarray | int]] = []
    identities = np.empty((len(fitted), len(frame)))
    texts = {}
    width = 0
    for place, column in enumerate(fitted):
        series = frame[column["name"]]
        if "categories" in column:
            codes, names, written = columns.category_names(series, decimal, column)
            texts[place] = written, codes.astype(np.int32)
            found = pd.Index(column["categories"]).get_indexer(names)[codes]
            parts.append((found >= 0, (width + found.clip(0)).astype(np.int32)))
            width += len(column["categories"])
        else:
            if is_new:
                found = columns.checked_numbers(series, column, decimal)
            else:
                found = columns.numbers_in(series, column, decimal)[0]
            parts.append((columns.scaled(found, **column["scaling"]).astype(np.float32), width))
            width += 1
            if column["flag_missing"]:
                parts.append((np.isnan(found), width))
                width += 1
        # For the hash: one spelling for zero, and a number in place of NaN.
        np.fmin(found + 0.0, np.finfo(float).max, out=identities[place])
    return Encoded(parts, width, identities, texts)


class Encoded(Examples):
    """Categories are spread over their inputs a batch at a time. Every label is 0.

    Args:
        parts: For each column or flag: its values, and the input that each of them goes to.
        identities: For each column, its numbers or the places of its categories.
        texts: For each column of categories, by its place: its distinct cells, and each row's.
    """

    def __init__(
        self,
        parts: Sequence[tuple[np.ndarray, np.ndarray | int]],
        width: int,
        identities: np.ndarray,
        texts: dict[int, tuple[list[str], np.ndarray]],
    ) -> None:
        rows = identities.shape[1]
        self.texts, self.width = texts, width
        self.labels = torch.zeros(rows, dtype=torch.long)
        self.identities = torch.from_numpy(identities).T
        self.values = _side_by_side([found for found, _ in parts], np.float32)
        self.places = None
        if width > len(parts):
            self.places = _side_by_side([np.broadcast_to(to, rows) for _, to in parts], np.int32)

    def inputs(self, positions: Tensor) -> Tensor:
        found = self.values.index_select(0, positions)
        if self.places is None:
            return found
        places = self.places.index_select(0, positions).long()
        return found.new_zeros(len(found), self.width).scatter_(1, places, found)

    def identity(self, positions: Tensor) -> Tensor:
        return self.identities[positions]

    def raw(self, positions: Tensor) -> tuple[Tensor, ...]:
        """Numbers with NaN for a gap, and each text as a row of code points."""
        numbers = self.identities[positions]
        found = list(numbers.where(numbers < np.finfo(float).max, np.nan).unbind(1))
        for place, (distinct, codes) in self.texts.items():
            texts = np.array([distinct[code] for code in codes[positions.numpy()]])
            found[place] = torch.from_numpy(texts.view(np.int32).reshape(len(texts), -1))
        return tuple(found)


def _side_by_side(columns: Sequence[np.ndarray], dtype: type) -> Tensor:
    return torch.from_numpy(np.array(columns, dtype=dtype).T.copy())
