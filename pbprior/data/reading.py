"""What a reader is told: the user's options, and the shuffle that says which rows it may fit to."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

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
        if self.kind == "legacy":  # NumPy has frozen this stream, but other code draws from it too.
            order = np.random.RandomState(self.seed).permutation(size)
        else:
            keys = hashlib.shake_256(f"pbprior split {self.seed}".encode()).digest(8 * size)
            order = np.frombuffer(keys, "<u8").argsort(kind="stable")
        return torch.from_numpy(order[: self.limit])

    def leading_slice(self, size: int) -> Tensor:
        """The only rows that preprocessing may look at. They are no part of S."""
        self.require_enough(size)
        order = self.order(size)
        return order[: min(max(10, int(_SET_ASIDE_SHARE * len(order))), _MOST_SET_ASIDE)]

    def require_enough(self, size: int) -> None:
        size = min(size, self.limit or size)
        require(
            size >= FEWEST_EXAMPLES,
            f"There are {size} examples, too few for any bound. Give at least "
            f"{FEWEST_EXAMPLES}, and some hundreds for a useful one.",
        )


@dataclass(frozen=True)
class Reading:
    """`SplitDataModule` describes the options."""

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
    device: torch.device | None = None
    show_progress: bool = False

    @classmethod
    def options(cls) -> list[str]:
        return [f.name for f in fields(cls) if f.name not in ("shuffle", "device", "show_progress")]

    def allow_only(self, source: str, *options: str) -> None:
        """An option that the source would ignore means that the user has other data in mind."""
        for name in self.options():
            require(
                name in options or not getattr(self, name),
                f"data.{name} is set, but the source {source} does not read it. "
                f"Name your data with --data.source, or unset data.{name}.",
            )
