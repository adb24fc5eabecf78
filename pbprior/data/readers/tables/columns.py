"""From columns to a network's inputs. Only `fit` learns anything, and only from the slice."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pbprior.base.caveats import caveat
from pbprior.data.examples import Tensors
from pbprior.data.readers.tables import cells
from pbprior.data.readers.tables.scaling import Scaling
from pbprior.errors import PBPriorError, require

MOST_CATEGORIES = 200
# Below this share of numbers, a column is text. Above it, any text in it is a mistake.
_NUMERIC_SHARE = 0.75
_LARGEST = 1e300

Column = dict[str, Any]
"""`name`, and either `categories`, or `scaling` and `flag_missing`."""


def frame_of(array: np.ndarray) -> pd.DataFrame:
    require(array.ndim == 2, f"The array has the shape {array.shape}. Give rows and columns.")
    return pd.DataFrame(array.astype(float), columns=[str(i) for i in range(array.shape[1])])


def fit(
    frame: pd.DataFrame, leading: Tensor, decimal: str, categorical: Sequence[str]
) -> list[Column]:
    """Sorted by name, so that the order of the file's columns does not matter."""
    seen = frame.iloc[leading.numpy()]
    fitted = {
        name: _fit_column(seen[name], decimal, name in categorical)
        for name in sorted(frame.columns, key=cells.key)
    }
    if useless := [name for name, column in fitted.items() if column is None]:
        caveat(
            f"Left out, because in the {len(seen)} rows set aside for preprocessing they are empty "
            f"or never repeat a text: {', '.join(useless)}."
        )
    columns = [{"name": name, **column} for name, column in fitted.items() if column]
    require(len(columns) > 0, "No column is left to predict from. Add one, or ignore fewer.")
    return columns


def _fit_column(column: pd.Series, decimal: str, is_categorical: bool) -> Column | None:
    values, is_text = _numbers(column, decimal)
    present = values[~np.isnan(values)]
    if not is_categorical and len(present) > _NUMERIC_SHARE * (len(present) + is_text.sum()):
        _require_finite(column, values)
        return {
            "scaling": asdict(Scaling.fitted(present)),
            "flag_missing": len(present) < len(values),
        }
    counts = Counter(names(column, decimal, keep_missing=False))
    # A text seen once may be an identifier. Like an unseen one, it gets no input of its own.
    common = sorted((-count, name) for name, count in counts.items() if count > 1)
    categories = sorted(name for _, name in common[:MOST_CATEGORIES])
    return {"categories": categories} if any(categories) else None


def encode(frame: pd.DataFrame, columns: Sequence[Column], decimal: str) -> Tensors:
    """The inputs, with every label 0."""
    present = {cells.key(name): name for name in frame.columns}
    missing = [column["name"] for column in columns if cells.key(column["name"]) not in present]
    require(
        not missing,
        f"The table lacks the column {', '.join(missing)}. It has {', '.join(frame.columns)}.",
    )
    parts, identities = [], []
    for column in columns:
        series = frame[present[cells.key(column["name"])]]
        if "categories" in column:
            found = names(series, decimal, keep_missing=False)
            values = pd.Index(column["categories"]).get_indexer(found)
            parts.append(values[:, None] == np.arange(len(column["categories"])))
        else:
            values, is_text = _numbers(series, decimal)
            _require_numbers(series, is_text)
            _require_finite(series, values)
            parts.append(Scaling(**column["scaling"])(values)[:, None].astype(np.float32))
            if column["flag_missing"]:
                parts.append(np.isnan(values)[:, None])
        identities.append(np.nan_to_num(values + 0.0, nan=np.finfo(float).max))
    return Tensors(
        torch.from_numpy(np.hstack(parts, dtype=np.float32)),
        torch.zeros(len(frame), dtype=torch.long),
        torch.from_numpy(np.stack(identities, axis=1)),
    )


def names(column: pd.Series, decimal: str, keep_missing: bool) -> list[str]:
    """With `keep_missing`, a word such as None is a name. Without, it becomes ""."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    known = [
        cells.name(cell, decimal) if keep_missing or not cells.is_missing(cell) else ""
        for cell in distinct
    ]
    return [known[code] for code in codes]


def _numbers(column: pd.Series, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, with NaN where there is none, and which cells hold text."""
    if column.dtype == float:
        return column.to_numpy(), np.zeros(len(column), dtype=bool)
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    parsed = [cells.number(cell, decimal) for cell in distinct]
    is_text = np.array([value is None for value in parsed], dtype=bool)
    return np.array(parsed, dtype=float)[codes], is_text[codes]


def _require_numbers(column: pd.Series, is_text: np.ndarray) -> None:
    if is_text.any():
        row = is_text.argmax()
        raise PBPriorError(
            f"The column {column.name} holds numbers, but row {column.index[row]} has "
            f"{column.iloc[row]!r}. Mend or empty that cell, or name the column in "
            "--data.categorical or --data.ignore."
        )


def _require_finite(column: pd.Series, values: np.ndarray) -> None:
    rows = column.index[np.abs(values) > _LARGEST]
    require(
        len(rows) == 0,
        f"The column {column.name} has an infinite value in row {min(rows, default=0)}. "
        "Replace it with a number, or leave the cell empty.",
    )
