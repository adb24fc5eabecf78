"""The independent units of the data, its rows or its groups, and what ties them together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from pbprior.errors import PBPriorError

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
class Layout:
    """What a table's columns say about its rows.

    Attributes:
        dates: The columns by which the rows are split in time.
        row_numbers: The columns that only tell one row from another.
        units: The columns that seem to name repeated units, with the number of those.
        told_apart: Rows with equal inputs differ in a column that is no input.
    """

    times: Times | None = None
    dates: tuple[str, ...] = ()
    row_numbers: tuple[str, ...] = ()
    units: Mapping[str, int] = field(default_factory=dict)
    assumptions: tuple[str, ...] = ()
    told_apart: bool = False


def refuse_units(units: Mapping[str, int], remedies: Callable[[str], str]) -> None:
    for name, count in units.items():
        raise PBPriorError(
            f"The column {name} looks like the identifier of {count:,} units with several rows "
            "each. If those rows are related, a bound that counts them one by one is false. "
            + remedies(name)
        )


def repeats_among(hashes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Which rows have the hash of a row of an earlier unit. The units are in order."""
    _, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
    return units[firsts][places] != units


def refuse_copied_class(
    repeats: np.ndarray, labels: np.ndarray, names: list[str], option: str, told_apart: bool = False
) -> None:
    """An oversampled class nearly vanishes from the distinct rows, so both counts miss its errors.

    Rows that are `told_apart` are no plain copies, so only an excess over the other classes counts.
    """
    labels = labels if names else np.zeros(len(repeats), int)  # Other labels are one class.
    counts, sizes = np.bincount(labels, repeats), np.bincount(labels)
    shares = counts / sizes.clip(1)
    excess = shares - told_apart * shares[sizes > _FEW_REPEATS].min(initial=1)
    for label in np.flatnonzero((excess >= _MOST_REPEATS) & (counts >= _FEW_REPEATS)):
        whose = f" of the class {names[label]}" if names else ""
        raise PBPriorError(
            f"{int(counts[label]):,} of the {sizes[label]:,} rows{whose} repeat another row's "
            "inputs. If they are copies, as after oversampling or a join, no bound can be true: "
            f"remove them. If they were drawn independently, declare that with {option}."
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
