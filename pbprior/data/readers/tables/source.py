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
from pbprior.data.readers.tables import cells, columns, dependence, files
from pbprior.data.reading import Reading
from pbprior.errors import require

_NO_LABEL = {"", "?", "NaN", "nan", "#N/A", "NULL"}


def load(path: Path, reading: Reading) -> Source:
    table = files.read(path, [reading.label] if reading.label else [], reading.encoding)
    frame = table.frame
    require(
        reading.label is not None,
        f"Name the column that holds the class, with --data.label. {files.listing(path, frame)}",
    )
    (label,) = files.find(path, frame, "data.label", [reading.label or ""])
    categorical = files.find(path, frame, "data.categorical", reading.categorical)
    features = frame.drop(columns=[label, *files.find(path, frame, "data.ignore", reading.ignore)])
    groups = None
    for group in files.find(path, frame, "data.group", [reading.group] if reading.group else []):
        require(
            group != label, "data.group is the label. Name the column of patients or customers."
        )
        names = columns.names(frame[group], "point", keep_missing=False)
        groups = group_numbers(names, len(frame), f"The column {group}")
        features = features.drop(columns=group, errors="ignore")
    leading = replace(reading.shuffle, groups=groups).leading_slice(len(frame))
    dependence.warn(frame.drop(columns=label), None if reading.group else "--data.group")
    decimal = reading.decimal or _decimal_mark(features, categorical, table.separator)

    names = columns.names(frame[label], decimal, keep_missing=True)
    _require_distinct_codes(frame[label], decimal)
    words = {name for name in set(names) if cells.is_missing(name)}
    # Beside numbers, NA is how R writes a missing label. Beside names, it may be a class.
    coded = all(n in ("true", "false") or cells.number(n, "point") is not None for n in set(names))
    no_label = words if coded else _NO_LABEL
    empty = [line for line, name in zip(frame.index, names, strict=True) if name in no_label]
    require(
        not empty,
        f"The label {label} is empty in {len(empty)} rows of {path}, first in row "
        f"{min(empty, default=0)}. Fill them in, or remove those rows.",
    )
    classes = labelling.classes_of(names, f"The column {label}")
    fitted = columns.fit(features, leading, decimal, categorical)
    examples = columns.encode(features, fitted, decimal)
    examples.labels = torch.from_numpy(labelling.numbered(names, classes, label))
    _warn_of_row_numbers(fitted, np.asarray(examples.identities))
    preprocessing = {"kind": "table", "decimal": decimal, "columns": fitted}
    assumptions = (labelling.DECLARED_BY_THE_DATA,)
    return Source(
        path.name,
        examples,
        None,
        classes,
        preprocessing,
        len(leading),
        assumptions,
        groups=groups,
        label=label,
    )


def read_unlabelled(
    path: Path, preprocessing: dict[str, Any], reading: Reading
) -> tuple[Examples, list[int]]:
    """The rows, and their line numbers. Columns may come in any order, and others are ignored."""
    fitted = preprocessing["columns"]
    table = files.read(path, [column["name"] for column in fitted], reading.encoding)
    require(len(table.frame) > 0, f"{path} has no rows below its header. Give at least one.")
    numeric = {cells.key(column["name"]) for column in fitted if "scaling" in column}
    others = [name for name in table.frame.columns if cells.key(name) not in numeric]
    decimal = reading.decimal or _decimal_mark(
        table.frame, others, table.separator, preprocessing["decimal"]
    )
    _warn_of_unseen_categories(table.frame, fitted, decimal)
    return columns.encode(table.frame, fitted, decimal), table.frame.index.tolist()


def _decimal_mark(
    frame: pd.DataFrame, categorical: Sequence[str], separator: str, usual: str = "point"
) -> str:
    texts = (
        (name, cell)
        for name, column in frame.items()
        if name not in categorical and column.dtype == object and _mostly_numbers(column)
        for cell in column.unique()
        if isinstance(cell, str)
    )
    return cells.decimal_mark(texts, separator, usual)


def _warn_of_row_numbers(fitted: Sequence[columns.Column], values: np.ndarray) -> None:
    for column, numbers in zip(fitted, values.T, strict=True):
        rises = (numbers[1:] > numbers[:-1]).all()
        if rises or (numbers[1:] < numbers[:-1]).all():
            caveat(
                f"The column {column['name']} {'rises' if rises else 'falls'} with every row. "
                "If it is a row number or a time, new data will differ and the bound will not "
                "apply: use --data.ignore."
            )


def _mostly_numbers(column: pd.Series) -> bool:
    first = column.unique()[:100]
    marks = ("point", "comma")
    return sum(any(cells.number(c, m) is not None for m in marks) for c in first) > len(first) / 2


def _require_distinct_codes(labels: pd.Series, decimal: str) -> None:
    """1 and 1.0 are one class, but 1.1 and 1.10 may be two."""
    spellings: dict[str, Any] = {}
    for cell in labels.unique():
        name = cells.name(cell, decimal)
        other = spellings.setdefault(name, cell)
        require(
            "." not in name or other == cell,
            f"The label {labels.name} has both {other} and {cell}. Spell a class one way, or put "
            "a letter before each code.",
        )


def _warn_of_unseen_categories(
    frame: pd.DataFrame, fitted: Sequence[columns.Column], decimal: str
) -> None:
    known = {cells.key(c["name"]): c["categories"] for c in fitted if "categories" in c}
    for name in (name for name in frame.columns if cells.key(name) in known):
        values = set(columns.names(frame[name], decimal, keep_missing=False))
        if unseen := sorted(values - {"", *known[cells.key(name)]}):
            message = f"The column {name} has values that the network does not know: {unseen[:5]}."
            caveat(message)
