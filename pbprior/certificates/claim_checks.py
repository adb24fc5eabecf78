"""The claims of a certificate, computed again from their tallies."""

from collections.abc import Sequence

import numpy as np

from pbprior.bounds.assessment import LOG_ODDS_GRID, Assessment, fixed_upper
from pbprior.bounds.claims import Claim, Claimer, Upper
from pbprior.bounds.rates import Outcomes, Rate, Tally
from pbprior.certificates.findings import Findings
from pbprior.certificates.records import EvaluationRecord
from pbprior.errors import require

_THRESHOLD = "The threshold, and any grid, are those with which the answers were counted."


def check_assessment(
    name: str,
    stored: Assessment,
    classes: Sequence[str],
    n: int,
    delta: float,
    findings: Findings,
    upper: Upper | None = None,
) -> None:
    """`n` is the number of independent units."""
    labels, answers, rows = (np.array(column) for column in zip(*stored.confusion, strict=True))
    require(
        max(labels.max(), stored.positive or 0) < len(classes),
        f"{name} confusion matrix or rule has an unknown class.",
    )
    findings.expect(
        rows.sum() >= n if stored.grouped else rows.sum() == n,
        f"{name} confusion matrix does not hold {n} examples.",
    )
    if stored.rule and stored.rule.grid_size == 0:
        require(
            stored.positive is not None and not stored.grouped,
            f"{name} threshold needs a grid, which is not paid for.",
        )
    if (
        stored.rule
        and stored.rule.grid_size
        and not isinstance(findings.certificate, EvaluationRecord)
    ):
        findings.expect(
            stored.rule.grid_size == len(LOG_ODDS_GRID) and stored.rule.threshold in LOG_ODDS_GRID,
            f"{name} threshold is not on the grid that is paid for.",
        )
    elif stored.rule and _THRESHOLD not in findings.trusted:
        findings.trusted.append(_THRESHOLD)

    def measure(rate: Rate) -> Tally:
        require(rate.name in stored.tallies, f"{name} tally of {rate.name} is missing.")
        tally = stored.tallies[rate.name]
        pooled = Outcomes(labels, answers, rows).tally(rate)
        fits = tally == pooled
        if stored.grouped:  # The pooled rows only limit the means of the groups.
            fits = tally.events <= tally.n <= n and (rate.condition is not None or tally.n == n)
            fits &= tally.events <= pooled.events + 1e-6 and (tally.events > 0) == (
                pooled.events > 0
            )
            fits &= tally.n - tally.events <= pooled.n - pooled.events + 1e-6
        require(fits, f"{name} tally of {rate.name} does not fit its counts.")
        return tally

    claimer = Claimer(classes, measure, upper or fixed_upper(stored.grouped))
    check_same_claims(
        name, stored.claims, claimer.claims(stored.wanted, stored.rule, delta), findings
    )


def check_same_claims(
    name: str, stored: Sequence[Claim], found: Sequence[Claim], findings: Findings
) -> None:
    def kinds(claims: Sequence[Claim]) -> list[tuple]:
        return [(claim["rate"], claim["class"], claim["n"], sorted(claim)) for claim in claims]

    require(kinds(stored) == kinds(found), f"{name} claims are not those that were paid for.")
    for mine, theirs in zip(stored, found, strict=True):
        for key, value in mine.items():
            if isinstance(value, float):
                what = " ".join(filter(None, (name, mine["rate"], mine["class"], key)))
                findings.same(what, value, dict(theirs)[key], slack=0 if key == "delta" else 1e-12)  # type: ignore[arg-type]
