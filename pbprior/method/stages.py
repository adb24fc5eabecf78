"""The stages of the method. `pbprior.storage` overrides them to store their results."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from pbprior.base.errors import require
from pbprior.base.generators import seeded
from pbprior.base.seeds import derive
from pbprior.bounds.deployable import Candidate
from pbprior.bounds.ledger import Bounder, DeployableAccountant
from pbprior.bounds.monte_carlo import Plan
from pbprior.callbacks import Snapshot
from pbprior.callbacks.snapshot import copy_weights
from pbprior.certificate.records import Row
from pbprior.data import orders
from pbprior.data.examples import Examples
from pbprior.data.module import SplitDataModule
from pbprior.networks.architectures import is_built_in
from pbprior.networks.checks import require_deterministic
from pbprior.networks.checks.copies import Witness
from pbprior.networks.checks.probes import spread_probe
from pbprior.networks.factory import with_weights
from pbprior.networks.layout import Layout
from pbprior.posterior.fast import FastPosteriorModule
from pbprior.posterior.module import PosteriorModule, RowTerms
from pbprior.posterior.single_networks import SingleNetworks
from pbprior.priors.builder import PRIORS, PriorStart
from pbprior.priors.gaussian import Posterior, Prior
from pbprior.settings import Settings
from pbprior.training.continuation import Continuation
from pbprior.training.lead_in import LeadInRun
from pbprior.training.learning import note_failed_training
from pbprior.training.recipe import Recipe
from pbprior.training.sgd_run import SGDRun
from pbprior.training.trainers import Trainers


@dataclass(frozen=True)
class FullRun:
    """SGD on all of S: w_T, and each w_k."""

    trained: nn.Module
    snapshots: Mapping[float, Snapshot]
    epochs: int | None = None
    training_error: float | None = None


@dataclass
class Stages:
    """`network` is untrained, and stays so. `own_run` is a user's own loop, which replaces ours.

    `original` is the user's instance of the network.
    `late_checks` hand the network examples that a prior may not see, so they wait for the priors.
    """

    network: nn.Module
    data: SplitDataModule
    settings: Settings
    trainers: Trainers
    own_run: FullRun | None = None
    original: nn.Module | None = None
    late_checks: Callable[[], None] = field(default=lambda: None)

    def __post_init__(self) -> None:
        self.layout = Layout.of(self.network, self.settings.posterior.parameters)
        given = self.settings, self.network, self.data
        self.recipe = Recipe.of(*given, self.trainers.options["callbacks"], self.original)
        self.builder = PRIORS.chosen(self.settings.prior.kind)
        self._chosen_epochs: dict[float, int] = {}
        self._sgd_seed = derive(self.settings.seed, "sgd")

    @property
    def runs_users_code(self) -> bool:
        return self.recipe.is_own or not is_built_in(self.network)

    def snapshot(self, k: float) -> Snapshot:
        """Trains to w_k. A user's code gets S_k alone, since it could remember later examples."""
        if self.own_run or not self.runs_users_code:
            return self.full_run.snapshots[k]
        prior_set = self.data.prior_set(k)
        if len(prior_set) == 0:
            return Snapshot(copy_weights(self.network), {}, torch.get_rng_state(), seen=0)
        self._watch(prior_set)
        return self.lead_in(f"SGD to k={k:.15g}", prior_set)

    def lead_in(self, name: str | None, examples: Examples) -> Snapshot:
        """The full run, as far as it stays within these first examples of S."""
        rows = max(self.recipe.planned_rows or len(self.data.examples), len(examples) + 1)
        run = LeadInRun(self.network, self.recipe, examples, ranks=self.trainers.ranks)
        loader = orders.LeadIn(examples, rows, self.data.batch_size)
        self.trainers.fit_sgd(name, run, loader, self._sgd_seed, min_epochs=None, min_steps=None)
        return run.snapshots[0]

    def _watch(self, examples: Examples) -> None:
        if self.runs_users_code:
            with seeded(0):
                self._witness.watching(spread_probe(examples))

    @cached_property
    def _witness(self) -> Witness:
        return Witness(self.network)

    @cached_property
    def full_run(self) -> FullRun:
        if self.own_run:
            return self.keep_sgd(self.own_run)
        self._watch(self.data.examples)
        ks = () if self.runs_users_code else self.settings.ks
        sgd = SGDRun(self.network, self.recipe, self.data.examples, ks, ranks=self.trainers.ranks)
        self.trainers.fit_sgd("SGD", sgd, self.data, self._sgd_seed)
        self._witness.require_unchanged()
        trained = with_weights(copy.deepcopy(self.network), sgd.weights())
        run = self.keep_sgd(FullRun(trained, sgd.snapshots, sgd.epochs, sgd.training_error))
        sgd.require_target_reached("SGD", "sgd", "trainer.max_epochs")
        return run

    def keep_sgd(self, run: FullRun) -> FullRun:
        """A hook for storing the run. It is called even if the run missed its target error."""
        return run

    def _continuation(self, k: float, snapshot: Snapshot) -> Continuation:
        return Continuation(
            name=f"prior k={k:.15g}",
            architecture=self.network,
            snapshot=snapshot,
            recipe=self.recipe,
            settings=self.settings.prior,
            trainers=self.trainers,
            full_run=orders.coupled(len(self.data.examples), self._sgd_seed),
            batch_size=self.data.batch_size,
            seed=self.settings.seed,
            epochs=partial(self._epochs, k, snapshot),
        )

    def chooses_epochs_at(self, k: float) -> float:
        """Similar ks share one choice, made on the smallest S_k with half of their examples."""
        size = self.data.prior_size
        return next(j for j in (*self.settings.ks, k) if size(k) <= 2 * size(j) <= 2 * size(k))

    def _epochs(self, k: float, snapshot: Snapshot) -> int:
        first = self.chooses_epochs_at(k)
        if len(self.settings.prior.budgets) == 1:
            return self.settings.prior.budgets[0]
        if first not in self._chosen_epochs:
            trial = self._continuation(first, snapshot if first == k else self.snapshot(first))
            self._chosen_epochs[first] = trial.choose_epochs(self.data.prior_set(first))
        return self._chosen_epochs[first]

    def build_prior(self, k: float, snapshot: Snapshot, prior_set: Examples) -> Prior:
        settings, ranks = self.settings, self.trainers.ranks
        continuation = self._continuation(k, snapshot)
        with seeded(derive(settings.seed, "prior builder", k)):
            # A copy, so that nothing of a larger S_k stays in it.
            start = PriorStart(prior_set, self.layout, continuation)
            prior = copy.deepcopy(self.builder).build(start)
        require(isinstance(prior, Prior), "prior.kind must return start.prior(…) from build().")
        # Devices round differently, and every rank must count the errors of the same network.
        ranks.copy_from_first([*prior.network.parameters(), *prior.network.buffers()])
        return replace(prior, gaussian=ranks.first(prior.gaussian))

    def check_priors(self, priors: Sequence[Prior]) -> None:
        """These checks hand the network examples that a prior may not see."""
        self.late_checks()
        for prior in priors:  # Trained weights can show a fault that the initial ones hid.
            require_deterministic(prior.network, self.data.examples, self.data.loaded.classes)
        if self.runs_users_code and self.settings.prior.kind != "zero":
            seen = self.data.prior_set(max(self.settings.ks))
            augment = self.recipe.fresh(self.network).augmented
            changes = self.recipe.parts.transform is not None
            note_failed_training(
                priors[-1].network, self.network, seen, augment if changes else None, self.data.risk
            )

    def row_terms(self, k: float, prior: Prior) -> tuple[RowTerms, Tensor]:
        """The inputs of the row at k, and the weights at which the posterior's mean starts."""
        solution = self.full_run.trained
        starts = {"prior": prior.network, "sgd": solution, "initial": self.network}
        start = self.layout.flatten(starts[self.settings.posterior.start].state_dict())
        weights = dict(solution.named_parameters())
        return RowTerms(k, prior, self.settings, weights, self.data.identity, self.data.risk), start

    def posterior_module(self, k: float, prior: Prior, bounder: Bounder) -> PosteriorModule:
        (terms, start), trainers = self.row_terms(k, prior), self.trainers
        module = FastPosteriorModule(terms, bounder, start)
        module.open(self.data, trainers.device, trainers.ranks, trainers.show_progress)
        return module

    def train_posterior(self, module: PosteriorModule) -> tuple[Posterior, Plan]:
        if self.settings.posterior.steps:
            self.trainers.fit_posterior(module)
        return module.choose()

    def validate(self, module: PosteriorModule) -> Row:
        self.trainers.validate(module)
        return module.row(module.evidence)

    def single_networks(
        self, module: PosteriorModule, row: Row, singles: DeployableAccountant
    ) -> list[Candidate]:
        assert module.posterior is not None
        networks = SingleNetworks(module.certifier, row, self.data, self.settings, singles)
        return networks.candidates(module.posterior)
