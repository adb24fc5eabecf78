"""Labels and predictions that are no classes: numbers, and rows of yes-or-no flags. No torch."""

from typing import Any

import numpy as np

from pbprior.base.errors import PBPriorError, require
from pbprior.bounds.rates import INVALID
from pbprior.data.readers import names

_LARGEST = 1e30
_FLAGS = {"0": 0, "no": 0, "n": 0, "f": 0, "1": 1, "yes": 1, "y": 1, "t": 1}


def numbers_of(given: Any, what: str, decimal: str | None, finite: bool = True) -> np.ndarray:
    """The values in float64. With a `decimal` mark, they are a table's cells."""
    import pandas as pd

    from pbprior.data.readers.tables import values

    column = given
    if not decimal:
        array = names.as_array(given)
        require(
            array.ndim > 0 and array.size == len(array),
            f"{what} has the shape {array.shape}. Give one number for each example.",
        )
        require(array.dtype.kind in "biufOU", f"{what} is of type {array.dtype}. Give numbers.")
        array = array.reshape(-1)
        column = pd.Series(array, dtype=float if array.dtype.kind in "biuf" else object)
        column = column.where(column.notna(), np.nan)
    numbers, is_text = values.numbers(column, decimal or "point")
    for row in np.flatnonzero(is_text)[:1]:
        raise PBPriorError(
            f"{what} is the text {column.iloc[row]!r} in {names.place(given, row, decimal)}, and "
            "this needs a number. Write each as a plain number."
        )
    if finite and len(bad := np.flatnonzero(~(abs(numbers) <= _LARGEST))):
        raise PBPriorError(
            f"{what} is missing, not finite or beyond 1e30 in {len(bad):,} rows, first in "
            f"{names.place(given, bad[0], decimal)}. Give each a finite number."
        )
    return numbers + 0.0


def as_typed(numbers: np.ndarray) -> np.ndarray:
    """0.3 again, where short decimals have passed through float32 and become 0.30000001."""
    with np.errstate(over="ignore"):
        single = numbers.astype(np.float32)
    if not np.array_equal(single, numbers, equal_nan=True):
        return numbers
    short = np.char.mod("%.6g", numbers).astype(float)
    return short if np.array_equal(short.astype(np.float32), single, equal_nan=True) else numbers


def columns_of(given: Any) -> dict[str, Any]:
    """The columns of a DataFrame by name, or those of a matrix by number."""
    if hasattr(given, "columns"):
        return {str(name): column for name, column in given.items()}
    try:
        array = names.as_array(given)
    except ValueError as error:
        raise PBPriorError(
            "The rows differ in length. Give each a value for every column."
        ) from error
    return {str(j): column for j, column in enumerate(array.reshape(*array.shape[:1], -1).T)}


def flags_of(
    given: Any, what: str, decimal: str | None, complete: bool = True
) -> tuple[np.ndarray, tuple[str, ...]]:
    """A row of 0s and 1s for each example, and the flags' names. A gap may become INVALID."""
    columns, found = columns_of(given), []
    require(
        len(columns) > 1,
        f"{what} is a single column, and this risk is for several yes-or-no labels. Give a column "
        'for each, as in "[rain, wind]".',
    )
    known = _FLAGS if complete else _FLAGS | {"": INVALID}
    for name, column in columns.items():
        codes, written = names.coded(column, what)
        flags = [known.get(names.meaning(text, decimal).casefold()) for text in written]
        if None in flags:
            row = int((codes == flags.index(None)).argmax())
            raise PBPriorError(
                f"{what} {name} is {written[codes[row]] or 'missing'} in "
                f"{names.place(column, row, decimal)}. Give 0 or 1, or yes or no."
            )
        found.append(np.array(flags, dtype=np.float32)[codes])
    return np.stack(found, axis=1), tuple(columns)


def labels_of(
    kind: str, given: Any, what: str, decimal: str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """For the kinds number and flags. The names of the flags take the place of classes."""
    if kind == "flags":
        return flags_of(given, what, decimal)
    return numbers_of(given, what, decimal), ()
