"""One cell: is it missing, a number, or a name?"""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import pandas as pd

from pbprior.errors import PBPriorError, require

TEXT = pd.StringDtype("pyarrow")
MISSING = {"", "-", "--", "–", "—", ".", "?", "\\n"}
MISSING |= {"na", "n/a", "#n/a", "n.a.", "<na>", "nan", "nat", "none", "null"}

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))
_CURRENCIES = "".join(c for c in map(chr, range(2**16)) if unicodedata.category(c) == "Sc")
_DECORATION = re.compile(rf"[{_CURRENCIES}%]|^=?[\"']|\"$")
_WITH_UNIT = re.compile(r"([-+−]?[\d.,' ]*\d) ?((?:[^\W\d]|°)[^\d\s]{0,9})")
_INFINITE = re.compile(r"[-+]?(inf|infinity|∞)", re.IGNORECASE)


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{2,3}})*[{thousands} '’]\d{{3}}|\d+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:{decimal}\d*)?|{decimal}\d+)(?:[eE][-+]?\d+)?")


_NUMBERS = {"point": _pattern(r"\.", ","), "comma": _pattern(",", ".")}
_TO_PYTHON = {
    "point": str.maketrans("", "", ", '’"),
    "comma": str.maketrans(",", ".", ". '’"),
}


def clean(text: str) -> str:
    """Without stray spaces, and with one spelling for each accented letter."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text)
    return " ".join((text if text.isprintable() else text.translate(_INVISIBLE)).split())


def from_value(value: Any) -> Any:
    """Numbers stay numbers, and everything else becomes text."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return "" if value is None else clean(str(value))


def key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return clean(name).casefold()


def is_missing(cell: Any) -> bool:
    return cell.casefold() in MISSING if isinstance(cell, str) else cell is None or cell != cell


def number(cell: Any, decimal: str) -> float | None:
    """The cell's value, NaN if it is missing, and None if it is not a number."""
    if is_missing(cell):
        return math.nan
    if not isinstance(cell, str):
        return float(cell)
    text = _DECORATION.sub("", cell).strip().replace("−", "-").replace("- ", "-")
    if _INFINITE.fullmatch(text):
        return math.inf
    if text.startswith("(") and text.endswith(")"):  # Accountants' negatives.
        text = "-" + text[1:-1].strip()
    elif text.endswith("-"):
        text = "-" + text[:-1].strip()
    if not _NUMBERS[decimal].fullmatch(text):
        return None
    return float(text.translate(_TO_PYTHON[decimal])) / (100 if "%" in cell else 1)


def unit_of(cell: Any) -> str:
    """The kg of "59 kg"."""
    found = _WITH_UNIT.fullmatch(cell) if isinstance(cell, str) else None
    return found[2] if found else ""


def without(unit: str, cell: Any) -> Any:
    return cell.removesuffix(unit).strip() if unit and unit_of(cell) == unit else cell


def amount_in(cell: Any) -> Any:
    return without(unit_of(cell), cell)


def name(cell: Any, decimal: str) -> str:
    """A category or label as text. 1, 1.0 and 1,0 are one name, and so are TRUE and true."""
    if not isinstance(cell, str):
        return "" if is_missing(cell) else _number_name(float(cell))
    if cell.casefold() in ("true", "false"):
        return cell.casefold()
    plain = re.fullmatch(r"-?(0|[1-9]\d{0,14})([.,]\d+)?([eE][-+]?\d+)?", cell)
    value = number(cell, decimal) if plain else None
    return cell if value is None else _number_name(value)


def _number_name(value: float) -> str:
    return str(int(value)) if value.is_integer() else repr(value)


def decimal_mark(cells: Iterable[tuple[str, str]], separator: str, usual: str) -> str:
    """The file's decimal mark, from (column, cell) pairs. It is a fact of the format, not of S.

    `usual` is the mark of the training file, if this is another.
    """
    proof: dict[str, tuple[str, str]] = {}
    doubt = None
    for column, cell in cells:
        if "," not in cell and "." not in cell:
            continue
        fits = [
            mark for mark in _NUMBERS if not is_missing(cell) and number(cell, mark) is not None
        ]
        if len(fits) == 1:
            proof.setdefault(fits[0], (column, cell))
        elif fits:
            doubt = doubt or (column, cell)
    if len(proof) == 2:
        (first, one), (second, other) = proof.values()
        raise PBPriorError(
            f"The table has two decimal marks: {one} in the column {first}, and {other} in "
            f"{second}. Use one throughout, or choose with --data.decimal point or comma."
        )
    if proof or not doubt or (usual == "comma" and not (separator == "," and "." in doubt[1])):
        return next(iter(proof), usual)
    require(
        usual != "comma" and (separator == "," or ("." in doubt[1] and separator != ";")),
        f"{doubt[1]} in the column {doubt[0]} could have a decimal mark or a thousands separator. "
        "Say which is the decimal mark, with --data.decimal point or comma.",
    )
    return "point"
