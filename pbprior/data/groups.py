"""What ties rows together: groups such as patients, times, and subgroups such as regions.

No torch.
"""

import re
import shlex
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np

from pbprior.base.errors import require
from pbprior.bounds.fields import Subgroups
from pbprior.data.names import (
    Spelling,
    cell_name,
    coded,
    gaps,
    loosely,
    named,
    require_one_spelling,
)

FEWEST_EXAMPLES = FEWEST_GROUPS = 20
DECLARED_SUBGROUPS = "the list of subgroups is known in advance, as the one that the data shows."
NO_VALUE = "(missing)"
_MOST_SUBGROUPS = 1000

# What may differ between two spellings of one identifier. The names are joined by NUL.
_PADDING = (
    r"[.,]0*(?=\s*\0)|(?<!\d)\.(?!\d)",  # A float's ending, and full stops.
    r"[\s'_/#:-](?:(?<!\d.)(?<!\0-)|(?!\d))",  # Spaces and signs, unless they part two digits.
    r"[\ufeff\u200b\u200e\u200f]",
)
_LEADING_ZEROS = r"0(?<![\d.]0)0*(?=\d)"


@dataclass(frozen=True)
class Times:
    """When each row arose. A date is given in days since 1970."""

    column: str
    values: np.ndarray
    are_dates: bool

    def text(self, value: float) -> str:
        if not self.are_dates:
            return f"{value:.15g}"
        moment = np.datetime64(round(value * 86400), "s")
        return str(moment).removesuffix("T00:00:00").replace("T", " ")


@dataclass(frozen=True)
class Identifier:
    """A column that seems to name `count` units, such as patients, with several rows each.

    Attributes:
        are_alike: The rows of one unit are much more alike than other rows.
        example: One of its values, if those name single rows and only begin with the unit.
        kind: What a message calls it.
        is_input: The network would take it as an input.
    """

    column: str
    count: int
    are_alike: bool = False
    example: str | None = None
    kind: str = "column"
    is_input: bool = False

    def doubt(self, option: str) -> str:
        """The sentence of a refusal. `option` is the one that names groups."""
        units = f"{self.count:,} units with several rows each"
        if self.example:
            return (
                f"In {self.column}, {self.example} seems to begin with the name of one of {units}. "
                f"Put that name in a column of its own, and give it as {option}."
            )
        name = shlex.quote(self.column)
        text = (
            f"The {self.kind} {self.column} looks like the identifier of {units}. Give {option} "
            f"{name} (in Python, group=)"
        )
        text += f", once there are at least {FEWEST_GROUPS}." if self.count < FEWEST_GROUPS else "."
        if self.is_input:
            text += f" If new rows will have the same values, give --data.categorical {name}."
        return text


def stem_of(name: object) -> str:
    """patient7 for patient7_visit3.wav."""
    return re.sub(r"\D*\d+\D*$", "", re.sub(r"\.[a-zA-Z]\w*$", "", str(name)))


@dataclass(frozen=True)
class Layout:
    """What a table's columns say about its rows.

    Attributes:
        times: When each row arose, if the rows are split in time.
        dates: The columns that are in that order, the one of `times` first.
        ignored: The labels, the column that the user named as the group, and those in data.ignore.
        row_numbers: The columns that only tell one row from another.
        identifiers: The columns of units that no group and no declaration accounts for.
        assumptions: What the user's declarations add to the guarantee.
        told_apart: Rows with equal inputs differ in a column that is no input.
        group: The column that names the groups, if the user did not name it.
        is_declared: The user has answered for a column that ties neighbouring rows together.
    """

    times: Times | None = None
    dates: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    row_numbers: tuple[str, ...] = ()
    identifiers: tuple[Identifier, ...] = ()
    assumptions: tuple[str, ...] = ()
    told_apart: bool = False
    group: str | None = None
    is_declared: bool = False

    @property
    def record(self) -> dict[str, str]:
        """What preprocessing.json keeps, so that the rows are split alike when read again."""
        columns = {"time": self.times.column if self.times else None, "group": self.group}
        return {key: name for key, name in columns.items() if name}


