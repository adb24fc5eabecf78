"""What `fit` and `audit` are asked to do, and the checks that come before any training."""

import copy
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from pbprior.base.caveats import caveat, collecting
from pbprior.callbacks import SnapshotCallback
from pbprior.certificates.conditions import repeat_warnings
from pbprior.checks.architecture import require_certifiable
from pbprior.checks.instances import Build
from pbprior.checks.untrained import builds_fresh, require_untrained
from pbprior.data.fingerprints import repeated_share
from pbprior.data.module import SplitDataModule
from pbprior.data.readers.sources import download
from pbprior.errors import PBPriorError, require
from pbprior.gaussian.layout import Layout
from pbprior.method.stages import FullRun
from pbprior.priors import PRIORS
from pbprior.settings.sections import Settings
from pbprior.storage.resuming import ResumingTrainers
from pbprior.storage.run_folder import RunFolder
from pbprior.storage.stages import StoredStages
from pbprior.training.trainers import Trainers

_MANY_RANDOM_WEIGHTS = 5_000_000
_PRETRAINED = "the pretrained weights were trained and chosen without any of these examples."
_UNTRAINED = "no part of the initial weights was trained on these examples."
_OWN_LOOP = "in its first epoch, your training loop used no data but the batches that it was given."


@dataclass
class Job:
    """
    Attributes:
        config: The settings as config.yaml stores them.
        model: The network, or a function that builds it once the data is loaded.
        own_loop: The callback from the user's own training of `model`.
    """

    config: dict[str, Any]
    settings: Settings
    trainers: ResumingTrainers
    data: SplitDataModule
    model: nn.Module | Build
    own_loop: SnapshotCallback | None = None

    def __post_init__(self) -> None:
        PRIORS.chosen(self.settings.prior.kind)
        backbone = self.data.reading.backbone
        require(
            self.settings.pretrained or backbone is None,
            f"The bound holds only if {backbone} was trained without your images. "
            "Declare that with --pretrained true, or pretrained=True.",
        )

    @property
    def build(self) -> Build | None:
        """Builds other instances than the run's, by number."""
        model, seed = self.model, self.settings.seed
        return None if isinstance(model, nn.Module) else lambda other: model(seed + other)

    @cached_property
    def untrained(self) -> nn.Module:
        """The user's own object, if they gave one. It must stay unchanged."""
        if self.own_loop:
            return self._start_of(self.own_loop)
        return self.model if isinstance(self.model, nn.Module) else self.model(self.settings.seed)

    def network(self) -> nn.Module:
        """A copy of the first rank's network. Each rank ran the script, and initialised its own."""
        network = copy.deepcopy(self.untrained).cpu()
        self.trainers.ranks.copy_from_first([*network.parameters(), *network.buffers()])
        return network

    def stages(self, folder: RunFolder) -> StoredStages:
        terms = self.data, self.settings, self.trainers, self._own_run()
        return StoredStages(self.network(), *terms, folder=folder)

    def _own_run(self) -> FullRun | None:
        if self.own_loop is None or self.own_loop.network is None:
            return None
        # A continued prior uses our optimiser, which cannot load the state of theirs.
        snapshots = {k: replace(s, optimizer_state={}) for k, s in self.own_loop.snapshots.items()}
        return FullRun(copy.deepcopy(self.own_loop.network).cpu(), snapshots)

    def check(self) -> tuple[list[str], list[str]]:
        """Refuse what is plainly wrong. Returns the assumptions and warnings that remain."""
        network, settings = self.untrained, self.settings
        settings.target.positive_among(self.data.loaded.classes)
        with collecting() as warned:
            require_certifiable(network, self.data, self.build)
            for warning in repeat_warnings(repeated_share(self.data.fingerprints["exact"])):
                caveat(warning)
        size = Layout.of(network, settings.posterior.parameters).size
        if size > _MANY_RANDOM_WEIGHTS and settings.monte_carlo.block_size == 1:
            warnings.warn(
                f"Drawing {size:,} weights for each prediction may take hours. To make only the "
                "last layer random, name it in posterior.parameters.",
                stacklevel=1,
            )
        assumed = [_PRETRAINED] if settings.pretrained else []
        if not (settings.pretrained or (self.build and builds_fresh(network, self.build))):
            require_untrained(network, self.data.examples)
            assumed.append(_UNTRAINED)
        return assumed + ([_OWN_LOOP] if self.own_loop else []), warned

    def _start_of(self, callback: SnapshotCallback) -> nn.Module:
        require(
            self.trainers.ranks.size == 1,
            "Snapshots of your own loop are certified on one device. Set trainer.devices to 1.",
        )
        if callback.untrained is None or not set(self.settings.ks) <= set(callback.snapshots):
            raise PBPriorError(
                f"The callback has snapshots at k = {list(callback.snapshots)}, and "
                f"{self.settings.ks} are needed. Pass it to your Trainer with those ks, and fit "
                "for at least one epoch."
            )
        require(
            callback.data is self.data,
            "The snapshots belong to the split that they were trained on. "
            "Pass the same SplitDataModule to Trainer.fit and to certify.",
        )
        require(
            isinstance(self.model, nn.Module) and callback.network in set(self.model.modules()),
            "The snapshots are of another model. Pass the one that your Trainer fitted.",
        )
        if callback.witness:
            callback.witness.require_unchanged()
        return callback.untrained


def load(data: SplitDataModule, trainers: Trainers) -> None:
    """One rank downloads. Then all read at once, so that none times out waiting for another."""

    def read() -> str:
        data.load(trainers.device, trainers.show_progress)
        return data.sha256

    if trainers.ranks.size > 1:
        trainers.ranks.on_first(lambda: download(data.source, data.reading))
    require(
        len(set(trainers.ranks.on_each(read))) == 1,
        "The ranks read different data. Give every node the same files.",
    )
