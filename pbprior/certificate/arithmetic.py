"""Every number of a certificate that follows from others, computed again."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from pbprior.base import files
from pbprior.base.errors import require
from pbprior.base.plugins import is_outside
from pbprior.bounds.claims import risk_at_most, risk_bound
from pbprior.bounds.deployable import Candidate, DrawnUpper
from pbprior.bounds.fields import LedgerEntry
from pbprior.bounds.grids import GeometricGrid, ListGrid, Option
from pbprior.bounds.ledger import GIBBS_EVENTS, Bounder, drawn_betas
from pbprior.bounds.monte_carlo import risk_upper_bound
from pbprior.bounds.rates import ERROR
from pbprior.bounds.risks import RiskSettings, stored_risk
from pbprior.bounds.tally import Tally, Upper, fixed_upper
from pbprior.certificate.claim_checks import check_assessment
from pbprior.certificate.findings import ROUNDING, Findings
from pbprior.certificate.issuing import (
    FROM_MODEL,
    UNSEEN,
    assessment_warnings,
    export_headline,
    lasting,
    outside_code,
    promise,
    run_headline,
    served_files,
)
from pbprior.certificate.records import EvaluationRecord, ExportRecord, Record, Row, RunRecord


def check(findings: Findings) -> None:
    record = findings.certificate
    _check_risk(findings)
    if isinstance(record, RunRecord):
        _check_run(record, findings)
    elif isinstance(record, ExportRecord):
        _check_export(record, findings)
    else:
        _check_evaluation(record, findings)
    if findings.faults:  # A faulty record may have no main bound to check.
        return
    leading = promise(record)
    findings.expect(
        len(assessment_warnings(leading.assessment, leading.bound, record.risk))
        <= len(record.warnings) - len(lasting(record.warnings)),
        "A warning about the target or the commonest class is missing.",
    )


def _check_risk(findings: Findings) -> None:
    record, facts = findings.certificate, findings.certificate.risk
    if is_outside(facts["kind"]):
        findings.expect(
            set(outside_code("", "", facts["kind"])) <= set(record.assumptions),
            "The assumptions do not say that its risk is code from outside pbprior.",
        )
        return
    risk = stored_risk(facts, record.data["classes"])
    limit = facts["limit"] if facts["kind"] == "absolute_error" else 1.0
    if costs := facts["parameters"].get("costs"):
        limit = RiskSettings("cost", costs=costs).built().fitted(risk.classes, np.empty(0)).limit
        limit = max(limit, facts["limit"])  # It may be the cost of a class that the data lacks.
    findings.expect(
        risk.facts == facts and (facts["labels"], facts["limit"]) == (type(risk).labels, limit),
        f"The risk is not pbprior's {facts['kind']}.",
    )


def _check_evaluation(record: EvaluationRecord, findings: Findings) -> None:
    found = record.assessment
    check_assessment("The", found, record.data["classes"], record.m, record.delta, findings)
    findings.expect(
        (record.claims, record.rule) == (found.claims, found.rule)
        and found.grouped == (record.data["group"] is not None)
        and UNSEEN in record.assumptions
        and (not record.model or FROM_MODEL.format(record.model["name"]) in record.assumptions),
        "The claims, the rule or the declaration is not that of the evidence.",
    )
    findings.same("The bound", record.bound, risk_at_most(found.claims))
    findings.checked.append(
        "Each claim follows from the counts, and together they spend at most δ."
    )


def _check_run(run: RunRecord, findings: Findings) -> None:
    ks = [row.k for row in run.rows]
    findings.expect(ks == sorted(set(ks)), "The rows' values of k do not rise.")
    inequalities_used = {row.budget.inequality for row in run.rows}
    findings.expect(len(inequalities_used) == 1, "The rows use different inequalities.")
    if _check_ledger(run.ledger, GIBBS_EVENTS, run.delta, findings):
        for row in run.rows:
            _check_shares(row, run, findings)
            _check_bound(row, findings)
    _check_single_networks(run, findings)
    if not findings.faults:
        _check_headline(run, run_headline(run.rows, run.deployable, run.risk), findings)
    _check_outside_code(run, findings)
    units = run.m + run.data["set_aside"]
    findings.expect(
        run.data["rows"] >= units if run.data["group"] else run.data["rows"] == units,
        "m does not match the number of rows.",
    )
    if run.data["group"]:
        findings.trusted.append("The number of groups (m).")
    names = run.random_parameters
    findings.expect(len(set(names)) == len(names), "A random parameter is listed twice.")
    findings.expect(
        not run.data["time"] or len(run.data["time"]["since"]) == len(ks),
        "Each row must have the date at which its bound set begins.",
    )
    findings.checked += [
        "Each ledger adds up to δ, and each row spends only its part.",
        "Each n follows from m and k, and is the number of examples that were counted.",
        "Each λ, τ and β lies on its grid, and each grid's weights sum to at most 1.",
        "The Monte Carlo bounds follow from the counts.",
        *([] if findings.unchecked else ["Each row's bound follows from its inequality."]),
        "The hold-out bounds and the single networks' claims follow from their counts.",
    ]
    if run.family_size > 1:
        findings.checked.append("Every δ is divided by the size of the family of configurations.")


def _check_export(network: ExportRecord, findings: Findings) -> None:
    run, measured, gap = network.run, network.measured, network.disagreement
    _check_run(run, findings)
    original = network.unconverted
    if network.conversion and original and not gap:
        _check_converted(measured, original, run, findings)
    else:
        findings.expect(
            measured == original, "The measured network is not one that the run certified."
        )
    findings.expect(
        set(lasting(run.warnings)) <= set(network.warnings)
        and set(lasting(run.doubts)) <= set(network.doubts),
        "A warning of the run is missing.",
    )
    hashes = network.files
    findings.expect(
        not network.conversion
        if hashes is None or files.NETWORK not in hashes
        else set(hashes) | {files.PROGRAM, files.ONNX} == set(files.EXPORTED)
        and (files.ONNX in hashes) == bool(network.conversion)
        and hashes[files.WEIGHTS] == network.weights_sha256
        and hashes[files.PREPROCESSING] == run.data["preprocessing_sha256"],
        "The list of files is not that of this export.",
    )
    is_fixed = network.origin in ("sgd", "own")
    findings.expect(
        (gap is not None) == (network.unlabelled is not None) == is_fixed
        and (is_fixed or network.origin == measured.origin),
        f"The evidence is not that of a network whose origin is {network.origin}.",
    )
    certified = {"drawn": measured.sha256, "sgd": run.sgd["sha256"]}.get(network.origin)
    findings.expect(
        certified in (None, network.weights_sha256), "The weights are not those of the run."
    )
    if network.origin == "prior":
        findings.trusted.append("These weights are the run's prior network (weights_sha256).")
    if gap and network.unlabelled:
        findings.expect(gap.reference == measured, "The disagreement is with another network.")
        findings.expect(run.data["group"] is None, "A disagreement does not cover groups.")
        findings.same("The number of inputs", gap.inputs, network.unlabelled["inputs"])
        found = run.accountant.disagreement(measured, gap.disagreements, gap.inputs)
        findings.same("The disagreement's δ", gap.delta, found.delta)
        findings.same("The disagreement's upper bound", gap.rate_upper, found.rate_upper)
        findings.same("The fixed network's bound", gap.bound, found.bound)
        findings.checked.append("The bound on the disagreement follows from its count.")
        findings.trusted.append("Where the fixed network came from (origin).")
    headline = export_headline(run, network.origin, measured, gap, network.conversion)
    _check_headline(network, headline, findings)
    findings.expect(
        network.served in ((), served_files(network.rule, run.risk, bool(network.conversion))),
        "The served files are not those of this form of export.",
    )


def _check_headline(record: Record, headline: dict[str, Any], findings: Findings) -> None:
    findings.same("The bound", record.bound, headline.pop("bound"))
    for name, expected in headline.items():
        stored = getattr(record, name)
        findings.expect(stored == expected, f"The network's {name} is not that of the evidence.")


def _check_converted(
    measured: Candidate, original: Candidate, run: RunRecord, findings: Findings
) -> None:
    """It has its own counts and threshold, for the claims and the δ of its original."""

    def terms(network: Candidate) -> tuple:
        found = network.assessment
        rule = found and found.rule
        return (
            (network.n, network.log_density_ratio, network.sha256, network.signature),
            (found.wanted, found.by, found.subgroups) if found else (("error",), None, ()),
            rule and (rule.rate, rule.positive, rule.target),
        )

    findings.expect(
        terms(measured) == terms(original) and measured.assessment is not None,
        "The converted network has other weights, claims or target than the run's.",
    )
    row = next(row for row in run.rows if row.k == measured.k)
    _check_candidate(measured, row, run, findings, is_converted=True)
    findings.checked.append("The claims about model.onnx follow from its own counts.")


def _check_outside_code(run: RunRecord, findings: Findings) -> None:
    inequality = run.best.budget.inequality
    findings.expect(
        set(outside_code(run.prior, inequality, "")) <= set(run.assumptions),
        "The assumptions do not say that it rests on code from outside pbprior.",
    )
    if is_outside(inequality):
        findings.unchecked.append(
            f"The Gibbs bounds. They come from {inequality}, which is not part of pbprior, and "
            "verify never imports what a file names."
        )


def _check_ledger(
    ledger: Sequence[LedgerEntry], events: Sequence[str], delta: float, findings: Findings
) -> bool:
    """Returns whether the ledger has the entries that the other checks need."""
    spent = math.fsum(entry.delta for entry in ledger)
    findings.expect(spent <= delta, f"The ledger is overspent: {spent:.12g} of δ = {delta:.12g}.")
    whole = [entry.what for entry in ledger] == list(events)
    findings.expect(whole, f"The ledger must have exactly these entries: {', '.join(events)}.")
    if whole and events and spent <= delta:
        findings.same("δ", delta, spent)
    return whole


def _check_shares(row: Row, run: RunRecord, findings: Findings) -> None:
    at, budget, weight = f"At k = {row.k:.15g},", row.budget, 1 / len(run.rows)
    n = run.m - math.floor(Fraction(str(row.k)) * run.m)
    if run.data["time"]:  # The cut moves to where the date changes.
        n = min(row.n, run.m)
    findings.expect(
        row.n == budget.n == row.counts.n == n,
        f"{at} n must be {n}. The row has {row.n}, its budget {budget.n} and its counts "
        f"{row.counts.n}.",
    )
    findings.expect((budget.distinct or 0) < n, f"{at} its distinct inputs must be fewer than n.")
    findings.same(f"{at} the weight of k", budget.k_weight, weight)
    part = weight / run.family_size
    findings.same(f"{at} the inequality's δ", budget.pac_bayes_delta, run.ledger[0].delta * part)
    findings.same(f"{at} the Monte Carlo's δ", budget.monte_carlo_delta, run.ledger[1].delta * part)
    findings.same(f"{at} the hold-out bound's δ", budget.holdout_delta, run.delta * part)
    for variance in row.tensor_variances or [row.prior_variance]:
        _check_choice(f"{at} λ", variance, budget.variances, findings)
    if (each := row.tensor_variances) is not None:
        findings.same(f"{at} the number of λs", len(each), len(run.random_parameters))
        product = math.prod(variance.weight for variance in each)
        findings.same(f"{at} the weight of all the λs", row.prior_variance.weight, product)
    needs_one = budget.trade_offs is not None
    if not is_outside(budget.inequality):
        needs_one = bool(Bounder.of(budget).inequality.grid(n))
    findings.expect(
        (row.trade_off is not None) == (budget.trade_offs is not None) == needs_one,
        f"{at} the {budget.inequality} inequality takes {'a' if needs_one else 'no'} τ or β.",
    )
    if row.trade_off and budget.trade_offs:
        _check_choice(f"{at} τ or β", row.trade_off, budget.trade_offs, findings)


def _check_choice(
    name: str, chosen: Option, grid: ListGrid | GeometricGrid, findings: Findings
) -> None:
    if isinstance(grid, ListGrid):
        total = math.fsum(option.weight for option in grid.options)
        findings.expect(total <= 1, f"{name} has a grid whose weights sum to {total:.12g}.")
        options = grid.options
    else:  # Its weights sum to 1 by their formula.
        options = (grid.nearest(chosen.value),)
    findings.expect(
        any(_same_option(chosen, option) for option in options),
        f"{name} = {chosen.value:.12g}, with weight {chosen.weight:.12g}, is not on its grid.",
    )


def _same_option(first: Option, second: Option) -> bool:
    pairs = ((first.value, second.value), (first.weight, second.weight))
    return all(math.isclose(*pair, rel_tol=ROUNDING) for pair in pairs)


def _check_bound(row: Row, findings: Findings) -> None:
    at, budget = f"At k = {row.k:.15g},", row.budget
    is_count = findings.certificate.risk["binary"]
    findings.expect(
        is_count == (row.counts.levels == 1) == (row.holdout_losses is None)
        and is_count == (row.holdout_errors is not None)
        and sum((row.holdout_losses or {0: row.n}).values()) == row.n,
        f"{at} the counts do not fit the risk.",
    )
    findings.same(f"{at} the empirical risk", row.empirical_risk, row.counts.risk)
    upper = risk_upper_bound(row.counts, row.estimator, budget.monte_carlo_delta)
    findings.same(f"{at} the risk's upper bound", row.empirical_risk_upper, upper)
    if not is_outside(budget.inequality):
        bound, trade_off = Bounder.of(budget).bound(upper, row.kl, row.prior_variance)
        findings.same(f"{at} the bound", row.bound, bound)
        findings.expect(trade_off == row.trade_off, f"{at} another τ or β gives the bound.")
    findings.same(f"{at} the hold-out bound", row.holdout_bound, budget.holdout_bound(row.holdout))


def _check_single_networks(run: RunRecord, findings: Findings) -> None:
    singles, accountant = run.deployable, run.accountant
    findings.same("The single networks' δ", singles.delta, run.delta)
    events = [entry.what for entry in accountant.ledger]
    if not _check_ledger(singles.ledger, events, run.delta, findings):
        return
    for stored, found in zip(singles.ledger, accountant.ledger, strict=True):
        findings.same(f"The δ of the {stored.what}", stored.delta, found.delta)
    origins = [origin for origin in accountant.origins if origin != "fixed"]
    pairs = [(origin, row) for row in run.rows for origin in origins]
    if [(c.origin, c.k, c.n) for c in singles.candidates] != [(o, r.k, r.n) for o, r in pairs]:
        kinds = " and ".join(f"one {origin}" for origin in origins) or "no"
        findings.faults.append(f"Each row must have {kinds} network, with its n.")
        return
    for candidate, (_, row) in zip(singles.candidates, pairs, strict=True):
        _check_candidate(candidate, row, run, findings)


def _check_candidate(
    network: Candidate, row: Row, run: RunRecord, findings: Findings, is_converted: bool = False
) -> None:
    name, found = f"At k = {network.k:.15g}, the {network.origin} network's", network.assessment
    grouped, is_drawn = run.data["group"] is not None, network.origin == "drawn"
    delta = run.accountant.part(row.prior_variance.weight if is_drawn else 1.0)
    findings.same(f"{name} δ", network.delta, delta)
    betas = drawn_betas(row.budget) if is_drawn else ()
    findings.expect(network.trade_off in (None, *betas), f"{name} β is not on the row's grid.")
    upper: Upper = fixed_upper(grouped)
    if is_drawn:
        ratio = math.nan if network.log_density_ratio is None else network.log_density_ratio
        upper = DrawnUpper(ratio, network.trade_off)
    elif not (is_converted or grouped or (found and found.rule)) and run.risk["kind"] == "error":
        # `load_state_dict` and `functional_call` can give slightly different outputs.
        gap = abs((network.errors or 0) - row.holdout.events)
        findings.expect(gap <= row.n // 5000 * bool(found), f"{name} errors differ from the row's.")
    findings.expect(
        is_drawn or (network.sha256, network.log_density_ratio) == (row.sha256["prior"], None),
        f"{name} hash is not the row's, or it has a density ratio.",
    )
    if found is None:
        require(
            run.risk["kind"] == "error" and network.errors is not None,
            f"{name} claims are missing.",
        )
        bound = upper(ERROR.name, Tally(network.n, network.errors or 0), delta)
    else:
        findings.expect(
            (found.grouped, found.errors) == (grouped, network.errors)
            and not (is_drawn and found.rule),
            f"{name} errors, groups or rule do not fit the run.",
        )
        check_assessment(name, found, run.data["classes"], network.n, delta, findings, upper)
        bound = risk_bound(found.claims)
    findings.same(f"{name} bound", network.bound, bound)
