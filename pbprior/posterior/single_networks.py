"""The claims about a row's single networks: one draw from the posterior, and the prior's mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from pbprior.base.ranks import SOLO, Ranks
from pbprior.bounds.claims import Assessment, Wanted, risk_bound
from pbprior.bounds.deployable import Candidate, DrawnUpper
from pbprior.bounds.ledger import DeployableAccountant, drawn_betas
from pbprior.bounds.rates import ERROR, RISK
from pbprior.bounds.rules import Score, Target
from pbprior.bounds.sample import Sample, with_risk
from pbprior.bounds.thresholds import Scale, aimed, log_odds_grid
from pbprior.certificate.records import Row
from pbprior.data.module import SplitDataModule
from pbprior.networks.forward import precise_log_odds, read_outputs, scored_answers
from pbprior.posterior.certifier import RowCertifier
from pbprior.posterior.margins import covering_margin, covering_sample, margin_of
from pbprior.priors.gaussian import Posterior
from pbprior.settings import Settings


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
    rows, subgroups = data.held_out(k), data.subgroups
    if covering:
        sample = covering_sample(network, rows, data.risk, ranks=ranks)
    elif data.risk.kind == "error":
        found = scored_answers(network, rows, positive, score, ranks=ranks)
        sample = Sample(data.loaded.classes, rows.labels.numpy(), *found)  # type: ignore[arg-type]
    else:
        (answers,) = read_outputs(network, rows, lambda x: [data.risk.predict(x)], ranks=ranks)
        sample = with_risk(Sample(data.loaded.classes, rows.labels.numpy(), answers), data.risk)
    subgroups = subgroups and subgroups.of_rows(slice(data.prior_size(k), None))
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


@dataclass(frozen=True)
class SingleNetworks:
    certifier: RowCertifier
    row: Row
    data: SplitDataModule
    settings: Settings
    accountant: DeployableAccountant

    def candidates(self, posterior: Posterior) -> list[Candidate]:
        origins = self.accountant.origins
        # A network is drawn even if it gets no claim, to test what the Monte Carlo counted.
        weights, log_ratio = self.certifier.draw(posterior)
        self.certifier.require_as_loaded(weights)
        drawn = [self._drawn(weights, log_ratio)] if "drawn" in origins else []
        return drawn + ([self._prior()] if "prior" in origins else [])

    def _drawn(self, weights: Any, log_ratio: float) -> Candidate:
        delta = self.accountant.part(self.row.prior_variance.weight)
        terms = self.data, self.row, self.settings.claims, delta, log_ratio, self.certifier.ranks
        assessment, upper = assess_drawn(self._network(weights), *terms)
        return self._candidate(weights, assessment, delta, upper)

    def _prior(self) -> Candidate:
        weights, delta = self.certifier.prior.gaussian.mean, self.accountant.part()
        terms = self.data, self.row.k, self.settings.target, self.settings.claims, delta
        assessment = assess_prior(self._network(weights), *terms, self.certifier.ranks)
        return self._candidate(weights, assessment, delta, None)

    def _network(self, weights: Any) -> nn.Module:
        return self.certifier.prior.network_with(weights).to(self.certifier.gibbs.device)

    def _candidate(
        self, weights: Any, assessment: Assessment, delta: float, drawn: DrawnUpper | None
    ) -> Candidate:
        return Candidate(
            origin="drawn" if drawn else "prior",
            k=self.row.k,
            n=self.row.n,
            errors=assessment.errors,
            log_density_ratio=drawn.log_ratio if drawn else None,
            trade_off=drawn.beta if drawn else None,
            delta=delta,
            bound=risk_bound(assessment.claims),
            test_error=None
            if assessment.rule and not assessment.rule.covers
            else self.certifier.test_error(weights),
            assessment=assessment,
            sha256="",
            signature=[],
        )
