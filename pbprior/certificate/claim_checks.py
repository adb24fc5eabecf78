"""The claims of a certificate, computed again from their tallies."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from pbprior.base.errors import require
from pbprior.bounds.betting import GRID
from pbprior.bounds.claimer import Claimer
from pbprior.bounds.claims import Assessment, Claim, worse
from pbprior.bounds.ledger import population_deltas
from pbprior.bounds.rates import RISK, UNCOVERED, Rate
from pbprior.bounds.rules import Rule
from pbprior.bounds.tally import Tally, Upper, fixed_upper, tally_name
from pbprior.bounds.thresholds import LOG_ODDS_GRID, log_odds_grid
from pbprior.certificate.findings import Findings
from pbprior.certificate.records import EvaluationRecord

# A network may have more outputs than there are classes.
_SPARE_OUTPUTS = 10**6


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
    rule, risk = stored.rule, findings.certificate.risk
    require(
        bool(stored.confusion) == (risk["labels"] == "class")
        and (stored.summary is None) == (risk["kind"] == "error" and not (rule and rule.covers)),
        f"{name} confusion matrix or summary does not fit its risk.",
    )
    if stored.confusion:
        counted = stored.outcomes
        require(
            max(counted.labels.max(), stored.positive or 0) < len(classes)
            and counted.answers.max() < len(classes) + _SPARE_OUTPUTS
            and counted.counts.sum() == stored.rows,
            f"{name} confusion matrix or rule has an unknown class, or other rows.",
        )
    findings.expect(
        stored.rows >= n if stored.grouped else stored.rows == n,
        f"{name} confusion matrix or summary does not hold {n} examples.",
    )
    require(
        (stored.by is None) == (not stored.subgroups)
        and len(set(stored.subgroups)) == len(stored.subgroups),
        f"{name} subgroups are not the distinct values of one column.",
    )
    if rule:
        _check_rule(name, rule, stored, len(classes), findings)

    def measure(population: int, rate: Rate) -> Tally:
        key = tally_name(rate.name, population)
        require(key in stored.tallies, f"{name} tally of {key} is missing.")
        tally, is_loss = stored.tallies[key], rate is RISK or rate is UNCOVERED
        is_count = not stored.grouped and (risk["binary"] or rate is not RISK)
        fits = tally.events <= tally.n <= n and _has_its_losses(tally, is_count, stored.grouped)
        if population:
            whole = stored.tallies[rate.name]
            fits &= stored.grouped or (tally.n <= whole.n and tally.events <= whole.events + 1e-6)
        else:
            fits &= tally.n == n if is_loss else _fits_confusion(tally, rate, stored, n)
        require(fits, f"{name} tally of {key} does not fit its counts.")
        return tally

    def measure_distinct(population: int, rate: Rate) -> Tally:
        key, whole = tally_name(rate.name, population), measure(population, rate)
        require(key in (stored.distinct or ()), f"{name} tally of distinct {key} is missing.")
        tally = (stored.distinct or {})[key]
        is_count = not stored.grouped and (risk["binary"] or rate is not RISK)
        require(
            tally.events <= tally.n <= whole.n and _has_its_losses(tally, is_count, stored.grouped),
            f"{name} tally of distinct {key} does not fit its counts.",
        )
        return tally

    def claims(count: Callable[[int, Rate], Tally]) -> list[Claim]:
        found, bound = [], upper or fixed_upper(stored.grouped)
        places = [None, *({stored.by or "": value} for value in stored.subgroups)]
        for place, share in enumerate(population_deltas(delta, len(stored.subgroups))):
            claimer = Claimer(classes, partial(count, place), bound, risk, places[place])
            found += claimer.claims(stored.wanted, rule, share)
        return found

    found = claims(measure)
    if stored.distinct is not None:
        found = worse(found, claims(measure_distinct))
    check_same_claims(name, stored.claims, found, findings)


def _has_its_losses(tally: Tally, is_count: bool, grouped: bool) -> bool:
    """Whether a tally has a matching histogram, or needs none, as counts and group sums do."""
    if not tally.losses:
        return grouped or tally.n == 0 or (is_count and tally.events % 1 == 0)
    total = math.fsum(loss * count for loss, count in tally.losses.items())
    rounded_up = tally.events - 1e-6 <= total <= 1.02 * tally.events + tally.n * GRID[1] + 1e-6
    return not is_count and rounded_up and sum(tally.losses.values()) == tally.n


def _fits_confusion(tally: Tally, rate: Rate, stored: Assessment, n: int) -> bool:
    pooled = stored.outcomes.tally(rate)
    if not stored.grouped:
        return tally == pooled
    # The confusion matrix pools the rows, so it only limits the groups' means.
    return (
        (rate.condition is not None or tally.n == n)
        and tally.events <= pooled.events + 1e-6
        and (tally.events > 0) == (pooled.events > 0)
        and tally.n - tally.events <= pooled.n - pooled.events + 1e-6
    )


def _check_rule(name: str, rule: Rule, found: Assessment, classes: int, findings: Findings) -> None:
    grouped = found.grouped
    risk, is_given = findings.certificate.risk, isinstance(findings.certificate, EvaluationRecord)
    scores = {"set": ["log_probability"], "interval": ["miss"], None: ["log_odds", "outputs"]}
    findings.expect(
        rule.score
        in (["given"] if is_given and rule.covers != "interval" else scores[rule.covers]),
        f"{name} rule has another kind of score.",
    )
    require(
        rule.covers == {"class": "set", "number": "interval"}.get(risk["labels"], "")
        if rule.covers
        else risk["kind"] == "error",
        f"{name} rule does not fit its risk.",
    )
    findings.expect(
        (rule.half_width is not None) == (rule.covers == "interval")
        and (found.has_varying_widths or rule.half_width in (None, -rule.threshold)),
        f"{name} half_width is not its rule's.",
    )
    require(
        rule.grid_size > 0 or bool(rule.covers) or not (rule.abstains or grouped),
        f"{name} threshold needs a grid, which is not paid for.",
    )
    findings.expect(
        not rule.ordered or (rule.grid_size > 0 and rule.positive is not None),
        f"{name} rule cannot be tested in order.",
    )
    if rule.grid_size and not is_given:
        grid = LOG_ODDS_GRID if rule.score == "outputs" else log_odds_grid(rule.abstains, classes)
        findings.expect(
            rule.grid_size == len(grid) and rule.threshold in grid,
            f"{name} threshold is not on the grid that is paid for.",
        )


def check_same_claims(
    name: str, stored: Sequence[Claim], found: Sequence[Claim], findings: Findings
) -> None:
    def kinds(claims: Sequence[Claim]) -> list[tuple]:
        return [
            (claim["rate"], claim["class"], claim["where"], claim["n"], sorted(claim))
            for claim in claims
        ]

    require(kinds(stored) == kinds(found), f"{name} claims are not those that were paid for.")
    for mine, theirs in zip(stored, found, strict=True):
        for key, value in mine.items():
            if isinstance(value, float):
                what = " ".join(filter(None, (name, mine["rate"], mine["class"], key)))
                findings.same(what, value, dict(theirs)[key], slack=0 if key == "delta" else 1e-12)  # type: ignore[arg-type]
