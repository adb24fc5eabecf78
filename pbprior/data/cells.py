"""One cell: is it missing, a number, or a name?"""

import math
import re
import unicodedata
from typing import Any

MISSING = {"", "-", "--", "–", "—", ".", "?", "\\n"}
MISSING |= {"na", "n/a", "#n/a", "n.a.", "<na>", "nan", "nat", "none", "null"}

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))
_CURRENCIES = "".join(c for c in map(chr, range(2**16)) if unicodedata.category(c) == "Sc")
_DECORATION = re.compile(rf"[{_CURRENCIES}%]|^=?[\"']|\"$")
_WITH_UNIT = re.compile(r"([-+−]?[\d.,' ]*\d) ?((?:[^\W\d]|°)[^\d\s]{0,9})")
_INFINITE = re.compile(r"[-+]?(inf|infinity|∞)", re.IGNORECASE)
LARGEST = 6.0
"""A standardised number is clipped at this size."""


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


def words(name: str) -> str:
    """patientID and Patient_id are both "patient id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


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


def amount_in(cell: Any, unit: str | None = None) -> Any:
    """The cell without its unit. If `unit` is given, only that one is removed."""
    found = unit_of(cell)
    return cell.removesuffix(found).strip() if found and unit in (None, found) else cell


def name(cell: Any, decimal: str) -> str:
    """A category or label as text. 1, 1.0 and 1,0 are one name, and so are TRUE and true."""
    if not isinstance(cell, str):
        return str(int(float(cell))) if cell % 1 == 0 else repr(cell)
    if cell.casefold() in ("true", "false"):
        return cell.casefold()
    plain = re.fullmatch(r"-?(0|[1-9]\d{0,14})([.,]\d+)?([eE][-+]?\d+)?", cell)
    value = number(cell, decimal) if plain else None
    return cell if value is None else name(value, decimal)
