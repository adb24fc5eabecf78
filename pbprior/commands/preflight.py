"""The checks that come before any training."""

import copy
import warnings
from contextlib import nullcontext

import torch
from torch import nn

from pbprior.base.errors import collecting, note, require
from pbprior.commands.adapting import with_last_layer
from pbprior.commands.job import Job
from pbprior.commands.own_loop import continues
from pbprior.data.examples import Subset
from pbprior.method.stages import Stages
from pbprior.method.targets import require_provable
from pbprior.networks.architectures import is_built_in, is_plain
from pbprior.networks.checks import require_certifiable, require_suited_outputs
from pbprior.networks.checks.behaviour import require_padding_free_under_noise, safely_random
from pbprior.networks.checks.copies import needs_unfused
from pbprior.networks.checks.probes import probe
from pbprior.networks.factory import signature
from pbprior.networks.layout import Layout
from pbprior.networks.tracing import Uses

_MANY_RANDOM_WEIGHTS = 5_000_000
_PRETRAINED = "the pretrained weights{} were trained and chosen without any of these examples."
_CHOSEN = (
    "your model's architecture and constants, such as masks and the columns that it selects, were "
    "chosen without these examples."
)
_DRAWN = "your model's weights were drawn anew, since they were not declared pretrained."
_UNFUSED = "wherever you run your own class, torch.backends.mha.set_fastpath_enabled is False."
_SAME_CLASS = "you load the weights into the same class, built with the same arguments."
_OWN_LOOP = "in its first epoch, your training loop used no data but the batches that it was given."
_CONTINUED_LATE = (
    "Your own loop has shown your code all the data, so that code cannot continue a prior: it may "
    "have kept examples. Leave prior.kind at snapshot, or give certify the model and no snapshots."
)
# With fewer permitted examples the checks are weak, so they are repeated once the priors are done.
_ENOUGH_TO_CHECK = 100


class Preflight:
    """Checks a loaded job. Until `check_again`, the network gets only the smallest S_k."""

    def __init__(self, job: Job) -> None:
        self.job, self.network, self.data, self.settings = (
            job,
            job.untrained,
            job.data,
            job.settings,
        )
        self.permitted = job.data.permitted(job.settings.ks)
        self.build = None if isinstance(job.model, nn.Module) else job.another

    def check_network(self) -> None:
        classes = self.data.loaded.classes
        require(
            classes != ("-100", *map(str, range(len(classes) - 1))),
            "Some labels are -100, which torch's losses ignore, and the certificate would count as "
            "a class. Remove those examples.",
        )
        require_certifiable(self.network, self.permitted, classes, self.build)
        require_suited_outputs(self.network, self.permitted, self.data.risk)
        self.data.risk.require_bounded(self.permitted.labels.numpy())
        self.name_random_parameters()

    def check_again(self) -> None:
        examples, classes = self.data.examples, self.data.loaded.classes
        require_padding_free_under_noise(self.network, self.settings.posterior.parameters, examples)
        if len(self.permitted) < _ENOUGH_TO_CHECK:
            require_certifiable(self.network, examples, classes, self.build)

    def name_random_parameters(self) -> None:
        named = with_last_layer(self.settings.posterior.parameters, self.network, self.permitted)
        self.settings.posterior.parameters = safely_random(self.network, named, self.permitted)

    def try_recipe(self, stages: Stages) -> None:
        """Runs the recipe's first steps, so that a broken one fails before anything is written."""
        if self.job.snapshots:
            is_theirs = stages.recipe.is_own or not is_plain(self.network)
            return require(not (is_theirs and continues(self.settings)), _CONTINUED_LATE)
        if not stages.recipe.is_own:
            return None
        rows = torch.arange(min(len(self.permitted), 3 * self.data.batch_size))
        theirs = self.job.original
        with Uses.of(theirs) if theirs is not None else nullcontext(None) as uses:
            stages.lead_in(None, Subset(self.permitted, rows))
        require(
            not (uses and uses.found),
            "pbprior trains a copy of your model, and your recipe still computes with the "
            "parameters of the original. Replace its lambdas and closures with methods or objects, "
            "which are copied with the model.",
        )

    def check(self) -> tuple[list[str], list[str]]:
        """Refuse what is plainly wrong. Returns the assumptions and warnings that remain."""
        network, settings = self.network, self.settings
        settings.target.positive_among(self.data.loaded.classes)
        self.data.require_independent()
        require_provable(self.data, settings)
        with collecting() as warned:
            self.check_network()
            assumed = self._weights()
        size = Layout.of(network, settings.posterior.parameters).size
        if size > _MANY_RANDOM_WEIGHTS and settings.monte_carlo.block_size == 1:
            warnings.warn(
                f"Drawing {size:,} weights for each prediction may take hours. To make only the "
                "last layer random, name it in posterior.parameters.",
                stacklevel=1,
            )
        assumed += [_UNFUSED] * needs_unfused(network, probe(self.permitted))
        if not signature(copy.deepcopy(network).cpu(), self.data.input_spec):
            assumed.append(_SAME_CLASS)  # It rejects the made-up inputs that loading tests it on.
        return assumed + ([_OWN_LOOP] if self.job.snapshots else []), warned

    def _weights(self) -> list[str]:
        """What is assumed of the initial weights."""
        job, theirs, trunk = self.job, self.job.snapshots, self.data.reading.backbone
        if job.keeps_weights:
            if theirs and not (theirs.pretrained or theirs.undrawn):
                note("The weights were drawn anew, since SnapshotCallback lacked pretrained=True.")
            return [_PRETRAINED.format("")]
        assumed = [_PRETRAINED.format(f" of {trunk}")] if trunk else []
        if theirs and theirs.pretrained:
            return [*assumed, _PRETRAINED.format("")]
        if theirs:
            require(not theirs.undrawn, theirs.undrawn)
        if job.drawn and self.build:
            note(
                f"The model's code loads or copies {len(job.drawn)} tensors, first "
                f"{next(iter(job.drawn))}. They were drawn anew, or shuffled if NumPy may have "
                "drawn them. If none of these examples shaped them, keep them with "
                "pretrained=True (--pretrained true)."
            )
        is_theirs = job.model is not None or not is_built_in(self.network)
        return assumed + [_CHOSEN] * is_theirs + [_DRAWN] * bool(theirs or job.drawn)
