"""What a user's recipe validates on. It is never the bound set."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from pbprior.base.errors import require
from pbprior.data.examples import Examples, Subset
from pbprior.data.fingerprints import fingerprints_of
from pbprior.data.module import SplitDataModule

_SHARE, _MOST_UNITS = 0.1, 5000
OWN_SET = (
    "your validation set, which steered training, is independent of these examples. It holds no "
    "exact copy of one."
)


@dataclass(frozen=True)
class Validation:
    """The user's `own` set, or else the end of each run's examples.

    `starts` has the first row of each group of S, or of each single example.
    """

    starts: np.ndarray
    own: Examples | None = None

    @classmethod
    def of(cls, data: SplitDataModule, permitted: int) -> "Validation":
        """Every prior may see the first `permitted` examples, and only they decide."""
        inside, source = cls(data.units.starts[:-1]), data.loaded
        own = source.validation
        # Nothing says to which groups, or to which dates, the user's examples belong.
        if own is None or source.groups is not None or source.layout.times:
            return inside
        hashes = data.fingerprints["exact"].numpy()
        is_shared = np.isin(hashes, fingerprints_of(own)["exact"].numpy())
        if is_shared[:permitted].any():
            return inside
        # Taking the other set for this reason would let the bound set choose the prior.
        require(
            not is_shared.any(),
            f"Your validation set holds {is_shared.sum():,} of the training examples that the "
            "bound is counted on. Remove them from one of the two sets. Or let val_dataloader "
            "return None, and pbprior validates on a part of the training set.",
        )
        return cls(inside.starts, own)

    def split(self, examples: Examples) -> tuple[Examples, Examples]:
        """The training set and the validation set of a run on these first examples of S."""
        if self.own is not None:
            return examples, self.own
        units = int(self.starts.searchsorted(len(examples)))
        require(
            units > 1,
            "Your recipe needs validation, and S_k has only one example or group. Raise k.",
        )
        cut = self.starts[units - min(math.ceil(_SHARE * units), _MOST_UNITS)]
        positions = torch.arange(len(examples))
        return Subset(examples, positions[:cut]), Subset(examples, positions[cut:])
