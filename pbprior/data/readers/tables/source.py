"""A table with a label column, as examples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pbprior.base.caveats import caveat
from pbprior.data.examples import Examples, Source
from pbprior.data.readers import labels as labelling
from pbprior.data.readers.groups import group_numbers
from pbprior.data.readers.tables import cells, columns, dependence, encoding, files, values
from pbprior.data.readers.tables.shape import Request
from pbprior.data.reading import Reading
from pbprior.errors import PBPriorError, require

READER = 2
_FIRST_NO_LABEL = {"", "?", "NaN", "nan", "#N/A", "NULL"}
_TRUTHS = {"false": "0", "False": "0", "FALSE": "0", "true": "1", "True": "1", "TRUE": "1"}
_MAY_BE_CLASSES = {"na", "none", "nan", "nat"}  # North America, no finding, and two names.


def opened(given: Path | pd.DataFrame, expected: Sequence[str], reading: Reading) -> files.Table:
    if isinstance(given, pd.DataFrame):
        return files.of_frame(given)
    return files.read(given, Request(expected, reading.encoding, reading.sheet, _is_old(reading)))


def _is_old(reading: Reading) -> bool:
    stored = reading.stored or {}
    return stored.get("kind") == "table" and "reader" not in stored


def load(
    given: Path | pd.DataFrame, reading: Reading, test: Any = None, groups: Any = None
) -> Source:
    """`groups` are given row by row, in place of a column's name."""
    table = opened(given, [reading.label] if reading.label else [], reading)
    frame = table.frame
    require(
        reading.label is not None,
        "Name the column that holds the class, with --data.label (in Python, label=). "
        + table.listing,
    )
    (label,) = table.find("data.label", [reading.label or ""])
    categorical = table.find("data.categorical", reading.categorical)
    features = frame.drop(columns=[label, *table.find("data.ignore", reading.ignore)])
    for group in table.find("data.group", [reading.group] if reading.group else []):
        require(
            group != label, "data.group is the label. Name the column of patients or customers."
        )
        codes, names = values.names(frame[group], "point", keep_missing=False)
        groups = np.array(names, dtype=object)[codes]
        features = features.drop(columns=group, errors="ignore")
    if groups is not None:
        what = f"The column {reading.group}" if reading.group else "The group"
        groups = group_numbers(groups, len(frame), what)
    leading = replace(reading.shuffle, groups=groups).leading_slice(len(frame)).numpy()
    dependence.warn(frame.drop(columns=label), "--data.group" if groups is None else None)

    converted = values.converted(features)
    preprocessing = reading.stored or _fitted(
        features, converted, leading, categorical, table, reading
    )
    fitted, decimal = preprocessing["columns"], preprocessing["decimal"]
    codes, names = _labels(frame[label], table.name, decimal, _is_old(reading))
    classes = labelling.classes_of(
        values.counts(codes, names), f"The column {label}", reading.case_sensitive
    )
    examples = encoding.encode(features, fitted, decimal, reading.date_order, converted)
    examples.labels = torch.from_numpy(labelling.numbered(names, classes, label)[codes])
    _warn_of_row_numbers(fitted, examples.identities.numpy())
    tests = None
    if test is not None:
        other = opened(test, [label], reading)
        tests = new_rows(other, preprocessing, reading)
        codes, names = _labels(
            other.frame[other.find("label", [label])[0]], "the test set", decimal
        )
        tests.labels = torch.from_numpy(labelling.numbered(names, classes, "The test set")[codes])
    return Source(
        table.name,
        examples,
        tests,
        classes,
        preprocessing,
        len(leading),
        (labelling.DECLARED_BY_THE_DATA,),
        groups=groups,
        label=label,
    )


