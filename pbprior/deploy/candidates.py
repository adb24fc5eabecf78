"""Certifying single networks: at each k one draw and the prior's mean, and through them any."""

import torch
from torch import nn

from pbprior.bounds.certificate import Row
from pbprior.bounds.deployable import Candidate, Deployable, DeployableAccountant, Disagreement
from pbprior.certifier import RowCertifier
from pbprior.checks.signature import signature
from pbprior.data.examples import Examples
from pbprior.deploy.answers import predict
from pbprior.gaussian.counting import count_loaded_errors
from pbprior.run_folder import RunFolder
from pbprior.streams import drawn_noise
from pbprior.training.posterior import Posterior


def certify_candidates(
    certifier: RowCertifier,
    posterior: Posterior,
    row: Row,
    accountant: DeployableAccountant,
    seed: int,
    run: RunFolder,
) -> list[Candidate]:
    prior, test_set = certifier.prior, certifier.test_set
    noise = torch.from_numpy(drawn_noise(seed, row.k, prior.layout.size))
    variance = posterior.prior_variance
    drawn, log_ratio = prior.gaussian.draw_from(posterior.gaussian, noise, variance.value)
    drawn, log_ratio = certifier.stages.ranks.first((drawn, log_ratio))
    network, input_spec = prior.network_with(drawn), certifier.input_spec

    def test_error(weights: torch.Tensor) -> float | None:
        return certifier.errors(weights, test_set) / len(test_set) if test_set else None

    return [
        accountant.drawn(
            row.n,
            count_loaded_errors(
                certifier.gibbs, drawn, certifier.bound_set, certifier.stages.ranks
            ),
            log_ratio,
            variance.weight,
            k=row.k,
            test_error=test_error(drawn),
            sha256=run.save_drawn(row.k, network.state_dict()),
            signature=signature(network, input_spec),
        ),
        accountant.prior(
            row.n,
            row.holdout_errors,
            k=row.k,
            test_error=test_error(prior.gaussian.mean),
            sha256=row.sha256["prior"],
            signature=signature(prior.network, input_spec),
        ),
    ]


def certify_fixed(
    fixed: nn.Module,
    architecture: nn.Module,
    unlabelled: Examples,
    deployable: Deployable,
    run: RunFolder,
    progress: bool,
) -> Disagreement:
    answers = predict(fixed, unlabelled, "fixed network", progress)
    counts = []
    for candidate in deployable.candidates:
        title = f"{candidate.origin} k={candidate.k:.15g}"
        theirs = predict(run.load_candidate(candidate, architecture), unlabelled, title, progress)
        counts.append(int((answers != theirs).sum()))
    return deployable.through_disagreement(counts, len(unlabelled))