def require_enough(rows: int, groups: np.ndarray | None = None, limit: int | None = None) -> None:
    rows = min(rows, limit or rows)
    if groups is not None:
        _require_enough_groups(min(rows, int(groups.max()) + 1))
    require(
        rows >= FEWEST_EXAMPLES,
        f"There are {rows} examples, too few for any bound. Give at least "
        f"{FEWEST_EXAMPLES}, and some hundreds for a useful one.",
    )


def _require_enough_groups(count: int) -> None:
    require(
        count >= FEWEST_GROUPS,
        f"There are {count} groups, too few groups for any bound: a group counts as one example, "
        f"however many rows it has. Give at least {FEWEST_GROUPS}, and better some hundreds.",
    )


def group_numbers(
    values: Any, rows: int, spelling: Spelling, what: str = "The group", decimal: str | None = None
) -> np.ndarray:
    """Each row's group, numbered from 0. With a `decimal` mark, the values are a table's cells."""
    found = named(values, what, decimal, spelling, kind="group")
    _require_one_each(what, len(found.codes), rows)
    _require_enough_groups(len(found.names))
    require_one_spelling(found.names, _bare_identifiers(found.names), what, "group", spelling)
    return found.codes


def _bare_identifiers(names: list[str]) -> list[str]:
    """P7 for P-07. The names are joined, since that is quicker than one by one."""
    joined = normalize("NFKC", "\0".join(["", *(name.replace("\0", "") for name in names), ""]))
    for pattern in _PADDING:
        joined = re.sub(pattern, "", joined)
    widths = set(map(len, joined.split("\0")[1:-1]))
    if len(widths) > 1:  # At one width, 01a1 is not 1a01.
        joined = re.sub(_LEADING_ZEROS, "", joined)
    return joined.split("\0")[1:-1]


def _require_one_each(what: str, values: int, rows: int) -> None:
    require(values == rows, f"{what} has {values:,} values for {rows:,} rows. Give one each.")


def subgroups_of(
    values: Any, rows: int, spelling: Spelling, column: str, decimal: str | None = None
) -> Subgroups:
    """Rows with no value form a subgroup of their own, or with `spelling.as_is` belong to none."""
    what = f"by names {column}, which"
    codes, written = coded(values, what)
    _require_one_each(what, len(codes), rows)
    names = [cell_name(text, decimal) for text in written] if decimal else written
    if not spelling.as_is:
        names = _subgroup_names(written, names, spelling)
    shown = sorted(set(names) - {""}, key=_numbers_first)
    require(len(shown) > 0, f"{what} is empty. Name another column.")
    require(
        len(shown) <= min(_MOST_SUBGROUPS, max(rows / 5, min(20, rows / 2))),
        f"{what} has {len(shown):,} different values in {rows:,} rows, such as "
        f"{', '.join(shown[:3])}. Those are identifiers or amounts, and not subgroups. Put them "
        "into a few bands. If they name patients or customers, give the column as the group.",
    )
    keys = [name if re.fullmatch(r"\d+[.,]\d*[1-9]0*", name) else loosely(name) for name in shown]
    require_one_spelling(shown, keys, what, "subgroup", spelling)
    places = {name: place for place, name in enumerate(shown)}
    if "" in names and not spelling.as_is:
        places[""] = len(shown)
        shown.append(NO_VALUE)
    return Subgroups(column, tuple(shown), np.array([places.get(n, -1) for n in names])[codes])


def _numbers_first(name: str) -> tuple[int, int, str]:
    return (0, int(name), name) if name.isdecimal() else (1, 0, name)


def _subgroup_names(written: list[str], names: list[str], spelling: Spelling) -> list[str]:
    """A gap is "". A fraction stays as it is written, since the versions 3.1 and 3.10 differ."""
    missing, doubtful = gaps(names)
    are_codes = all(len(name) > 1 and name.isupper() for name in set(names) - missing - doubtful)
    if not (spelling.verbatim or are_codes):  # Beside EU and APAC, NA is a region.
        missing |= doubtful - {"None"}
    missing.add(NO_VALUE)
    return [
        "" if name in missing else text if "." in name else name
        for text, name in zip(written, names, strict=True)
    ]


def name_of_subgroups(by: Any) -> str | None:
    """`by` is a column's name, or has a value for each example."""
    if by is None or isinstance(by, str):
        return by
    return str(getattr(by, "name", None) or "subgroup")
