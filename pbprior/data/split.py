"""The random order of the examples, which decides what falls in S_k and in the bound set."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pbprior.base.seeds import hashed_order
from pbprior.data.groups import Times, require_enough
from pbprior.settings import DataSettings, SplitOrder

_SET_ASIDE_SHARE = 0.1
_FEWEST_SET_ASIDE, _MOST_SET_ASIDE = 10, 2000


@dataclass(frozen=True)
class Shuffle:
    """A random order of the rows, or of whole groups.

    Attributes:
        limit: Only so many rows or groups are kept, from the start of the order.
        kind: With None, the order is hashed.
        groups: Each row's group, numbered from 0.
        times: With these, the earliest come first, and the shuffle only breaks ties.
    """

    seed: int = 0
    limit: int | None = None
    kind: SplitOrder | None = None
    groups: np.ndarray | None = field(default=None, compare=False)
    times: Times | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls, settings: DataSettings, groups: np.ndarray | None = None, times: Times | None = None
    ) -> "Shuffle":
        return cls(settings.split_seed, settings.limit, settings.split_order, groups, times)

    def order(self, size: int) -> Tensor:
        """The shuffled rows. It ignores the labels, since a stratified split would leak them."""
        return self._rows(self._units(size), size)

    def leading_slice(self, size: int) -> Tensor:
        """The only rows that preprocessing may look at. They are no part of S."""
        require_enough(size, self.groups, self.limit)
        units = self._units(size)
        count = min(max(_FEWEST_SET_ASIDE, int(_SET_ASIDE_SHARE * len(units))), _MOST_SET_ASIDE)
        return self._rows(units[:count], size)

    def _units(self, size: int) -> np.ndarray:
        """The rows, or the groups, in their order."""
        count = size if self.groups is None else int(self.groups.max()) + 1
        if self.kind == "legacy":  # NumPy has frozen this stream, but other code draws from it too.
            units = np.random.RandomState(self.seed).permutation(count)
        else:
            units = hashed_order(self.seed, count)
        if self.times:
            first = np.full(count, np.inf)  # A group goes by its first date.
            owners = np.arange(size) if self.groups is None else self.groups
            np.minimum.at(first, owners, self.times.values)
            units = units[first[units].argsort(kind="stable")]
        return units[: self.limit]

    def _rows(self, units: np.ndarray, size: int) -> Tensor:
        """A group's rows stay together, in a random order."""
        if self.groups is None:
            return torch.from_numpy(units)
        places = np.full(int(self.groups.max()) + 1, -1)
        places[units] = np.arange(len(units))
        rows = hashed_order(self.seed, size, "rows of groups")
        rows = rows[places[self.groups[rows]] >= 0]
        return torch.from_numpy(rows[places[self.groups[rows]].argsort(kind="stable")])


@dataclass(frozen=True)
class Units:
    """The independent units of the shuffled data: its groups, or else its single rows.

    `starts` has the first row of each unit, and then the number of rows.
    """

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
        """How many units begin before this row."""
        return int(np.searchsorted(self.starts, row))

    def numbers_from(self, unit: int) -> np.ndarray:
        """For each row from that unit on, its unit's number."""
        sizes = np.diff(self.starts[unit:])
        return np.repeat(np.arange(len(sizes)), sizes)
