"""A stored certificate, issued again from its own evidence, and where the two differ.

The counts, the tallies, the KLs and whatever was fixed in advance are taken as stored. That
includes the grids and the kind of each bound, so a stored certificate keeps its own arithmetic.
Every other number is computed by the functions that first issued it.
"""

import math
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

from pbprior.base.plugins import is_outside
from pbprior.bounds.claimer import all_claims
from pbprior.bounds.claims import Assessment, risk_bound, worse
from pbprior.bounds.deployable import Candidate, Deployable, DrawnUpper
from pbprior.bounds.inequalities import INEQUALITIES
from pbprior.bounds.ledger import Accountant, Bounder, family_delta
from pbprior.bounds.rates import ERROR
from pbprior.bounds.tally import Tally, Upper, fixed_upper
from pbprior.certificate import issuing
from pbprior.certificate.consistency import StoredTallies
from pbprior.certificate.findings import ROUNDING
from pbprior.certificate.records import EvaluationRecord, ExportRecord, Record, Row, RunRecord

# A stored certificate may say more in these than its evidence demands, and never less.
_SENTENCES = ("assumptions", "warnings", "doubts")
# The fields that another machine may round differently. Every other one must be equal.
_COMPUTED = re.compile(r"(.*_)?(bound|delta|upper)|empirical_risk|k_weight|at_least|at_most")


def reissued(stored: Record) -> Record:
    """`stored` must have passed `consistency.check`."""
    if isinstance(stored, RunRecord):
        return _run(stored)
    if isinstance(stored, ExportRecord):
        return _export(stored)
    return _evaluation(stored)


def _run(stored: RunRecord) -> RunRecord:
    networks = Deployable(
        delta=stored.delta,
        ledger=stored.accountant.ledger,
        candidates=tuple(_network(network, stored) for network in stored.deployable.candidates),
        named=stored.deployable.named,
    )
    if not stored.gibbs_rows:
        return issuing.run_certificate(vars(stored), (), (), networks)
    monte_carlo_share = stored.ledger[1].delta / stored.delta
    ks = [row.k for row in stored.rows]
    gibbs = Accountant(stored.delta, monte_carlo_share, ks, stored.family_size)
    rows = [_row(row, gibbs) for row in stored.gibbs_rows]
    return issuing.run_certificate(vars(stored), gibbs.ledger, rows, networks)


def _row(stored: Row, gibbs: Accountant) -> Row:
    """An outside inequality is never imported. kl stands in for it, and its bound is not used."""
    name = stored.budget.inequality
    inequality = INEQUALITIES.named("kl" if is_outside(name) else name)
    budget = replace(
        gibbs.bounder(stored.n, inequality, stored.budget.variances).budget,
        inequality=name,
        trade_offs=stored.budget.trade_offs,
        distinct=stored.budget.distinct,
        holdout_method=stored.budget.holdout_method,
    )
    row = Row.from_evidence(Bounder(inequality, budget), stored.evidence, **vars(stored))
    if is_outside(name):
        return replace(row, bound=stored.bound, trade_off=stored.trade_off)
    return row


def _network(stored: Candidate, run: RunRecord) -> Candidate:
    upper: Upper
    if stored.log_density_ratio is None:
        delta = run.accountant.part()
        method = stored.assessment.method if stored.assessment else "exact"
        upper = fixed_upper(method, grouped=run.data["group"] is not None)
    else:
        delta = run.accountant.part(run.row_at(stored.k).prior_variance.weight)
        upper = DrawnUpper(stored.log_density_ratio, stored.trade_off)
    if stored.assessment is None:
        bound = upper(ERROR.name, Tally(stored.n, stored.errors or 0), delta)
        return replace(stored, delta=delta, bound=bound)
    assessment = _assessment(stored.assessment, run, stored.n, delta, upper)
    return replace(stored, delta=delta, bound=risk_bound(assessment.claims), assessment=assessment)


