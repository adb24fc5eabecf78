"""The record of one run, and its SGD: the run on all of S, and the run to w_k alone."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from pbprior.base.errors import PBPriorError
from pbprior.base.generators import seeded
from pbprior.base.seeds import derive
from pbprior.callbacks.snapshot import Snapshot, copy_weights
from pbprior.data import orders
from pbprior.data.examples import Examples
from pbprior.data.module import SplitDataModule
from pbprior.networks.architectures import is_built_in
from pbprior.networks.checks.copies import Witness
from pbprior.networks.checks.probes import spread_probe
from pbprior.networks.factory import with_weights
from pbprior.networks.layout import Layout
from pbprior.settings import Settings
from pbprior.training.recipe import Recipe
from pbprior.training.request import Request
from pbprior.training.sgd_run import LeadInRun, SGDRun, Trained
from pbprior.training.trainers import Trainers
from pbprior.training.validation import Validation


@dataclass(frozen=True)
class Run:
    """What every stage starts from. `preparation.prepare` makes it from a request.

    Attributes:
        settings: The request's, with the random parameters and the positive class named in full.
        data: In the form that the network takes.
        given: The network as the user gave it. This may be the caller's model, so never modify it.
        network: A copy at the initial weights. Each stage trains a copy of its own.
        assumptions: What the certificate must assume of the user's model.
        notes: What the checks have told the user.
        validation: What the user's recipe validates on, if it needs to.
    """

    request: Request
    settings: Settings
    data: SplitDataModule
    given: nn.Module
    network: nn.Module
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    validation: Validation | None = None

    @property
    def trainers(self) -> Trainers:
        return self.request.trainers

    @property
    def ks(self) -> list[float]:
        return self.request.ks

    @property
    def original(self) -> nn.Module | None:
        """The user's own instance, to which their optimiser or their loss may refer."""
        model, snapshots = self.request.model, self.request.snapshots
        if snapshots:
            return snapshots.network
        return model if isinstance(model, nn.Module) else None

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.network, self.settings.posterior.parameters)

    @cached_property
    def recipe(self) -> Recipe:
        callbacks = self.trainers.options["callbacks"]
        return Recipe.of(self.settings, self.network, self.data, self.ks, callbacks, self.original)

    @cached_property
    def witness(self) -> Witness:
        """Shows whether training one copy of the user's network changes another."""
        return Witness(self.network)

    @property
    def has_users_code(self) -> bool:
        return self.recipe.is_own or not is_built_in(self.network)

    @property
    def sgd_seed(self) -> int:
        return derive(self.settings.seed, "sgd")

    def network_with(self, weights: dict[str, Tensor]) -> nn.Module:
        """A new network from a `state_dict` alone, which is all that is stored."""
        return with_weights(copy.deepcopy(self.network), weights)


def train_on_all(run: Run) -> Trained:
    """SGD on all of S. Unless the user's code runs, it takes each w_k in passing."""
    if theirs := run.request.snapshots:
        assert theirs.network is not None
        # Our optimiser cannot load the state of the user's.
        snapshots = {k: replace(s, optimizer_state={}) for k, s in theirs.snapshots.items()}
        return Trained(copy_weights(theirs.network), snapshots)
    watch(run, run.data.examples)
    ks = () if run.has_users_code else run.ks
    data, held = _validated(run, run.validation) if run.validation else (run.data, None)
    sgd = SGDRun(run.network, run.recipe, data, ks, validation=held)
    trained = sgd.train(run.trainers, "SGD", run.sgd_seed)
    if run.has_users_code:
        run.witness.require_unchanged()
    return trained


def _validated(run: Run, validation: Validation) -> tuple[orders.Loader, Examples]:
    """Others stand in for the examples that are held out, so the order and the schedule stay."""
    examples, seed = run.data.examples, run.sgd_seed
    training, held = validation.split(examples)
    order = orders.mirrored(orders.coupled(len(examples), seed), 0, len(training), seed)
    return orders.Loader(examples, order, run.data.batch_size), held


def train_to(run: Run, k: float) -> Snapshot:
    """w_k from S_k alone. It is the same, bit for bit, as if the full run had taken it."""
    prior_set = run.data.prior_set(k)
    if len(prior_set) == 0:
        return untrained(run)
    watch(run, prior_set)
    return lead_in(run, f"SGD to k={k:.15g}", prior_set)


def untrained(run: Run) -> Snapshot:
    return Snapshot(copy_weights(run.network), {}, torch.get_rng_state(), seen=0)


def lead_in(run: Run, name: str | None, examples: Examples) -> Snapshot:
    """The full run, as far as it stays within these first examples of S."""
    return _led_in(run, name, examples)[1].snapshots[LeadInRun.LAST]


def _led_in(
    run: Run, name: str | None, examples: Examples, validation: Examples | None = None
) -> tuple[LeadInRun, Trained]:
    rows = max(run.recipe.planned_rows or len(run.data.examples), len(examples) + 1)
    loader = orders.LeadIn(examples, rows, run.data.batch_size)
    sgd = LeadInRun(run.network, run.recipe, loader, validation=validation)
    return sgd, sgd.train(run.trainers, name, run.sgd_seed, min_epochs=None, min_steps=None)


def needs_validation(run: Run, examples: Examples) -> bool:
    """Tries the recipe on a few examples. Does it wait for a metric that only validation logs?"""
    trial, _ = _led_in(run, None, examples)
    if not (trial.waiting or trial.steps_a_plateau):
        return False
    if trial.data.served:
        trial, _ = _led_in(run, None, examples, validation=examples)
        for part, metric in trial.waiting:
            raise PBPriorError(
                f"{part} follows {metric}, which neither training nor validation logs. Log it, or "
                f"monitor one of those that are logged: {', '.join(trial.logged) or 'none'}."
            )
    return True


def watch(run: Run, examples: Examples) -> None:
    """Call it before the user's code trains on these examples."""
    if run.has_users_code:
        with seeded(0):
            run.witness.watching(spread_probe(examples))
