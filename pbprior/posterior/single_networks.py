"""The claims about a row's single networks: one draw from the posterior, and the prior's mean."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from pbprior.base.errors import PBPriorError
from pbprior.base.ranks import SOLO, Ranks
from pbprior.bounds.claims import Assessment, Wanted, focus_of, risk_bound
from pbprior.bounds.deployable import Candidate, DrawnUpper
from pbprior.bounds.ledger import DeployableAccountant, claim_deltas, drawn_betas
from pbprior.bounds.rates import ERROR, RISK
from pbprior.bounds.rules import Score, Target
from pbprior.bounds.sample import Sample, with_risk
from pbprior.bounds.thresholds import Scale, aimed, log_odds_grid
from pbprior.certificate.issuing import target_message
from pbprior.certificate.records import Row
from pbprior.data.module import SplitDataModule
from pbprior.networks.factory import signature
from pbprior.networks.forward import precise_log_odds, read_outputs, scored_answers
from pbprior.posterior.margins import covering_margin, covering_sample, margin_of
from pbprior.priors.gaussian import Prior
from pbprior.training.run import Run
from pbprior.training.sgd_run import mean_loss

_SURE = 100.0


def accountant(run: Run) -> DeployableAccountant:
    settings, data = run.settings, run.data
    covers_fixed = data.loaded.groups is None and data.risk.kind == "error"
    return DeployableAccountant(
        settings.delta, len(run.ks), settings.family_size, settings.named, covers_fixed
    )


def of_prior(run: Run, k: float, prior: Prior, delta: float, sha256: str) -> Candidate:
    """The prior's mean, which has not seen the bound set."""
    settings, network = run.settings, prior.network_with(prior.gaussian.mean)
    assessment = assess_prior(
        network.to(run.trainers.device),
        run.data,
        k,
        settings.target,
        settings.wanted(run.data.loaded.classes),
        delta,
        run.trainers.ranks,
    )
    return _candidate(run, k, network, assessment, delta, sha256)


def of_draw(
    run: Run, row: Row, network: nn.Module, log_ratio: float, delta: float, sha256: str
) -> Candidate:
    """One draw from the row's posterior, with its ln(dQ/dP)."""
    assessment, upper = assess_drawn(
        network.to(run.trainers.device),
        run.data,
        row,
        run.settings.wanted(run.data.loaded.classes),
        delta,
        log_ratio,
        run.trainers.ranks,
    )
    return _candidate(run, row.k, network, assessment, delta, sha256, upper)


def _candidate(
    run: Run,
    k: float,
    network: nn.Module,
    assessment: Assessment,
    delta: float,
    sha256: str,
    drawn: DrawnUpper | None = None,
) -> Candidate:
    data, test_error = run.data, None
    has_threshold = assessment.rule and not assessment.rule.covers
    if data.loaded.test and not has_threshold:
        test_error = mean_loss(network, data.loaded.test, data.risk, run.trainers.ranks)
    return Candidate(
        origin="drawn" if drawn else "prior",
        k=k,
        n=len(data.bound_set(k)),
        errors=assessment.errors,
        log_density_ratio=drawn.log_ratio if drawn else None,
        trade_off=drawn.beta if drawn else None,
        delta=delta,
        bound=risk_bound(assessment.claims),
        test_error=test_error,
        assessment=assessment,
        sha256=sha256,
        signature=signature(network.cpu(), data.input_spec),
    )


