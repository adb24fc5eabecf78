"""The method, top to bottom."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from torch import Tensor, nn

from pbprior.bounds.accountant import Accountant
from pbprior.bounds.certificate import Certificate
from pbprior.bounds.deployable import Deployable, DeployableAccountant
from pbprior.callbacks import Snapshot
from pbprior.certifier import RowCertifier
from pbprior.checks.architecture import require_deterministic
from pbprior.checks.copies import Witness
from pbprior.checks.probing import probe
from pbprior.checks.signature import signature
from pbprior.data import orders
from pbprior.data.module import SplitDataModule
from pbprior.deploy.candidates import certify_candidates
from pbprior.gaussian.layout import Layout
from pbprior.run_folder import RunFolder
from pbprior.settings import Settings
from pbprior.streams import derive
from pbprior.training.priors import PriorBuilder
from pbprior.training.resuming import fit_resumably
from pbprior.training.sgd import SGDModule
from pbprior.training.stages import Stages


@dataclass(frozen=True)
class FullRun:
    """SGD on all of S: w_0, w_T, each w_k, and what the certificate says about the run."""

    untrained: nn.Module
    trained: nn.Module
    snapshots: Mapping[float, Snapshot]
    facts: dict[str, Any]

    def describe(self, data: SplitDataModule) -> dict[str, Any]:
        return self.facts | {
            "has_buffers": any(True for _ in self.trained.buffers()),
            "signature": signature(self.trained, data.input_spec),
        }


def fit(
    network: nn.Module, data: SplitDataModule, settings: Settings, stages: Stages, run: RunFolder
) -> Certificate:
    """Train a copy of the untrained `network` on S, and certify a posterior at each k."""
    witness = Witness(network, probe(data.examples))
    sgd = run_sgd(network, data, settings, stages)
    witness.require_unchanged()
    snapshots = sgd.snapshot_callback.snapshots
    facts: dict[str, Any] = {"epochs": sgd.epochs, "training_error": sgd.training_error}
    facts["sha256"] = run.save_sgd(sgd.network, snapshots)
    sgd.require_target_reached("SGD", "sgd", "trainer.max_epochs")
    return certify_run(FullRun(network, sgd.network, snapshots, facts), data, settings, stages, run)


def certify_run(
    sgd: FullRun, data: SplitDataModule, settings: Settings, stages: Stages, run: RunFolder
) -> Certificate:
    accountant = Accountant(settings.delta, settings.monte_carlo.share, settings.ks)
    priors = prior_builder(sgd.untrained, data, settings, stages)
    layout = priors.layout
    singles = DeployableAccountant(settings.delta, len(settings.ks))
    described = data.describe() | run.save_data(data)
    rows, networks = [], []
    for k in settings.ks:
        prior = priors.build(k, sgd.snapshots[k], data.prior_set(k))
        prior_hash = run.save_prior(k, prior)
        # Trained weights can show a fault that the initial ones hid.
        require_deterministic(prior.network, data.examples, len(data.loaded.classes))
        n = len(data.bound_set(k))
        inequality, trade_offs = settings.bound.inequality, settings.bound.trade_offs(n)
        budget = accountant.budget(n, inequality, prior.variances, trade_offs)

        # Only from here on does anything about this row depend on the bound set.
        certifier = RowCertifier(
            k, prior, budget, data, settings.monte_carlo, stages, settings.seed
        )
        sgd_solution = layout.flatten(sgd.trained.state_dict())
        posterior, plan = certifier.fit(settings.posterior, sgd_solution, prior_hash)
        posterior_hash = run.save_posterior(k, layout, posterior)
        posterior_mean = layout.unflatten(posterior.gaussian.mean)
        row = certifier.certify(
            posterior,
            plan.passes,
            plan.estimator,
            distance_to_sgd=_distance(sgd.trained, prior.network, posterior_mean),
            prior_distance_to_sgd=_distance(sgd.trained, prior.network, {}),
            sha256={"prior": prior_hash, "posterior": posterior_hash},
        )
        run.save_row(row)
        rows.append(row)
        networks += certify_candidates(certifier, posterior, row, singles, settings.seed, run)

    return Certificate(
        delta=settings.delta,
        m=data.m,
        ledger=accountant.ledger,
        rows=tuple(rows),
        prior=settings.prior.kind,
        random_parameters=tuple(layout.shapes),
        data=described,
        sgd=sgd.describe(data),
        seeds={"seed_everything": settings.seed, "split_seed": data.split_seed},
        split_order=data.split_order,
        versions={name: version(name) for name in ("pbprior", "torch", "lightning")},
        deployable=Deployable(settings.delta, singles.ledger, tuple(networks)),
        pretrained=settings.pretrained,
        assumptions=data.assumptions,
        warnings=data.loaded.warnings,
    )


def run_sgd(
    network: nn.Module, data: SplitDataModule, settings: Settings, stages: Stages
) -> SGDModule:
    sgd = SGDModule(
        copy.deepcopy(network), settings.sgd, data.examples, settings.ks, ranks=stages.ranks
    )
    fit_resumably(stages, "SGD", sgd, data, derive(settings.seed, "sgd"))
    return sgd


def prior_builder(
    untrained: nn.Module, data: SplitDataModule, settings: Settings, stages: Stages
) -> PriorBuilder:
    layout = Layout.of(untrained, settings.posterior.parameters)
    order = orders.coupled(len(data.examples), derive(settings.seed, "sgd"))
    return PriorBuilder(untrained, layout, settings, stages, order, data.batch_size)


def _distance(first: nn.Module, second: nn.Module, replaced: dict[str, Tensor]) -> float:
    """Euclidean, over all parameters, with some of `second`'s replaced."""
    others = dict(second.named_parameters()) | replaced
    gaps = (mine.detach().double() - others[name] for name, mine in first.named_parameters())
    return sum(gap.square().sum().item() for gap in gaps) ** 0.5