def _fitted(
    features: pd.DataFrame,
    converted: values.Converted,
    leading: np.ndarray,
    categorical: Sequence[str],
    table: files.Table,
    reading: Reading,
) -> dict[str, Any]:
    decimal = reading.decimal or values.decimal_mark(
        features, categorical, table.separator, converted=converted
    )
    fitted = columns.fit(features, leading, decimal, categorical, reading.date_order)
    order = [name for name in features.columns if name in {column["name"] for column in fitted}]
    return {
        "kind": "table",
        "reader": READER,
        "decimal": decimal,
        "columns": fitted,
        "names": order,
    }


def _labels(
    column: pd.Series, table: str, decimal: str, is_old: bool = False
) -> tuple[np.ndarray, list[str]]:
    codes, names = values.names(column, decimal, keep_missing=True)
    _require_distinct_codes(column, names)
    no_label = {name for name in names if cells.is_missing(name)}
    # Beside numbers, NA is how R writes a missing label. Beside names, it may be a class.
    if not all(n in ("true", "false") or cells.number(n, "point") is not None for n in names):
        classes = _MAY_BE_CLASSES | ({"-", "--"} if "+" in names else set())
        newer = set() if is_old else {name for name in no_label if name.casefold() not in classes}
        no_label = _FIRST_NO_LABEL | newer
    empty = np.flatnonzero(np.array([name in no_label for name in names])[codes])
    if len(empty):
        written = names[codes[empty[0]]]
        raise PBPriorError(
            f"The label {column.name} is missing or empty in {len(empty)} rows of {table}, first "
            f"in row {column.index[empty[0]]}{written and f' ({written})'}. Fill them in, or "
            "remove those rows.",
        )
    return codes, names


def new_rows(table: files.Table, preprocessing: dict[str, Any], reading: Reading) -> Examples:
    """Columns may come in any order, and others are ignored."""
    fitted, frame = preprocessing["columns"], table.frame
    require(len(frame) > 0, f"{table.name} has no rows below its header. Give at least one.")
    numeric = {cells.key(column["name"]) for column in fitted if "scaling" in column}
    others = [name for name in frame.columns if cells.key(name) not in numeric]
    usual = preprocessing["decimal"]
    decimal = reading.decimal or values.decimal_mark(frame, others, table.separator, usual)
    for column in (column for column in fitted if "categories" in column):
        (series,) = encoding.named(frame, [column["name"]])
        found = set(columns.category_names(series, decimal, column)[1])
        if unseen := sorted(found - {"", *column["categories"]})[:5]:
            caveat(f"The column {series.name} has values that the network does not know: {unseen}.")
    return encoding.encode(frame, fitted, decimal, reading.date_order)


def new_numbers(table: files.Table, names: Sequence[str], reading: Reading) -> np.ndarray:
    """For a network that took the columns of a DataFrame as they were."""
    chosen = [series.replace(_TRUTHS) for series in encoding.named(table.frame, names)]
    decimal = reading.decimal or values.decimal_mark(pd.concat(chosen, axis=1), (), table.separator)
    return np.stack([encoding.numbers(series, {}, decimal) for series in chosen], axis=1)


def _warn_of_row_numbers(fitted: Sequence[columns.Column], found: np.ndarray) -> None:
    for column, numbers in zip(fitted, found.T, strict=True):
        rises = (numbers[1:] > numbers[:-1]).all()
        if "date" not in column and (rises or (numbers[1:] < numbers[:-1]).all()):
            caveat(
                f"The column {column['name']} {'rises' if rises else 'falls'} with every row. "
                "If it is a row number or a time, new data will differ and the bound will not "
                "apply: use --data.ignore."
            )


def _require_distinct_codes(labels: pd.Series, names: Sequence[str]) -> None:
    """1 and 1.0 are one class, but 1.1 and 1.10 may be two."""
    spellings: dict[str, Any] = {}
    for cell, name in zip(labels.unique().tolist(), names, strict=True):
        other = spellings.setdefault(name, cell)
        require(
            "." not in name or other == cell,
            f"The label {labels.name} has both {other} and {cell}. Spell a class one way, or put "
            "a letter before each code.",
        )
