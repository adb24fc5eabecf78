"""The independent units of the data, its rows or its groups, and what ties them together."""

import re
from dataclasses import dataclass

import numpy as np

from pbprior.errors import PBPriorError, require

_MOST_REPEATS, _FEW_REPEATS = 0.4, 5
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

    def refusal(self, group: str, others: str) -> PBPriorError:
        """`group` is the option that names groups, and `others` are the remaining remedies."""
        found = f"The {self.kind} {self.column} looks like the identifier of"
        remedy = f"Give {group} {self.column} (in Python, group=)."
        if self.example:
            found = f"In {self.column}, {self.example} seems to begin with the name of one of"
            remedy = f"Put that name in a column of its own, and give it as {group}."
        return PBPriorError(
            f"{found} {self.count:,} units with several rows each. If those rows are related, a "
            f"bound that counts them one by one is false. {remedy} If they are unrelated, give "
            f"{others}."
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
    """

    times: Times | None = None
    dates: tuple[str, ...] = ()
    row_numbers: tuple[str, ...] = ()
    units: tuple[Unit, ...] = ()
    assumptions: tuple[str, ...] = ()
    told_apart: bool = False
    group: str | None = None


def repeats_among(hashes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Which rows have the hash of a row of an earlier unit. The units are in order."""
    _, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
    return units[firsts][places] != units


def refuse_oversampling(
    hashes: np.ndarray,
    repeats: np.ndarray,
    labels: np.ndarray,
    names: list[str],
    option: str,
    told_apart: bool = False,
) -> None:
    """Oversampled rows nearly vanish from the distinct ones, so both counts miss their errors.

    Rows that are `told_apart` are no plain copies, so only an excess over the other classes counts.
    """
    labels = labels if names else np.zeros(len(repeats), int)  # Other labels are one class.
    counts, sizes = np.bincount(labels, repeats), np.bincount(labels)
    shares = counts / sizes.clip(1)
    excess = shares - told_apart * shares[sizes > _FEW_REPEATS].min(initial=1)
    remedy = (
        "If they are copies, as after oversampling or a join, no bound can be true: remove them. "
        f"If they were drawn independently, declare that with {option}."
    )
    for label in np.flatnonzero((excess >= _MOST_REPEATS) & (counts >= _FEW_REPEATS)):
        whose = f" of the class {names[label]}" if names else ""
        raise PBPriorError(
            f"{int(counts[label]):,} of the {sizes[label]:,} rows{whose} repeat another row's "
            f"inputs. {remedy}"
        )
    # Chance repeats more inputs once than several times.
    again = np.unique(hashes[repeats], return_counts=True)[1]
    several, once = int((again > 1).sum()), int((again == 1).sum())
    require(
        told_apart or several <= max(2 * once + _FEW_REPEATS, (~repeats).sum() / 200),
        f"{several:,} inputs are each repeated several times, and only {once:,} once. {remedy}",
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
