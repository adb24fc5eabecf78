"""The claims of a certificate, computed again from their tallies."""

from collections.abc import Sequence

import numpy as np

from pbprior.bounds.assessment import Assessment, fixed_upper
from pbprior.bounds.claims import Claim, Claimer, Upper
from pbprior.bounds.rates import Outcomes, Rate, Tally
from pbprior.certificates.findings import Findings
from pbprior.errors import require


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

    def measure(rate: Rate) -> Tally:
        require(rate.name in stored.tallies, f"{name} tally of {rate.name} is missing.")
        tally = stored.tallies[rate.name]
        if stored.grouped:  # Means of groups do not follow from the pooled rows.
            fits = tally.events <= tally.n <= n and (rate.condition is not None or tally.n == n)
        else:
            fits = tally == Outcomes(labels, answers, rows).tally(rate)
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