def _export(stored: ExportRecord) -> ExportRecord:
    run = _run(stored.run)
    if stored.is_recounted:
        measured = _network(stored.measured, run)
    else:
        original = run.network(stored.measured.origin, stored.measured.k)
        assert original is not None
        measured = original
    disagreement = None
    if stored.disagreement and stored.unlabelled:
        disagreement = run.accountant.disagreement(
            measured, stored.disagreement.disagreements, stored.unlabelled["inputs"]
        )
    record = issuing.export_certificate(
        run,
        origin=stored.origin,
        measured=measured,
        weights_sha256=stored.weights_sha256,
        hashes=stored.files,
        disagreement=disagreement,
        unlabelled=stored.unlabelled,
        conversion=stored.conversion,
    )
    # To name no file as the certified classifier is to claim less.
    return record if stored.served else replace(record, served=())


def _evaluation(stored: EvaluationRecord) -> EvaluationRecord:
    upper = fixed_upper(stored.assessment.method, stored.assessment.grouped)
    delta = family_delta(stored.delta, stored.family_size)
    return issuing.evaluation_certificate(
        _assessment(stored.assessment, stored, stored.m, delta, upper),
        delta=stored.delta,
        m=stored.m,
        risk=stored.risk,
        data=stored.data,
        versions=stored.versions,
        model=stored.model,
        family_size=stored.family_size,
    )


def _assessment(
    stored: Assessment, record: Record, n: int, delta: float, upper: Upper
) -> Assessment:
    """`n` is the number of independent examples or groups."""
    tallies = StoredTallies(stored, record.risk, n)
    claims_from = partial(
        all_claims,
        classes=record.data["classes"],
        risk=record.risk,
        upper=upper,
        wanted=stored.wanted,
        rule=stored.rule,
        by=stored.by,
        subgroups=stored.subgroups,
        delta=delta,
    )
    claims = claims_from(tallies.of_all_rows)
    if stored.distinct is not None:
        claims = worse(claims, claims_from(tallies.of_distinct_rows))
    return replace(stored, claims=tuple(claims))


def differences(stored: Any, found: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """A sentence for each field of `stored` that is not as in `found`, beyond rounding."""
    if stored is found or stored == found:
        return
    name = ".".join(path)
    if is_dataclass(stored) and is_dataclass(found):
        for field in fields(stored):
            mine, theirs = getattr(stored, field.name), getattr(found, field.name)
            compare = _missing_sentences if field.name in _SENTENCES else differences
            yield from compare(mine, theirs, (*path, field.name))
    elif isinstance(stored, dict) and isinstance(found, dict) and stored.keys() == found.keys():
        for key in stored:
            yield from differences(stored[key], found[key], (*path, str(key)))
    elif isinstance(stored, tuple) and isinstance(found, tuple):
        if len(stored) != len(found):
            yield f"{name} has {len(stored)} entries, and the evidence gives {len(found)}."
            return
        for place, (mine, theirs) in enumerate(zip(stored, found, strict=True)):
            yield from differences(mine, theirs, (*path, str(place)))
    elif isinstance(stored, float) and _COMPUTED.fullmatch(path[-1]):
        # A claim may be 1 minus a bound near 1, which has no relative precision.
        slack = 1e-12 if path[-1] in ("at_least", "at_most") else 0.0
        if not math.isclose(stored, found, rel_tol=ROUNDING, abs_tol=slack):
            yield f"{name} is {stored:.12g}, and the evidence gives {found:.12g}."
    else:
        yield f"{name} is {reprlib.repr(stored)}, and the evidence gives {reprlib.repr(found)}."


def _missing_sentences(
    stored: Sequence[str], found: Sequence[str], path: tuple[str, ...]
) -> Iterator[str]:
    """The warnings about weak claims are left to `verify`, since their wording may change."""
    present = set(stored)
    for sentence in issuing.lasting(found):
        if sentence not in present:
            yield f"{'.'.join(path)} lacks this: {sentence}"
