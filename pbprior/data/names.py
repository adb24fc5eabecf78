"""A column of labels, predictions or groups, from a file or from Python, as names. No torch."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from pbprior.base.errors import PBPriorError, require
from pbprior.data import cells

NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
# How a spreadsheet or a float writes a long identifier, after its last digits are lost.
_ROUNDED = re.compile(r"-?(\d([.,]\d+)?[eE]\+(1[1-9]|[2-9]\d)|\d{16}\.0)")
_NO_VALUE = cells.MISSING | {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
_MAYBE_NAMES = {"na", "none", "nat", "-", "--", ".", "?"}
_VERBATIM = "add --data.verbatim true (in pbprior.evaluate, verbatim=True)"
_CASE_SENSITIVE = "add --data.case_sensitive true (in pbprior.evaluate, case_sensitive=True)"


class Spelling(NamedTuple):
    """What the user has declared about names, as in `DataSettings`.

    With `as_is` nothing is refused, because the names are those that a stored run accepted.
    """

    case_sensitive: bool = False
    verbatim: bool = False
    as_is: bool = False


UNDECLARED = Spelling()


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
    except PBPriorError:
        raise
    except (TypeError, ValueError, NotImplementedError):  # The cells are lists or sets.
        raise multi_label(what) from None
    written = [value if type(value) is str else _written(value) for value in distinct.tolist()]
    if (codes < 0).any():
        return np.where(codes < 0, len(written), codes), [*written, ""]
    return codes, written


def _written(value: Any) -> str:
    """1, 1.0 and True are written alike."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int | float) and value % 1 == 0 and abs(value) < 2**53:
        return str(int(value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def named(
    values: Any, what: str, decimal: str | None, spelling: Spelling, kind: str = "class"
) -> Named:
    """Classes or groups. With a `decimal` mark they are a table's cells, and otherwise as given."""
    import pandas as pd

    codes, written = coded(values, what)
    names = [cell_name(text, decimal) for text in written] if decimal else written
    if not spelling.as_is:
        missing, doubtful = gaps(names)
        refused = missing or (set() if spelling.verbatim else doubtful)
        if refused:
            rows = np.flatnonzero(np.array([name in refused for name in names])[codes])
            word = names[codes[rows[0]]]
            shown = f" ({word})" if word else ""
            remedy = "" if missing else f" If {word} is a {kind}, {_VERBATIM}."
            raise PBPriorError(
                f"{what} is missing or empty in {len(rows):,} rows, first in "
                f"{place(values, rows[0], decimal)}{shown}. Fill them in, or remove those "
                f"rows.{remedy}"
            )
        rounded = next(filter(_ROUNDED.fullmatch, written), None)
        require(
            rounded is None,
            f"{what} has {rounded}, a long number that may have been rounded, so that several "
            "became one. Keep such identifiers as integers or as text, with every digit.",
        )
        require_distinct_codes(zip(written, names, strict=True), what)
    merged, distinct = pd.factorize(np.array(names, dtype=object))
    return Named(merged[codes], distinct.tolist(), zip(written, names, strict=True))


def place(values: Any, row: int, decimal: str | None) -> str:
    """How a message points at a row: by its line in a table, and otherwise by its position."""
    return f"row {values.index[row]}" if decimal else f"example [{row}], counted from 0"


def cell_name(text: str, decimal: str) -> str:
    """Keeps a cell like 2E1 as text, since programs write numbers as 2E+1 or 2.0E1."""
    is_code = text.isalnum() and text.lower() not in ("true", "false")
    return text if is_code else cells.name(text, decimal)


def meaning(text: str, decimal: str | None = None) -> str:
    """A key under which 1, 1.0, 1,0 and True are equal."""
    name = cells.clean(text)
    if not _ROUNDED.fullmatch(name):
        name = cell_name(name, decimal or "point")
        name = cell_name(name, "comma" if "," in name else "point")
    return {"false": "0", "true": "1"}.get(name, name)


def gaps(names: Sequence[str]) -> tuple[set[str], set[str]]:
    """The names that stand for no value, and those that may.

    Beside numbers, NA is how R writes a missing label. Beside names, it may be North America.
    """
    words = {name for name in names if name.strip().casefold() in _NO_VALUE}
    others = set(names) - words if words else set()
    if all(NUMBER.fullmatch(meaning(name)) for name in others):
        return words, set()
    # No program writes a gap like this: two are first names, and - is the opposite of +.
    words -= {"Nan", "Nat", "none", "Na", "nat"}
    if "+" in others:
        words -= {"-", "--"}
    doubtful = {word for word in words if word.casefold() in _MAYBE_NAMES} - {"NaT"}
    return words - doubtful, doubtful


def require_distinct_codes(spellings: Iterable[tuple[str, str]], what: str) -> None:
    """1 and 1.0 have one name, but the codes 250.1 and 250.10 may be two."""
    first: dict[str, str] = {}
    for text, name in spellings:
        if ("." in text or "," in text) and NUMBER.fullmatch(text := text.strip()):
            other = first.setdefault(name, text)
            require(
                other.replace(",", ".") == text.replace(",", "."),
                f"{what} has both {other} and {text}, which are equal as numbers. Spell it one "
                "way. If they are two codes, put a letter before each.",
            )


def loosely(name: str) -> str:
    """A key that ignores how a word or a number was typed, except for its letter case."""
    text = normalize("NFKC", meaning(name))
    return re.sub(r"^0+(?=\d+$)|(?<=[^\W\d])\.$", "", text)


def require_one_spelling(
    names: Sequence[str], keys: Sequence[str], what: str, kind: str, spelling: Spelling
) -> None:
    """Refuses two names whose keys are equal, or differ only in letter case."""
    if spelling.verbatim or spelling.as_is:
        return
    first: dict[str, tuple[str, str]] = {}
    is_alphabet = sum(len(name) == 1 and name.isalpha() for name in names) > 26
    for name, key in zip(names, keys, strict=True):
        keeps_case = spelling.case_sensitive or (is_alphabet and len(name) == 1)
        other, its_key = first.setdefault(key if keeps_case else key.casefold(), (name, key))
        if other != name:
            raise PBPriorError(
                f"{what} has both {other!r} and {name!r}. Spell a {kind} one way. If they are "
                f"different, {_VERBATIM if its_key == key else _CASE_SENSITIVE}."
            )


def aligned(**columns: Any) -> list[Any]:
    """The columns, with each Series or DataFrame in the order of the first one's index.

    Anything else is paired by position. So is the index 0, 1, 2, …, which may have been reset.
    The first two columns are a pair, such as the inputs and their labels.
    """
    indexes = {name: column.index for name, column in columns.items() if hasattr(column, "iloc")}
    indexed = [name for name, rows in indexes.items() if not np.array_equal(rows, range(len(rows)))]
    if not indexed:
        return list(columns.values())
    leader, moved = indexed[0], {}
    order = indexes[leader]
    for name, index in indexes.items():
        if len(index) != len(order) or index.equals(order):
            continue
        is_reordered = index.is_unique and order.is_unique and set(index) == set(order)
        fault = (
            "are in different orders, and one is 0, 1, 2, …, as after a reset"
            if is_reordered
            else "differ, or repeat values in different orders"
        )
        require(
            is_reordered == (name in indexed),
            f"The index of the {leader} and that of the {name} {fault}, so their rows cannot be "
            "paired. To pair them by index, put both in one order, as sort_index() does. To pair "
            "them by position, use reset_index(drop=True) on both.",
        )
        if is_reordered:
            moved[name] = columns[name].iloc[index.get_indexer(order)]
    pair = list(columns)[:2]
    if moved and (leader not in pair or pair[1] in moved):
        for name, column in columns.items():
            require(
                name in indexed or column is None,
                f"The {leader} and the {next(iter(moved))} have one index in two orders, and "
                f"nothing says which order the {name} follow. Give them that index too.",
            )
    return list((columns | moved).values())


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
