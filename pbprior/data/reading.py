"""What a reader is told: the user's options, and the shuffle that says which rows it may fit to."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from pbprior.base.errors import require
from pbprior.bounds.fields import LabelKind
from pbprior.data.groups import Times
from pbprior.data.names import Spelling
from pbprior.data.split import Shuffle
from pbprior.settings import NO_TIME, DataSettings

_FOR_ANY_SOURCE = {"source", "split_seed", "batch_size", "limit", "split_order", "workers"}
_FOR_ANY_SOURCE |= {"random_labels", "independent"}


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
