"""The stages of the method. `pbprior.storage` overrides them to store their results."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor, nn

from pbprior.base.seeds import derive
from pbprior.bounds.deployable import Candidate, DeployableAccountant
from pbprior.bounds.ledger import Bounder
from pbprior.bounds.monte_carlo import Plan
from pbprior.callbacks import Snapshot
from pbprior.certificates.records import Evidence, Row
from pbprior.checks.architecture import require_deterministic
from pbprior.checks.copies import Witness
from pbprior.checks.probing import probe
from pbprior.compute.generators import seeded
from pbprior.data import orders
from pbprior.data.examples import Examples
from pbprior.data.module import SplitDataModule
from pbprior.errors import require
from pbprior.gaussian.layout import Layout
from pbprior.gaussian.prior import Posterior, Prior
from pbprior.method.certifier import RowCertifier
from pbprior.method.networks import SingleNetworks
from pbprior.networks.building import with_weights
from pbprior.priors import PRIORS
from pbprior.priors.builder import PriorStart
from pbprior.settings.sections import Settings
from pbprior.training.continuation import Continuation
from pbprior.training.parts import Parts
from pbprior.training.recipe import OwnLoop, Recipe, balanced_weights, has_own_steps
from pbprior.training.sgd_run import SGDRun
from pbprior.training.trainers import Trainers
from pbprior.training.trial import Outcome, require_repeated, trial


@dataclass(frozen=True)
class FullRun:
    """SGD on all of S: w_T, and each w_k."""

    trained: nn.Module
    snapshots: Mapping[float, Snapshot]
    epochs: int | None = None
    training_error: float | None = None
    loop: OwnLoop | None = None


@dataclass
class Stages:
    """`network` is untrained, and stays so. `own_run` is a user's own loop, which replaces ours."""

    network: nn.Module
    data: SplitDataModule
    settings: Settings
    trainers: Trainers
    own_run: FullRun | None = None

    def __post_init__(self) -> None:
        self.layout = Layout.of(self.network, self.settings.posterior.parameters)
        self.recipe = self._recipe()
        self.builder = PRIORS.chosen(self.settings.prior.kind)
        self._sgd_seed = derive(self.settings.seed, "sgd")

    def _recipe(self) -> Recipe:
        settings, data, sgd = self.settings, self.data, self.settings.sgd
        loop = self.own_run.loop if self.own_run else None
        weights, planned = None, None
        if sgd.class_weight:
            weights = balanced_weights(data.prior_set(min(settings.ks)).labels)
        if data.loaded.groups is not None:  # The sizes of the bound set's groups are data too.
            require(
                settings.prior.order == "fresh",
                "With groups, a mirrored order depends on the bound set. Give prior.order fresh.",
            )
            planned = max(data.expected_rows(self._first_k), data.m)
        own_steps = sgd.own_steps and (loop is not None or has_own_steps(self.network))
        recipe = Recipe(sgd, weights, Parts.of(sgd), data.loaded.form, own_steps, loop)
        recipe.continuing(settings.prior)  # It refuses what would go unused.
        return replace(recipe, planned_rows=planned, cuda_graphs=settings.cuda_graphs)

    @property
    def _first_k(self) -> float:
        """The smallest whose prior has seen an example."""
        return next((k for k in self.settings.ks if self.data.prior_size(k)), 0.0)

    @property
    def trial_rows(self) -> int:
        return max(self.data.prior_size(self._first_k), self.data.batch_size + 1)

    def trial(self, data: SplitDataModule | None = None) -> Outcome:
        """The first steps of a user's recipe."""
        if not self.recipe.is_own:
            return []
        return trial(self.network, self.recipe, data or self.data, self.trainers, self.trial_rows)

    def run_sgd(self) -> FullRun:
        if self.own_run:
            return self.keep_sgd(self.own_run)
        witness, before = Witness(self.network, probe(self.data.examples)), self.trial()
        sgd = self.train_sgd()
        witness.require_unchanged()
        require_repeated(before, self.trial(), self.trainers.device)
        trained = with_weights(copy.deepcopy(self.network), sgd.network.state_dict())
        snapshots = sgd.snapshot_callback.snapshots
        run = self.keep_sgd(FullRun(trained, snapshots, sgd.epochs, sgd.training_error))
        sgd.require_target_reached("SGD", "sgd", "trainer.max_epochs")
        return run

    def train_sgd(self) -> SGDRun:
        ks, ranks = self.settings.ks, self.trainers.ranks
        sgd = SGDRun(self.network, self.recipe, self.data.examples, ks, ranks=ranks)
        self.trainers.fit_sgd("SGD", sgd, self.data, self._sgd_seed)
        return sgd

    def keep_sgd(self, run: FullRun) -> FullRun:
        """It is called even if the run then turns out to have missed its target error."""
        return run

    def build_prior(self, k: float, snapshot: Snapshot, prior_set: Examples) -> Prior:
        settings, data, ranks = self.settings, self.data, self.trainers.ranks
        continuation = Continuation(
            name=f"prior k={k:.15g}",
            architecture=self.network,
            snapshot=snapshot,
            recipe=self.recipe,
            settings=settings.prior,
            trainers=self.trainers,
            full_run=orders.coupled(len(data.examples), self._sgd_seed),
            batch_size=data.batch_size,
            seed=settings.seed,
        )
        with seeded(derive(settings.seed, "prior builder", k)):
            # A copy, so that nothing of a larger S_k stays in it.
            start = PriorStart(prior_set, self.layout, continuation)
            prior = copy.deepcopy(self.builder).build(start)
        require(isinstance(prior, Prior), "prior.kind must return start.prior(…) from build().")
        # Devices round differently, and every rank must count the errors of the same network.
        ranks.copy_from_first([*prior.network.parameters(), *prior.network.buffers()])
        # Trained weights can show a fault that the initial ones hid.
        require_deterministic(prior.network, data.examples, len(data.loaded.classes))
        return replace(prior, gaussian=ranks.first(prior.gaussian))

    def certifier(self, k: float, prior: Prior, bound_set: Examples) -> RowCertifier:
        test_set, settings = self.data.loaded.test, self.settings
        return RowCertifier(
            k, prior, bound_set, test_set, settings.monte_carlo, self.trainers, settings.seed
        )

    def train_posterior(
        self, certifier: RowCertifier, bounder: Bounder, sgd: FullRun
    ) -> tuple[Posterior, Plan]:
        starts = {"prior": certifier.prior.network, "sgd": sgd.trained, "initial": self.network}
        start = self.layout.flatten(starts[self.settings.posterior.start].state_dict())
        found = certifier.train(bounder, self.settings.posterior, start, self.settings.cuda_graphs)
        return certifier.choose(found, bounder)

    def measure(self, certifier: RowCertifier, posterior: Posterior, plan: Plan) -> Evidence:
        return certifier.measure(posterior, plan.passes)

    def row(
        self,
        certifier: RowCertifier,
        bounder: Bounder,
        posterior: Posterior,
        plan: Plan,
        evidence: Evidence,
        sgd: FullRun,
    ) -> Row:
        prior, mean = certifier.prior.network, self.layout.unflatten(posterior.gaussian.mean)
        return Row.from_evidence(
            bounder,
            evidence,
            plan.estimator,
            posterior.prior_variance,
            k=certifier.k,
            tensor_variances=posterior.tensor_variances,
            distance_to_sgd=_distance(sgd.trained, prior, mean),
            prior_distance_to_sgd=_distance(sgd.trained, prior, {}),
            sha256={},
        )

    def single_networks(
        self, certifier: RowCertifier, posterior: Posterior, row: Row, singles: DeployableAccountant
    ) -> list[Candidate]:
        return SingleNetworks(certifier, row, self.data, self.settings, singles).candidates(
            posterior
        )


def _distance(first: nn.Module, second: nn.Module, replaced: dict[str, Tensor]) -> float:
    """Euclidean, over all parameters, with some of `second`'s replaced."""
    others = dict(second.named_parameters()) | replaced
    gaps = (mine.detach().double() - others[name] for name, mine in first.named_parameters())
    return sum(gap.square().sum().item() for gap in gaps) ** 0.5
