"""The checks that come before any training."""

import warnings
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import nn

from pbprior.base.notes import caveat, collecting
from pbprior.checks.architecture import require_certifiable, require_suited_outputs
from pbprior.checks.padding import require_padding_free_under_noise, safely_random
from pbprior.checks.untrained import builds_fresh, require_untrained
from pbprior.commands.adapting import with_last_layer
from pbprior.commands.job import Job
from pbprior.commands.own_loop import continues
from pbprior.compute.generators import seeded
from pbprior.compute.uses import Uses
from pbprior.data.examples import Subset
from pbprior.errors import require
from pbprior.gaussian.layout import Layout
from pbprior.method.stages import Stages
from pbprior.networks.preparing import prepared

_MANY_RANDOM_WEIGHTS = 5_000_000
_PRETRAINED = "the pretrained weights{} were trained and chosen without any of these examples."
_UNTRAINED = "no part of the initial weights was trained on these examples."
_OWN_LOOP = "in its first epoch, your training loop used no data but the batches that it was given."
_CONTINUED_LATE = (
    "Your module continued the priors after your own loop had handed it all the data, and pbprior "
    "cannot check that it kept none. If it keeps examples in a class attribute, a global or a "
    "file, the bound is false. To rule that out, give certify the untrained model and no snapshots."
)
_UNWATCHED = (
    "Your network did not run on the DataModule's inputs as they are, so pbprior cannot check that "
    "its snapshots share no state with your later training. If they do, the bound is false. Make "
    "forward take those inputs, or give certify the untrained model and no snapshots."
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
        self.build = None if isinstance(job.model, nn.Module) else self._another

    def _another(self, number: int) -> nn.Module:
        with seeded(seed := self.settings.seed + number):
            return prepared(self.job.build(seed), self.data.input_spec, self.data.risk.facts)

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
            if self._may_be_trained:
                require_untrained(self.network, examples)

    @cached_property
    def _may_be_trained(self) -> bool:
        is_fresh = self.build and builds_fresh(self.network, self.build)
        return not (self.settings.pretrained or is_fresh)

    def name_random_parameters(self) -> None:
        named = with_last_layer(self.settings.posterior.parameters, self.network, self.permitted)
        self.settings.posterior.parameters = safely_random(self.network, named, self.permitted)

    def try_recipe(self, stages: Stages) -> None:
        """Runs the recipe's first steps, so that a broken one fails before anything is written."""
        if not stages.recipe.is_own or (self.job.snapshots and not continues(self.settings)):
            return
        rows = torch.arange(min(len(self.permitted), 3 * self.data.batch_size))
        theirs = self.job.snapshots.module if self.job.snapshots else self.job.original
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
        with collecting() as warned:
            warned += self.job.warned
            self.check_network()
            if self.job.snapshots and not self.job.snapshots.witness:
                caveat(_UNWATCHED)
            if self.job.snapshots and continues(self.settings) and settings.sgd.own_steps:
                caveat(_CONTINUED_LATE)
        size = Layout.of(network, settings.posterior.parameters).size
        if size > _MANY_RANDOM_WEIGHTS and settings.monte_carlo.block_size == 1:
            warnings.warn(
                f"Drawing {size:,} weights for each prediction may take hours. To make only the "
                "last layer random, name it in posterior.parameters.",
                stacklevel=1,
            )
        trunk = self.data.reading.backbone
        assumed = [_PRETRAINED.format(f" of {trunk}" * bool(trunk))] if settings.pretrained else []
        if self._may_be_trained:
            require_untrained(network, self.permitted)
            assumed.append(_UNTRAINED)
        return assumed + ([_OWN_LOOP] if self.job.snapshots else []), warned
