"""What a reader is told: the user's options, and the shuffle that says which rows it may fit to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from pbprior.base.seeds import hashed_order
from pbprior.data.readers.groups import require_enough_groups
from pbprior.errors import require

SplitOrder = Literal["hashed", "legacy"]

FEWEST_EXAMPLES = 20
_SET_ASIDE_SHARE, _MOST_SET_ASIDE = 0.1, 2000


@dataclass(frozen=True)
class Shuffle:
    """With no `kind`, the order is hashed, unless the data turns out to be a built-in set."""

    seed: int = 0
    limit: int | None = None
    kind: SplitOrder | None = None
    groups: np.ndarray | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, f"data.split_seed is {self.seed}. Give 0 to 2³² − 1.")
        require(
            self.limit is None or self.limit >= 1,
            f"data.limit is {self.limit}. Give at least 1, or null.",
        )
        require(
            self.kind in (None, *get_args(SplitOrder)),
            f"data.split_order is {self.kind}. Give hashed, legacy or null.",
        )

    def order(self, size: int) -> Tensor:
        """It ignores the labels: a stratified split would leak them."""
        return self._rows(self._units(size), size)

    def leading_slice(self, size: int) -> Tensor:
        """The only rows that preprocessing may look at. They are no part of S."""
        self.require_enough(size)
        units = self._units(size)
        return self._rows(
            units[: min(max(10, int(_SET_ASIDE_SHARE * len(units))), _MOST_SET_ASIDE)], size
        )

    def _units(self, size: int) -> np.ndarray:
        """The rows, or the groups, in their order."""
        count = size if self.groups is None else int(self.groups.max()) + 1
        if self.kind == "legacy":  # NumPy has frozen this stream, but other code draws from it too.
            return np.random.RandomState(self.seed).permutation(count)[: self.limit]
        return hashed_order(self.seed, count)[: self.limit]

    def _rows(self, units: np.ndarray, size: int) -> Tensor:
        """A group's rows stay together, in a random order."""
        if self.groups is None:
            return torch.from_numpy(units)
        places = np.full(int(self.groups.max()) + 1, -1)
        places[units] = np.arange(len(units))
        rows = hashed_order(self.seed, size, "rows of groups")
        rows = rows[places[self.groups[rows]] >= 0]
        return torch.from_numpy(rows[places[self.groups[rows]].argsort(kind="stable")])

    def require_enough(self, size: int) -> None:
        size = min(size, self.limit or size)
        if self.groups is not None:
            require_enough_groups(min(size, int(self.groups.max()) + 1))
        require(
            size >= FEWEST_EXAMPLES,
            f"There are {size} examples, too few for any bound. Give at least "
            f"{FEWEST_EXAMPLES}, and some hundreds for a useful one.",
        )


@dataclass(frozen=True)
class Reading:
    """`SplitDataModule` describes the options. `stored` is the preprocessing of an earlier run."""

    shuffle: Shuffle = field(default_factory=Shuffle)
    root: str | None = None
    label: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    decimal: str | None = None
    encoding: str | None = None
    standardise: bool = False
    image_size: int | None = None
    backbone: str | None = None
    group: str | None = None
    sheet: str | None = None
    date_order: str | None = None
    case_sensitive: bool = False
    stored: dict[str, Any] | None = None
    device: torch.device | None = None
    show_progress: bool = False

    @classmethod
    def options(cls) -> list[str]:
        others = ("shuffle", "stored", "device", "show_progress")
        return [f.name for f in fields(cls) if f.name not in others]

    def allow_only(self, source: str, *options: str) -> None:
        """An option that the source would ignore means that the user has other data in mind."""
        for name in self.options():
            require(
                name in options or not getattr(self, name),
                f"data.{name} is set, but the source {source} does not read it. "
                f"Name your data with --data.source, or unset data.{name}.",
            )