def sample_of(
    network: nn.Module,
    data: SplitDataModule,
    k: float,
    positive: int | None = None,
    ranks: Ranks = SOLO,
    score: Score = "log_odds",
    covering: bool = False,
) -> Sample:
    """The network's answers on every row outside S_k."""
    rows = data.held_out(k)
    if covering:
        sample = covering_sample(network, rows, data.risk, ranks=ranks)
    elif data.risk.kind == "error":
        found = scored_answers(network, rows, positive, score, ranks=ranks)
        sample = Sample(data.loaded.classes, rows.labels.numpy(), *found)  # type: ignore[arg-type]
    else:
        scores = (
            None if positive is None else scored_answers(network, rows, positive, ranks=ranks)[1]
        )
        (answers,) = read_outputs(network, rows, lambda x: [data.risk.predict(x)], ranks=ranks)
        sample = Sample(data.loaded.classes, rows.labels.numpy(), answers, scores)
        sample = with_risk(sample, data.risk)
    return _with_units(sample, data, k)


def _with_units(sample: Sample, data: SplitDataModule, k: float) -> Sample:
    """With the group, the subgroup and any earlier copy of each row outside S_k."""
    subgroups = data.subgroups and data.subgroups.of_rows(slice(data.prior_size(k), None))
    repeats = None if data.reading.independent else data.repeats[data.prior_size(k) :]
    return replace(sample, groups=data.held_out_groups(k), subgroups=subgroups, repeats=repeats)


def assess_drawn(
    network: nn.Module,
    data: SplitDataModule,
    row: Row,
    claims: Sequence[Wanted],
    delta: float,
    log_ratio: float,
    ranks: Ranks = SOLO,
) -> tuple[Assessment, DrawnUpper]:
    focus = focus_of(claims)
    sample = sample_of(network, data, row.k, focus.positive if focus else None, ranks)
    # Each β has its own part of δ, so the one that gives the lowest bound may be taken.
    whole, share = sample.populations(delta)[0]
    rate = ERROR if sample.losses is None else RISK
    tally = whole.measure(None)(rate)
    share = claim_deltas(share, len(claims))[0]
    betas = (None,) if tally.losses else drawn_betas(row.budget)
    uppers = [DrawnUpper(log_ratio, beta) for beta in betas]
    upper = min(uppers, key=lambda upper: upper(rate.name, tally, share))
    return sample.assess(claims, delta, upper=upper), upper


def assess_prior(
    network: nn.Module,
    data: SplitDataModule,
    k: float,
    target: Target,
    claims: Sequence[Wanted],
    delta: float,
    ranks: Ranks = SOLO,
    least_margin: float = 0.0,
) -> Assessment:
    """`network` must depend on S_k alone."""
    focus = focus_of(claims)
    positive = focus.positive if focus else target.positive_among(data.loaded.classes)
    sample = sample_of(network, data, k, positive, ranks, covering=bool(target.coverage))
    if not target:
        return sample.assess(claims, delta)
    if target.coverage:
        margin = covering_margin(network, data.risk, data.held_out(k))
        scale = Scale((), "miss" if data.risk.labels == "number" else "log_probability")
    else:
        margin = margin_of(network, positive, data.prior_set(k), data.held_out(k))
        grid = log_odds_grid(positive is None, len(sample.classes))
        scale = Scale(grid, "log_odds", limit=precise_log_odds(network))
    scale = replace(scale, margin=max(ranks.first(margin), least_margin))
    return aimed(sample, target, claims, delta, scale)


def require_provable(run: Run) -> None:
    """Refuses, before training, a target that even a classifier that is right and sure misses."""
    data, target, k = run.data, run.settings.target, min(run.ks)
    wanted = run.settings.wanted(data.loaded.classes)
    if not target:
        return
    classes, labels = data.loaded.classes, data.held_out(k).labels.numpy()
    positive = target.positive_among(classes)
    if target.coverage:  # The labels play no part.
        classes, labels = ("",), np.zeros(len(labels), int)
    scores = np.where((labels == positive) | (positive is None), _SURE, -_SURE)
    sample = _with_units(Sample(classes, labels, labels, scores), data, k)
    scale = Scale(log_odds_grid(positive is None, len(classes)))
    best = aimed(sample, target, wanted, accountant(run).part(), scale)
    if not best.meets_target:
        raise PBPriorError(f"{target_message(best)} That holds for any model, so none was trained.")
