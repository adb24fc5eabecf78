"""The method, top to bottom. docs/method.md follows it."""

from dataclasses import dataclass

from pbprior.bounds.deployable import Candidate, Deployable
from pbprior.bounds.fields import LedgerEntry
from pbprior.bounds.ledger import Accountant, DeployableAccountant
from pbprior.certificate.records import Row
from pbprior.data.module import SplitDataModule
from pbprior.method.stages import FullRun, Stages
from pbprior.settings import Settings


@dataclass(frozen=True)
class Result:
    sgd: FullRun
    ledger: tuple[LedgerEntry, ...]
    rows: tuple[Row, ...]
    deployable: Deployable


def single_accountant(data: SplitDataModule, settings: Settings) -> DeployableAccountant:
    covers_fixed = data.loaded.groups is None and data.risk.kind == "error"
    return DeployableAccountant(
        settings.delta, len(settings.ks), settings.family_size, settings.named, covers_fixed
    )


def certify(stages: Stages) -> Result:
    settings, data = stages.settings, stages.data
    inequality, values = settings.bound.formula, settings.bound.trade_offs

    # δ is divided before any example is seen.
    gibbs = Accountant(
        settings.delta, settings.monte_carlo.share, settings.ks, settings.family_size
    )
    singles = single_accountant(data, settings)

    # Each prior depends on S_k alone, and is finished before the user's code gets a later example.
    priors = [stages.build_prior(k, stages.snapshot(k), data.prior_set(k)) for k in settings.ks]
    stages.check_priors(priors)
    sgd = stages.full_run

    rows: list[Row] = []
    networks: list[Candidate] = []
    for k, prior in zip(settings.ks, priors, strict=True):
        n = len(data.bound_set(k))
        bounder = gibbs.bounder(n, inequality, prior.variances, values, data.distinct(k))

        # The posterior may depend on everything. Its errors are then counted with new draws.
        posterior = stages.posterior_module(k, prior, bounder)
        stages.train_posterior(posterior)
        rows.append(stages.validate(posterior))

        # One draw from the posterior, and the prior's mean, get claims of their own.
        networks += stages.single_networks(posterior, rows[-1], singles)

    deployable = Deployable(settings.delta, singles.ledger, tuple(networks), settings.named)
    return Result(sgd, gibbs.ledger, tuple(rows), deployable)
