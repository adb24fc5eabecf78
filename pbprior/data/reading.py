"""What a reader is told: the user's options, and the shuffle that says which rows it may fit to."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbprior.base.errors import require
from pbprior.base.seeds import hashed_order
from pbprior.bounds.fields import LabelKind
from pbprior.data.groups import Times
from pbprior.data.readers.groups import require_enough_groups
from pbprior.data.readers.names import Spelling
from pbprior.settings import NO_TIME, DataSettings, SplitOrder

FEWEST_EXAMPLES = 20
_FOR_ANY_SOURCE = {"source", "split_seed", "batch_size", "limit", "split_order", "workers"}
_FOR_ANY_SOURCE |= {"random_labels", "independent"}
_SET_ASIDE_SHARE, _MOST_SET_ASIDE = 0.1, 2000


@dataclass(frozen=True)
class Shuffle:
    """With no `kind`, the order is hashed, unless the data turns out to be a built-in set.

    With `times`, the earliest come first, and the shuffle only breaks ties.
    """

    seed: int = 0
    limit: int | None = None
    kind: SplitOrder | None = None
    groups: np.ndarray | None = field(default=None, compare=False)
    times: Times | None = field(default=None, compare=False)

    def order(self, size: int) -> Tensor:
        """The shuffled rows. It ignores the labels, since a stratified split would leak them."""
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

    def require_enough(self, size: int) -> None:
        size = min(size, self.limit or size)
        if self.groups is not None:
            require_enough_groups(min(size, int(self.groups.max()) + 1))
        require(
            size >= FEWEST_EXAMPLES,
            f"There are {size} examples, too few for any bound. Give at least "
            f"{FEWEST_EXAMPLES}, and some hundreds for a useful one.",
        )


@dataclass
class Reading(DataSettings):
    """`stored` is the preprocessing of an earlier run, and `groups` numbers each row's group.

    `labels` is the kind of label that the risk takes, and `by` the column of subgroups.
    With `earlier`, the data is read as a run before format 4 read it.
    """

    labels: LabelKind = "class"
    by: str | None = None
    stored: dict[str, Any] | None = None
    device: torch.device | None = None
    show_progress: bool = False
    groups: np.ndarray | None = None
    times: Times | None = None
    earlier: bool = False

    @property
    def spelling(self) -> Spelling:
        return Spelling(self.case_sensitive, self.verbatim, self.earlier)

    @property
    def shuffle(self) -> Shuffle:
        return Shuffle(self.split_seed, self.limit, self.split_order, self.groups, self.times)

    @property
    def time_column(self) -> str | None:
        """The setting `time`, or what an earlier run made of it."""
        return self.time if self.stored is None else self.stored.get("time", NO_TIME)

    def allow_only(self, source: str, *options: str) -> None:
        """Refuses any option that this source would ignore, since the user expects other data."""
        for name in (setting.name for setting in fields(DataSettings)):
            require(
                name in (*_FOR_ANY_SOURCE, *options)
                or getattr(self, name) in (None, False, [], NO_TIME),
                f"data.{name} is set, but the source {source} does not read it. "
                f"Name your data with --data.source, or unset data.{name}.",
            )
