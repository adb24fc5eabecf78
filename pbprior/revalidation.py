"""Certifying a stored run's posteriors again, with fresh draws."""

import copy
from dataclasses import replace

from torch import nn

from pbprior.bounds.certificate import Certificate, Row
from pbprior.bounds.monte_carlo import risk_upper_bound
from pbprior.certifier import RowCertifier
from pbprior.data.image_folder import require_same_backbone
from pbprior.data.module import SplitDataModule
from pbprior.deploy.answers import predict
from pbprior.errors import require
from pbprior.gaussian.counting import near_ties
from pbprior.run_folder import RunFolder
from pbprior.settings import MonteCarloSettings
from pbprior.training.stages import Stages


def revalidate(
    run: RunFolder,
    network: nn.Module,
    data: SplitDataModule,
    stages: Stages,
    seed: int,
) -> Certificate:
    """Count the errors again, and compare. Nothing is written."""
    stored = run.certificate()
    require(
        data.sha256 == stored.data["sha256"],
        f"The data differs from the {stored.data['name']} that this run certified. "
        "Point --data.root or --data.source at the same files.",
    )
    if fitted := run.preprocessing().get("backbone"):
        require_same_backbone(fitted, data.loaded.preprocessing["backbone"])
    rows = []
    for row in stored.rows:
        prior, posterior = run.load_distributions(row, copy.deepcopy(network))
        monte_carlo = MonteCarloSettings(
            max_trials=row.counts.passes * row.n, block_size=row.counts.block_size
        )
        certifier = RowCertifier(row.k, prior, row.budget, data, monte_carlo, stages, seed)
        fresh = certifier.certify(
            posterior,
            row.counts.passes,
            row.estimator,
            distance_to_sgd=row.distance_to_sgd,
            prior_distance_to_sgd=row.prior_distance_to_sgd,
            sha256=row.sha256,
        )
        require(
            _agree(row, fresh),
            f"At k = {row.k}, the posterior's error is now counted as {fresh.empirical_risk:.5f}, "
            f"and the certificate says {row.empirical_risk:.5f}. Do not trust this certificate.",
        )
        rows.append(fresh)
    for candidate in stored.deployable.candidates if stored.deployable else ():
        examples = data.bound_set(candidate.k)
        answers = predict(run.load_candidate(candidate, network), examples, "", show_progress=False)
        errors = int((answers != examples.labels).sum())
        require(
            abs(errors - candidate.errors) <= near_ties(len(examples)),
            f"At k = {candidate.k}, the {candidate.origin} network makes {errors} errors, and the "
            f"certificate says {candidate.errors}. Do not trust this certificate.",
        )
    return replace(stored, rows=tuple(rows), deployable=None)


def _agree(stored: Row, fresh: Row) -> bool:
    """Two honest estimates are further apart only with a negligible probability."""
    slacks = (
        risk_upper_bound(r.counts, r.estimator, 1e-12) - r.counts.risk for r in (stored, fresh)
    )
    ties = near_ties(stored.n)
    return (
        abs(fresh.counts.mean_errors - stored.counts.mean_errors) <= ties
        and fresh.counts.risk - stored.counts.risk <= sum(slacks) + ties / stored.n
    )
