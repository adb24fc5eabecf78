"""The snapshots of a user's own training loop, which take the place of our run of SGD."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from pbprior.base.errors import PBPriorError, require
from pbprior.base.ranks import Ranks
from pbprior.callbacks import SnapshotCallback
from pbprior.data.module import SplitDataModule
from pbprior.method.stages import FullRun
from pbprior.networks.factory import with_weights
from pbprior.settings import Settings


def continues(settings: Settings) -> bool:
    """Whether the prior trains on from its snapshot."""
    return settings.prior.kind not in ("snapshot", "zero")


def untrained(
    callback: SnapshotCallback,
    model: object,
    data: SplitDataModule,
    ks: Sequence[float],
    ranks: Ranks,
) -> nn.Module:
    require(
        ranks.size == 1,
        "Snapshots of your own loop are certified on one device. Set trainer.devices to 1.",
    )
    if callback.untrained is None or not set(ks) <= set(callback.snapshots):
        raise PBPriorError(
            f"The callback has snapshots at k = {list(callback.snapshots)}, and "
            f"{ks} are needed. Pass it to your Trainer with those ks, and fit "
            "for at least one epoch."
        )
    require(
        callback.data is data,
        "The snapshots belong to the split that they were trained on. "
        "Pass the same SplitDataModule to Trainer.fit and to certify.",
    )
    require(
        isinstance(model, nn.Module) and callback.network in set(model.modules()),
        "The snapshots are of another model. Pass the one that your Trainer fitted.",
    )
    if callback.witness is None:
        raise PBPriorError(
            "Your network does not run on the DataModule's inputs, so nothing shows that its "
            "snapshots share no state with your later training. Make forward take those inputs, "
            "or give SnapshotCallback the submodule that does."
        )
    callback.witness.require_unchanged()
    return callback.untrained


def full_run(callback: SnapshotCallback, untrained: nn.Module) -> FullRun:
    assert callback.network is not None
    # pbprior's optimiser cannot load the state of the user's.
    snapshots = {k: replace(s, optimizer_state={}) for k, s in callback.snapshots.items()}
    return FullRun(with_weights(copy.deepcopy(untrained), callback.network.state_dict()), snapshots)
