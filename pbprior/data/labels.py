"""Labels and predictions as classes, as numbers, or as rows of yes-or-no flags. No torch."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any

import numpy as np

from pbprior.base.errors import PBPriorError, note, require
from pbprior.bounds.fields import LabelKind
from pbprior.bounds.rates import INVALID
from pbprior.data import names
from pbprior.data.names import NUMBER, Spelling, loosely, multi_label, require_one_spelling

MOST_CLASSES = 10_000
_REGRESSION = (
    'give --risk.kind absolute_error or outside_tolerance (in Python, risk="absolute_error")'
)
DECLARED_BY_THE_DATA = "the list of classes is known in advance, as the one that the data shows."
_LARGEST = 1e30
_FLAGS = {"0": 0, "no": 0, "n": 0, "f": 0, "1": 1, "yes": 1, "y": 1, "t": 1}


def read_labels(
    given: Any,
    kind: LabelKind,
    what: str,
    spelling: Spelling,
    decimal: str | None = None,
    classes: tuple[str, ...] | None = None,
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The labels of any source, and the names of the classes or of the flags.

    Args:
        what: What a message calls them.
        decimal: A table's decimal mark, if the labels are its cells.
        classes: Those of the training data, if these are the labels of a test set.
    """
    if kind == "number":
        return numbers_of(given, what, decimal), ()
    if kind == "flags":
        flags, titles = flags_of(given, what, decimal)
        require(
            classes is None or len(classes) == len(titles),
            f"{what} has other labels. Use two parts of one data set.",
        )
        return flags, titles
    found = names.named(given, what, decimal, spelling)
    if classes is None:
        classes = classes_to_learn(found.counts(), what, spelling)
        # Whole numbers in an array are the model's own class numbers, so none is skipped.
        are_own = not decimal and given.dtype.kind in "biuf" and all(map(str.isdigit, classes))
        if are_own and int(classes[-1]) < MOST_CLASSES:
            classes = tuple(str(number) for number in range(int(classes[-1]) + 1))
    return numbered(found.names, classes, what)[found.codes], classes


def classes_to_learn(counts: Counter[str], what: str, spelling: Spelling) -> tuple[str, ...]:
    examples = ", ".join(islice(counts, 4))
    require(
        len(counts) > 1,
        f"{what} has a single class ({examples}), so there is nothing to classify. "
        "Check that it is the label.",
    )
    sparse = len(counts) > 20 and len(counts) > counts.total() / 5
    are_numbers = all(map(NUMBER.fullmatch, counts))
    if are_numbers and (sparse or len(counts) > (1000 if _are_whole(counts) else 10)):
        raise continuous(counts, what)
    if are_numbers and len(counts) > 10:
        note(
            f"{what} has {len(counts):,} different numbers, which are trained as so many classes. "
            f"If they are amounts, {_REGRESSION}."
        )
    require(
        not sparse and len(counts) <= MOST_CLASSES,
        f"{what} has {len(counts):,} different values in {counts.total():,} examples, such as "
        f"{examples}. That is too many classes to learn. Check that it is the label.",
    )
    return classes_of(counts, what, spelling)


def classes_of(counts: Counter[str], what: str, spelling: Spelling) -> tuple[str, ...]:
    """Sorted, so that their order in the data leaves no trace."""
    _require_single_label(counts, what)
    require_one_spelling(list(counts), list(map(loosely, counts)), what, "class", spelling)
    if once := [label for label, count in counts.items() if count == 1]:
        note(f"{what} has classes with one example, too few to learn or to claim much: {once[:5]}.")
    return tuple(sorted(counts, key=int) if _are_whole(counts) else sorted(counts))


def _are_whole(labels: Collection[str]) -> bool:
    return all(label.removeprefix("-").isdecimal() for label in labels)


def continuous(labels: Collection[str], what: str) -> PBPriorError:
    return PBPriorError(
        f"{what} looks continuous: it has {len(labels):,} different numbers, such as "
        f"{', '.join(islice(labels, 4))}. For a regression, {_REGRESSION}. Otherwise name the "
        "column of classes."
    )


def _require_single_label(labels: Collection[str], what: str) -> None:
    """Refuses a label like "rain;wind" whose parts also occur alone."""
    parts = {x: {part.strip("[]{}()'\" ") for part in re.split(r"[;|,]", x)} for x in labels}
    alone = {part for found in parts.values() if len(found) == 1 for part in found}
    if any(
        len(found) > 1 and found <= alone and not NUMBER.fullmatch(x) for x, found in parts.items()
    ):
        raise multi_label(what)


def numbered(labels: Sequence[str], classes: Sequence[str], what: str) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    unknown = sorted(set(labels) - set(numbers))
    require(
        not unknown,
        f"{what} has classes that the training data lacks: {', '.join(unknown[:5])}. "
        "Use two parts of one data set.",
    )
    return np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))


def numbers_of(given: Any, what: str, decimal: str | None, finite: bool = True) -> np.ndarray:
    """The values in float64. With a `decimal` mark, they are a table's cells."""
    import pandas as pd

    from pbprior.data.tables import values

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
    if is_text.any():
        row = int(is_text.argmax())
        raise PBPriorError(
            f"{what} is the text {column.iloc[row]!r} in {names.place(given, row, decimal)}, and "
            "this needs a number. Write each as a plain number."
        )
    bad = np.flatnonzero(~(abs(numbers) <= _LARGEST))
    if finite and len(bad):
        raise PBPriorError(
            f"{what} is missing, not finite or beyond 1e30 in {len(bad):,} rows, first in "
            f"{names.place(given, bad[0], decimal)}. Give each a finite number."
        )
    return numbers + 0.0  # This turns -0 into 0, so that both have one hash.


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
