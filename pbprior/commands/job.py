"""What `fit` and `audit` work on: a configuration's data, network and Trainers."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pbprior.base.errors import require
from pbprior.base.generators import seeded
from pbprior.callbacks import SnapshotCallback
from pbprior.commands import own_loop
from pbprior.commands.adapting import adapted, name_positive
from pbprior.config import Config
from pbprior.data.module import SplitDataModule
from pbprior.data.readers.datasets import require_no_transfer_hooks
from pbprior.data.readers.sources import absolute_paths, download
from pbprior.networks.checks.probes import probe, require_no_faults
from pbprior.networks.checks.weights import assign, drawn_anew, read_arrays
from pbprior.networks.factory import GIVE_MODEL, build_network, built, is_ours, spec_for
from pbprior.networks.preparation import prepared
from pbprior.priors.builder import PRIORS
from pbprior.run_folder import RunFolder
from pbprior.storage.resuming import ResumingTrainers
from pbprior.storage.stages import StoredStages
from pbprior.training.own_module import has_own_steps
from pbprior.training.trainers import Trainers

Model = nn.Module | Callable[..., nn.Module] | None


class Job:
    """
    Args:
        model: The user's network, or what builds it. With None, the configuration names it.
        data: With None, the configuration names it.
        snapshots: The callback from the user's own training of `model`.
        trainer: Options that are used, and not recorded.
    """

    def __init__(
        self,
        config: Config,
        model: Model = None,
        data: SplitDataModule | None = None,
        snapshots: SnapshotCallback | None = None,
        trainer: Mapping[str, Any] | None = None,
    ) -> None:
        require(
            model is None or callable(model), f"model is a {type(model).__name__}. {GIVE_MODEL}"
        )
        PRIORS.chosen(config.settings.prior.kind)
        require(
            config.settings.pretrained or config.data.backbone is None,
            f"The bound holds only if {config.data.backbone} was trained without your images. "
            "Declare that with --pretrained true, or pretrained=True.",
        )
        self.config, self.settings = config, config.settings
        self.model, self.snapshots, self._positive = (
            model,
            snapshots,
            config.settings.target.positive,
        )
        self.trainers = ResumingTrainers({**config.trainer, **(trainer or {})})
        self.trainers.workers = config.data.workers
        self.risk, risk, by = self.settings.built_risk(), self.settings.risk, self.settings.by
        self.data = data or SplitDataModule(**asdict(config.data), risk=risk, by=by)

    def load(self) -> None:
        """Read the data, build the network, and make the two fit each other."""
        self.data.require_labels_of(self.risk)
        load(self.data, self.trainers)
        self.risk.require_plain(self.data.loaded.train.labels.numpy())
        if self.snapshots:
            terms = self.model, self.data, self.settings.ks, self.trainers.ranks
            given = own_loop.untrained(self.snapshots, *terms)
        else:
            given = self.build(self.settings.seed)
        require_no_transfer_hooks(given)
        require_no_transfer_hooks(self.data)
        require(
            not any(p.dtype in (torch.float16, torch.bfloat16) for p in given.parameters()),
            "The network has half precision, which would round the certified weights when you "
            "load them. Call .float() on it.",
        )
        # This may be the caller's model itself, so never modify it.
        self.untrained, data = adapted(
            given, self.data, self.settings.ks, self.settings.seed, self.risk
        )
        source, data = data.loaded, data.declared(self.config.data.independent)
        if self.risk.labels == "number":
            stored = source.preprocessing | {"outputs": self._outputs}
            data = data.with_source(replace(source, preprocessing=stored))
        leading = data.examples.labels[: source.set_aside].numpy()
        self.data = data.with_risk(self.risk.fitted(source.classes, leading, self._scales_labels))
        name_positive(self.settings.target, self.data)

    @property
    def _scales_labels(self) -> bool:
        """Whether to standardise labels. A user's own loss or weights expect them unscaled."""
        sgd, is_given = (
            self.settings.sgd,
            self.snapshots or (self.settings.pretrained and self.model),
        )
        return not (
            is_given or sgd.loss is not None or (sgd.own_steps and has_own_steps(self.untrained))
        )

    @property
    def _outputs(self) -> int:
        """A built-in regression gets a second output, for the width of its intervals."""
        if self.risk.labels != "number":
            return len(self.data.loaded.classes)
        is_built_in = self.model is None and is_ours(self.config.network["class_path"])
        return 1 + bool(
            is_built_in and self.settings.target.coverage and not self.settings.sgd.loss
        )

    def build(self, seed: int) -> nn.Module:
        """A new network, unless the user gave an instance."""
        if isinstance(self.model, nn.Module):
            return self.model
        sizes = self.data.input_shape, self._outputs, seed
        return (
            built(self.model, *sizes) if self.model else build_network(self.config.network, *sizes)
        )

    def another(self, number: int) -> nn.Module:
        """The network under another seed."""
        with seeded(seed := self.settings.seed + number):
            return prepared(self.build(seed), self.data.input_spec, self.data.risk.facts)

    @property
    def keeps_weights(self) -> bool:
        """With a backbone, `pretrained` is required, and says nothing about the head."""
        return self.settings.pretrained and not self.data.reading.backbone

    @cached_property
    def drawn(self) -> dict[str, Tensor]:
        """The values that replace those of `untrained`, which may have been learned."""
        is_built_in = self.model is None and is_ours(spec_for(self.untrained)["class_path"])
        if self.keeps_weights or self.snapshots or is_built_in:
            return {}
        build = None if isinstance(self.model, nn.Module) else lambda: self.another(1)
        read = read_arrays(self.untrained, probe(self.data.permitted(self.settings.ks)))
        values, faults = drawn_anew(self.untrained, read, self.settings.seed, build)
        require_no_faults(self.untrained, faults)
        return values

    def stored_config(self) -> dict[str, Any]:
        """The settings, in a form that can start another run from any folder."""
        config, reading = self.config.as_dict(), self.data.reading
        config["data"] |= absolute_paths(reading.source, reading.root)
        config["data"]["cache"] = reading.cache and str(Path(reading.cache).expanduser().absolute())
        config["data"]["split_order"] = reading.split_order
        config["target"]["positive"] = self._positive  # Before `name_positive` changed it.
        return config if self.model is None else config | {"network": spec_for(self.untrained)}

    def network(self) -> nn.Module:
        """A new network at the initial weights, which are the first rank's."""
        network = assign(copy.deepcopy(self.untrained).cpu(), self.drawn)
        self.trainers.ranks.copy_from_first([*network.parameters(), *network.buffers()])
        return network

    @property
    def original(self) -> nn.Module | None:
        if self.snapshots:
            return self.snapshots.network
        return self.model if isinstance(self.model, nn.Module) else None

    def stages(self, folder: RunFolder, late_checks: Callable[[], None]) -> StoredStages:
        theirs = self.snapshots
        run = own_loop.full_run(theirs, self.untrained) if theirs else None
        terms = self.data, self.settings, self.trainers, run, self.original, late_checks
        return StoredStages(self.network(), *terms, folder=folder)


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
