"""The independent units of the data, its rows or its groups, and what ties them together."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pbprior.base.errors import require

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


@dataclass(frozen=True)
class Units:
    """`starts` has the first row of each unit, and then the number of rows."""

    starts: np.ndarray

    @classmethod
    def of(cls, rows: int, groups: np.ndarray | None) -> "Units":
        """`groups` is in the shuffled order, where each group's rows lie together."""
        if groups is None:
            return cls(np.arange(rows + 1))
        return cls(np.concatenate([[0], np.flatnonzero(np.diff(groups)) + 1, [rows]]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def before(self, row: int) -> int:
        return int(np.searchsorted(self.starts, row))

    def numbers_from(self, unit: int) -> np.ndarray:
        """For each row from that unit on, its unit's number."""
        sizes = np.diff(self.starts[unit:])
        return np.repeat(np.arange(len(sizes)), sizes)
