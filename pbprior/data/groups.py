"""The independent units of the data, its rows or its groups, and what ties them together."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np

from pbprior.base.errors import require
from pbprior.bounds.fields import Subgroups
from pbprior.data import names as naming
from pbprior.data.names import UNDECLARED, Spelling

INDEPENDENT = "the rows, or their groups, were drawn independently, as their user declared."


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
class Unit:
    """A column that seems to name `count` units with several rows each.

    With an `example`, it names each row, and its values begin with the unit.
    """

    column: str
    count: int
    are_alike: bool = False
    example: str | None = None
    kind: str = "column"
    is_input: bool = False

    def doubt(self, group: str) -> str:
        """`group` is the option that names groups."""
        units = f"{self.count:,} units with several rows each"
        if self.example:
            return (
                f"In {self.column}, {self.example} seems to begin with the name of one of {units}. "
                f"Put that name in a column of its own, and give it as {group}."
            )
        name, few = shlex.quote(self.column), ", once there are at least 20" * (self.count < 20)
        category = f" If new rows will have the same values, give --data.categorical {name}."
        return (
            f"The {self.kind} {self.column} looks like the identifier of {units}. Give {group} "
            f"{name} (in Python, group=){few}.{category * self.is_input}"
        )


def stem_of(name: object) -> str:
    """patient7 for patient7_visit3.wav."""
    return re.sub(r"\D*\d+\D*$", "", re.sub(r"\.[a-zA-Z]\w*$", "", str(name)))


@dataclass(frozen=True)
class Layout:
    """What a table's columns say about its rows.

    Attributes:
        dates: The columns by which the rows are split in time.
        row_numbers: The columns that only tell one row from another.
        told_apart: Rows with equal inputs differ in a column that is no input.
        group: The column that names the groups, if the user did not name it.
        is_declared: The user has answered for a column that ties neighbouring rows together.
    """

    times: Times | None = None
    dates: tuple[str, ...] = ()
    row_numbers: tuple[str, ...] = ()
    units: tuple[Unit, ...] = ()
    assumptions: tuple[str, ...] = ()
    told_apart: bool = False
    group: str | None = None
    is_declared: bool = False


def require_no_doubt(doubts: Sequence[str], option: str) -> None:
    """All are named at once, since one declaration answers them all."""
    require(
        not doubts,
        "A bound is false if it counts related rows one by one, and these may be related:"
        + "".join(f"\n- {doubt}" for doubt in doubts[:10])
        + f"\nIf all the rows were drawn independently, declare that with {option}.",
    )


FEWEST_GROUPS, _MOST_SUBGROUPS = 20, 1000
DECLARED_SUBGROUPS = "the list of subgroups is known in advance, as the one that the data shows."
NO_VALUE = "(missing)"
_PADDING = (
    r"[.,]0*(?=\s*\0)|(?<!\d)\.(?!\d)",  # A float's ending, and full stops.
    r"[\s'_/#:-](?:(?<!\d.)(?<!\0-)|(?!\d))",  # Spaces and signs, unless they part two digits.
    r"[\ufeff\u200b\u200e\u200f]",
)
_ZEROS = r"0(?<![\d.]0)0*(?=\d)"


def group_numbers(
    values: Any, rows: int, what: str, decimal: str | None = None, spelling: Spelling = UNDECLARED
) -> np.ndarray:
    """Each row's group, numbered from 0."""
    numbers, names, _ = naming.named(values, what, decimal, spelling, are_classes=False)
    require(
        len(numbers) == rows,
        f"{what} has {len(numbers):,} values for {rows:,} rows. Give one each.",
    )
    require_enough_groups(len(names))
    # Joined, since that is quicker than one by one.
    joined = normalize("NFKC", "\0".join(["", *(name.replace("\0", "") for name in names), ""]))
    for pattern in _PADDING:
        joined = re.sub(pattern, "", joined)
    if len(set(map(len, joined.split("\0")[1:-1]))) > 1:  # At one width, 01a1 is not 1a01.
        joined = re.sub(_ZEROS, "", joined)
    naming.require_one_spelling(names, joined.split("\0")[1:-1], what, "group", spelling)
    return numbers


def require_enough_groups(count: int) -> None:
    require(
        count >= FEWEST_GROUPS,
        f"There are {count} groups, too few groups for any bound: a group counts as one example, "
        f"however many rows it has. Give at least {FEWEST_GROUPS}, and better some hundreds.",
    )


def subgroups_of(
    values: Any, rows: int, column: str, decimal: str | None = None, spelling: Spelling = UNDECLARED
) -> Subgroups:
    what = f"by names {column}, which"
    codes, written = naming.coded(values, what)
    names = [naming.cell_name(text, decimal) for text in written] if decimal else written
    if not spelling.earlier:
        names = _subgroup_names(written, names, spelling)
    require(
        len(codes) == rows, f"{what} has {len(codes):,} values for {rows:,} rows. Give one each."
    )
    shown = sorted(
        set(names) - {""},
        key=lambda name: (not name.isdecimal(), name.isdecimal() and int(name), name),
    )
    require(len(shown) > 0, f"{what} is empty. Name another column.")
    require(
        len(shown) <= min(_MOST_SUBGROUPS, max(rows / 5, min(20, rows / 2))),
        f"{what} has {len(shown):,} different values in {rows:,} rows, such as "
        f"{', '.join(shown[:3])}. Those are identifiers or amounts, and not subgroups. Put them "
        "into a few bands. If they name patients or customers, give the column as the group.",
    )
    keys = [
        name if re.fullmatch(r"\d+[.,]\d*[1-9]0*", name) else naming.loosely(name) for name in shown
    ]
    naming.require_one_spelling(shown, keys, what, "subgroup", spelling)
    places = {name: place for place, name in enumerate(shown)}
    if "" in names and not spelling.earlier:
        places[""] = len(shown)
        shown.append(NO_VALUE)
    codes = np.array([places.get(name, -1) for name in names])[codes]
    return Subgroups(column, tuple(shown), codes)


def _subgroup_names(written: list[str], names: list[str], spelling: Spelling) -> list[str]:
    """A gap is "". A fraction stays as it is written, since the versions 3.1 and 3.10 differ."""
    missing, doubtful = naming.gaps(names)
    are_codes = all(len(name) > 1 and name.isupper() for name in set(names) - missing - doubtful)
    if not (spelling.verbatim or are_codes):  # Beside EU and APAC, NA is a region.
        missing |= doubtful - {"None"}
    return [
        "" if name in missing or name == NO_VALUE else text if "." in name else name
        for text, name in zip(written, names, strict=True)
    ]


def name_of_subgroups(by: Any) -> str | None:
    """`by` is a column's name, or has a value for each example."""
    if by is None or isinstance(by, str):
        return by
    return str(getattr(by, "name", None) or "subgroup")
