"""The claims about a row's single networks: one draw from the posterior, and the prior's mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from pbprior.base.errors import PBPriorError
from pbprior.base.ranks import SOLO, Ranks
from pbprior.bounds.claims import Assessment, Wanted, risk_bound
from pbprior.bounds.deployable import Candidate, DrawnUpper
from pbprior.bounds.ledger import DeployableAccountant, drawn_betas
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
from pbprior.posterior.module import PosteriorModule
from pbprior.training.run import Run

_SURE = 100.0


@dataclass(frozen=True)
class Found:
    """The candidates of one k, which still lack their files' hashes, and its drawn network."""

    candidates: list[Candidate]
    drawn: nn.Module


def accountant(run: Run) -> DeployableAccountant:
    settings, data = run.settings, run.data
    covers_fixed = data.loaded.groups is None and data.risk.kind == "error"
    return DeployableAccountant(
        settings.delta, len(settings.ks), settings.family_size, settings.named, covers_fixed
    )


def candidates(run: Run, module: PosteriorModule, row: Row, shares: DeployableAccountant) -> Found:
    assert module.posterior is not None
    settings, data, certifier, ranks = run.settings, run.data, module.certifier, run.trainers.ranks
    prior, device = module.terms.prior, run.trainers.device

    def candidate(
        weights: Tensor, assessment: Assessment, delta: float, drawn: DrawnUpper | None = None
    ) -> Candidate:
        has_threshold = assessment.rule and not assessment.rule.covers
        return Candidate(
            origin="drawn" if drawn else "prior",
            k=row.k,
            n=row.n,
            errors=assessment.errors,
            log_density_ratio=drawn.log_ratio if drawn else None,
            trade_off=drawn.beta if drawn else None,
            delta=delta,
            bound=risk_bound(assessment.claims),
            test_error=None if has_threshold else certifier.test_error(weights),
            assessment=assessment,
            sha256="",
            signature=signature(prior.network_with(weights), data.input_spec),
        )

    # A network is drawn even if it gets no claim, to test what the Monte Carlo counted.
    draw, log_ratio = certifier.draw(module.posterior)
    certifier.require_as_loaded(draw)
    found = []
    if "drawn" in shares.origins:
        network, delta = prior.network_with(draw).to(device), shares.part(row.prior_variance.weight)
        claims, upper = assess_drawn(network, data, row, settings.claims, delta, log_ratio, ranks)
        found.append(candidate(draw, claims, delta, upper))
    if "prior" in shares.origins:
        network, delta = prior.network_with(prior.gaussian.mean).to(device), shares.part()
        claims = assess_prior(network, data, row.k, settings.target, settings.claims, delta, ranks)
        found.append(candidate(prior.gaussian.mean, claims, delta))
    return Found(found, prior.network_with(draw))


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
        (answers,) = read_outputs(network, rows, lambda x: [data.risk.predict(x)], ranks=ranks)
        sample = with_risk(Sample(data.loaded.classes, rows.labels.numpy(), answers), data.risk)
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
    sample = sample_of(network, data, row.k, ranks=ranks)
    # Each β has its own part of δ, so the one that gives the lowest bound may be taken.
    whole, share = sample.populations(delta)[0]
    rate = ERROR if sample.losses is None else RISK
    tally = whole.claimer(None).measure(rate)
    share = share if list(claims) == ["error"] else share / 2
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
    positive = target.positive_among(data.loaded.classes)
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
    data, target, k = run.data, run.settings.target, min(run.settings.ks)
    if not target:
        return
    classes, labels = data.loaded.classes, data.held_out(k).labels.numpy()
    positive = target.positive_among(classes)
    if target.coverage:  # The labels play no part.
        classes, labels = ("",), np.zeros(len(labels), int)
    scores = np.where((labels == positive) | (positive is None), _SURE, -_SURE)
    sample = _with_units(Sample(classes, labels, labels, scores), data, k)
    scale = Scale(log_odds_grid(positive is None, len(classes)))
    best = aimed(sample, target, ("error",), accountant(run).part(), scale)
    if not best.meets_target:
        raise PBPriorError(f"{target_message(best)} That holds for any model, so none was trained.")
