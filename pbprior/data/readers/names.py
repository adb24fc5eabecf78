"""A column of labels, predictions or groups, from a file or from Python, as names. No torch."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pbprior.base.notes import caveat
from pbprior.data.readers.tables import cells
from pbprior.errors import PBPriorError, require

NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
# How a spreadsheet or a float writes a long identifier, after its last digits are lost.
_ROUNDED = re.compile(r"-?(\d([.,]\d+)?[eE]\+(1[1-9]|[2-9]\d)|\d{16}\.0)")
_NO_VALUE = cells.MISSING | {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}


class Named(NamedTuple):
    """`codes` has each row's place in `names`. `spellings` pairs each text with its name."""

    codes: np.ndarray
    names: list[str]
    spellings: Iterator[tuple[str, str]]

    def counts(self) -> Counter[str]:
        return Counter(dict(zip(self.names, np.bincount(self.codes).tolist(), strict=True)))


def as_array(values: Any) -> np.ndarray:
    """With no number rounded. A tensor may have a gradient, and any type and device."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.float() if "bfloat" in str(values.dtype) else values).numpy()
    if np.ma.is_masked(values):
        values = values.tolist()
    if isinstance(values, list | tuple):
        kinds = set(map(type, values))
        if any(hasattr(kind, "detach") for kind in kinds):
            values = list(map(as_array, values))
        elif str in kinds or any(type(v) is int and abs(v) > 2**53 for v in values):
            return np.array(values, dtype=object)
    array = np.asarray(values)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def coded(values: Any, what: str) -> tuple[np.ndarray, list[str]]:
    """Each row's place in a list of the values as they are written. A missing one is ""."""
    import pandas as pd  # Slow to import.

    try:
        column = values if isinstance(values, pd.Series) else one_each(as_array(values), what)
        codes, distinct = pd.factorize(column)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise error if isinstance(error, PBPriorError) else multi_label(what) from None
    written = [value if type(value) is str else _written(value) for value in distinct.tolist()]
    return (codes % (len(written) + 1), [*written, ""]) if (codes < 0).any() else (codes, written)


def _written(value: Any) -> str:
    """1, 1.0 and True are written alike."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int | float) and value % 1 == 0 and abs(value) < 2**53:
        return str(int(value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def named(
    values: Any, what: str, decimal: str | None, trusted: bool = False, are_classes: bool = True
) -> Named:
    """Labels or groups. With a `decimal` mark they are a table's cells, and otherwise as given.

    `trusted` ones belong to a stored run, whose hash shows that they are those it accepted.
    """
    import pandas as pd

    codes, written = coded(values, what)
    names = [_cell_name(text, decimal) for text in written] if decimal else written
    if not trusted:
        if missing := _missing(names, what, are_classes):
            rows = np.flatnonzero(np.array([name in missing for name in names])[codes])
            word = names[codes[rows[0]]]
            raise PBPriorError(
                f"{what} is missing or empty in {len(rows):,} rows, first in "
                f"{place(values, rows[0], decimal)}{word and f' ({word})'}. Fill them in, or "
                "remove those rows."
            )
        for text in filter(_ROUNDED.fullmatch, written):
            raise PBPriorError(
                f"{what} has {text}, a long number that may have been rounded, so that several "
                "became one. Keep such identifiers as integers or as text, with every digit."
            )
        require_distinct_codes(zip(written, names, strict=True), what)
    merged, distinct = pd.factorize(np.array(names, dtype=object))
    return Named(merged[codes], distinct.tolist(), zip(written, names, strict=True))


def place(values: Any, row: int, decimal: str | None) -> str:
    return f"row {values.index[row]}" if decimal else f"example [{row}], counted from 0"


def _cell_name(text: str, decimal: str) -> str:
    """Keeps a cell like 2E1 as text, since programs write numbers as 2E+1 or 2.0E1."""
    is_code = text.isalnum() and text.lower() not in ("true", "false")
    return text if is_code else cells.name(text, decimal)


def meaning(text: str, decimal: str | None = None) -> str:
    """A key under which 1, 1.0, 1,0 and True are equal."""
    name = cells.clean(text)
    if not _ROUNDED.fullmatch(name):
        name = _cell_name(name, decimal or "point")
        name = _cell_name(name, "comma" if "," in name else "point")
    return {"false": "0", "true": "1"}.get(name, name)


def _missing(names: Sequence[str], what: str, are_classes: bool) -> set[str]:
    """Beside numbers, NA is how R writes a missing label. Beside names, it may be North America."""
    words = {name for name in names if name.strip().casefold() in _NO_VALUE}
    others = set(names) - words if words else set()
    if all(NUMBER.fullmatch(meaning(name)) for name in others):
        return words
    words -= {"Nan", "Nat"}  # These are also people's first names.
    has_signs = any(len(name) == 1 and not name.isalnum() for name in others)
    allowed = {"na", "none", "nat", *(("-", "--", ".", "?") if has_signs else ())}
    kept = {word for word in words if are_classes and word.casefold() in allowed} - {"NaT"}
    for word in sorted(kept):
        caveat(
            f"{what} has {word}, which is read as a class. If it stands for a missing value, the "
            "bound is false: remove those rows. Otherwise rename the class."
        )
    return words - kept


def require_distinct_codes(spellings: Iterable[tuple[str, str]], what: str) -> None:
    """1 and 1.0 have one name, but the codes 250.1 and 250.10 may be two."""
    first: dict[str, str] = {}
    for text, name in spellings:
        if ("." in text or "," in text) and NUMBER.fullmatch(text := text.strip()):
            other = first.setdefault(name, text)
            if other.replace(",", ".") != text.replace(",", "."):
                message = f"{what} has both {other} and {text}, which are equal as numbers. Spell "
                message += "it one way. If they are two codes, put a letter before each."
                require("." not in name, message)
                caveat(message)


def twins(names: Iterable[str], keys: Iterable[str]) -> str | None:
    """The first two names with one key, in words."""
    first: dict[str, str] = {}
    for name, key in zip(names, keys, strict=False):
        if (other := first.setdefault(key, name)) != name:
            return f"both {other!r} and {name!r}"
    return None


def warn_of_other_orders(*columns: Any) -> None:
    """pandas pairs rows by their index, and pbprior by their position."""
    indexes = [column.index for column in columns if hasattr(column, "iloc")]
    if any(not indexes[0].equals(index) and set(indexes[0]) == set(index) for index in indexes):
        caveat(
            "Two Series or DataFrames have the same index in different orders, and their rows are "
            "paired by position. If the index should pair them, the bound is false: use "
            "sort_index() on each. Otherwise give arrays."
        )


def one_each(labels: np.ndarray, what: str) -> np.ndarray:
    """A row with a single 1 among 0s stands for its place."""
    is_matrix = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"
    if is_matrix and np.isin(labels, (0, 1)).all():
        if (labels.sum(1) != 1).any():
            raise multi_label(what)
        return labels.argmax(1)
    require(
        labels.ndim > 0 and labels.size == len(labels),
        f"{what} has the shape {labels.shape}. Give one value for each example.",
    )
    return labels.reshape(-1)


def multi_label(what: str) -> PBPriorError:
    return PBPriorError(
        f"{what} gives some examples several classes. That is multi-label classification. Give "
        "each label a column of 0s and 1s, and add --risk.kind hamming (in Python, "
        'risk="hamming").'
    )
