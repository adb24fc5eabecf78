"""Where the independent units of the shuffled data begin: its rows, or its groups of rows."""

from dataclasses import dataclass

import numpy as np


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
