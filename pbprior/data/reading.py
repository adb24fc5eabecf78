"""What a reader is told. No torch."""

from dataclasses import dataclass, fields
from typing import Any

from pbprior.base.errors import require
from pbprior.bounds.fields import LabelKind
from pbprior.data.names import Spelling
from pbprior.settings import NO_TIME, DataSettings

_FOR_ANY_SOURCE = (
    "source",
    "split_seed",
    "batch_size",
    "limit",
    "split_order",
    "workers",
    "random_labels",
    "independent",
)


@dataclass
class Reading(DataSettings):
    """The user's data settings, and what the rest of the run asks of a reader.

    Attributes:
        labels: The kind of label that the risk takes.
        by: The column of subgroups.
        stored: The preprocessing of a finished run, whose data is to be read as it was then.
        device: Where a backbone runs.
    """

    labels: LabelKind = "class"
    by: str | None = None
    stored: dict[str, Any] | None = None
    device: str = "cpu"
    show_progress: bool = False

    @property
    def as_is(self) -> bool:
        """Whether the stored run took its rows and names as they stood, with no tidying."""
        return self.stored is not None and self.stored.get("as_is", False)

    @property
    def spelling(self) -> Spelling:
        return Spelling(self.case_sensitive, self.verbatim, self.as_is)

    @property
    def time_column(self) -> str | None:
        """The setting `time`, or what the stored run made of it."""
        return self.time if self.stored is None else self.stored.get("time", NO_TIME)

    def allow_only(self, source: str, *options: str) -> None:
        """Refuses any option that this source would ignore, since the user expects other data."""
        for setting in fields(DataSettings):
            name = setting.name
            is_unset = getattr(self, name) in (None, False, [], NO_TIME)
            require(
                is_unset or name in _FOR_ANY_SOURCE or name in options,
                f"data.{name} is set, but the source {source} does not read it. "
                f"Name your data with --data.source, or unset data.{name}.",
            )
