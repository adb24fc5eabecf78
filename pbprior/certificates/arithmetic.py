"""Every number of a certificate that follows from others, computed again."""

import math
from collections.abc import Sequence
from fractions import Fraction

from pbprior.base.plugins import is_outside
from pbprior.bounds.binomial import clopper_pearson
from pbprior.bounds.deployable import NETWORK_EVENTS, Candidate, drawn_betas, drawn_bound
from pbprior.bounds.grids import GeometricGrid, ListGrid, Option
from pbprior.bounds.ledger import GIBBS_EVENTS, Bounder, LedgerEntry
from pbprior.bounds.monte_carlo import risk_upper_bound
from pbprior.certificates.conditions import export_headline, outside_code, repeat_warnings
from pbprior.certificates.findings import ROUNDING, Findings
from pbprior.certificates.records import ExportRecord, Row, RunRecord


def check(findings: Findings) -> None:
    if isinstance(findings.certificate, RunRecord):
        _check_run(findings.certificate, findings)
    else:
        _check_export(findings.certificate, findings)


def _check_run(run: RunRecord, findings: Findings) -> None:
    ks = [row.k for row in run.rows]
    findings.expect(ks == sorted(set(ks)), "The rows' values of k do not rise.")
    inequalities_used = {row.budget.inequality for row in run.rows}
    findings.expect(len(inequalities_used) == 1, "The rows use different inequalities.")
    if _check_ledger(run.ledger, GIBBS_EVENTS, run.delta, findings):
        for row in run.rows:
            _check_shares(row, run, findings)
            _check_bound(row, findings)
    findings.same("The best bound", run.bound, run.best.bound)
    findings.same("The best k", run.k, run.best.k)
    _check_single_networks(run, findings)
    _check_outside_code(run, findings)
    names = run.random_parameters
    findings.expect(len(set(names)) == len(names), "A random parameter is listed twice.")
    findings.expect(
        set(repeat_warnings(run.data["repeated_share"])) <= set(run.warnings),
        "The warning about repeated inputs is missing.",
    )
    findings.checked += [
        "Each ledger adds up to δ, and each row spends only its part.",
        "Each n is m − ⌊km⌋, and is the number of examples that were counted.",
        "Each λ, τ and β lies on its grid, and each grid's weights sum to at most 1.",
        "The Monte Carlo bounds follow from the counts, and the bound is the lowest row's.",
        *([] if findings.unchecked else ["Each row's bound follows from its inequality."]),
        "The hold-out bounds and the single networks' bounds follow from their counts.",
    ]
    if run.family_size > 1:
        findings.checked.append("Every δ is divided by the size of the family of configurations.")
        findings.trusted.append("That family was fixed in advance, and holds this configuration.")
    findings.trusted += [
        "The counts of errors. With the run folder and the data, pbprior validate counts again.",
        "Each prior saw only S_k. With the data, pbprior audit tests that.",
        "The ks, the inequality, the grids, the split of δ and the seeds were fixed in advance.",
        "The examples are independent, and new ones come from the same distribution.",
    ]


def _check_export(network: ExportRecord, findings: Findings) -> None:
    run, measured, gap = network.run, network.measured, network.disagreement
    _check_run(run, findings)
    findings.expect(
        measured in network.candidates, "The measured network is not one that the run certified."
    )
    findings.expect(set(run.warnings) <= set(network.warnings), "A warning of the run is missing.")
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
        findings.trusted.append("These weights are the network in the run's prior.safetensors.")
    if gap and network.unlabelled and len(run.deployable.ledger) == len(NETWORK_EVENTS):
        findings.expect(gap.reference == measured, "The disagreement is with another network.")
        findings.same("The number of inputs", gap.inputs, network.unlabelled["inputs"])
        share = run.deployable.ledger[2].delta / len(network.candidates) / run.family_size
        findings.same("The disagreement's δ", gap.delta, share)
        rate = clopper_pearson(gap.disagreements, gap.inputs, share)
        findings.same("The disagreement's upper bound", gap.rate_upper, rate)
        findings.same("The fixed network's bound", gap.bound, min(1.0, measured.bound + rate))
        findings.checked.append("The bound on the disagreement follows from its count.")
        findings.trusted.append("That count, and that the unlabelled inputs were a new sample.")
    for name, expected in export_headline(run, network.origin, measured, gap).items():
        stored = getattr(network, name)
        findings.expect(stored == expected, f"The network's {name} is not that of the evidence.")


def _check_outside_code(run: RunRecord, findings: Findings) -> None:
    inequality = run.best.budget.inequality
    findings.expect(
        set(outside_code(run.prior, inequality)) <= set(run.assumptions),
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
    """Whether it has the entries that the other checks need."""
    spent = math.fsum(entry.delta for entry in ledger)
    findings.expect(spent <= delta, f"The ledger is overspent: {spent:.12g} of δ = {delta:.12g}.")
    whole = [entry.what for entry in ledger] == list(events)
    findings.expect(whole, f"The ledger must have exactly these entries: {', '.join(events)}.")
    if whole and spent <= delta:
        findings.same("δ", delta, spent)
    return whole


def _check_shares(row: Row, run: RunRecord, findings: Findings) -> None:
    at, budget, weight = f"At k = {row.k:.15g},", row.budget, 1 / len(run.rows)
    n = run.m - math.floor(Fraction(str(row.k)) * run.m)
    findings.expect(
        row.n == budget.n == row.counts.n == n,
        f"{at} n must be {n}. The row has {row.n}, its budget {budget.n} and its counts "
        f"{row.counts.n}.",
    )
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
    findings.same(f"{at} the empirical risk", row.empirical_risk, row.counts.risk)
    upper = risk_upper_bound(row.counts, row.estimator, budget.monte_carlo_delta)
    findings.same(f"{at} the risk's upper bound", row.empirical_risk_upper, upper)
    if not is_outside(budget.inequality):
        bound, trade_off = Bounder.of(budget).bound(upper, row.kl, row.prior_variance)
        findings.same(f"{at} the bound", row.bound, bound)
        findings.expect(trade_off == row.trade_off, f"{at} another τ or β gives the bound.")
    holdout = clopper_pearson(row.holdout_errors, row.n, budget.holdout_delta)
    findings.same(f"{at} the hold-out bound", row.holdout_bound, holdout)


def _check_single_networks(run: RunRecord, findings: Findings) -> None:
    singles = run.deployable
    if not _check_ledger(singles.ledger, NETWORK_EVENTS, run.delta, findings):
        return
    findings.same("The single networks' δ", singles.delta, run.delta)
    expected = [(origin, row.k, row.n) for row in run.rows for origin in ("drawn", "prior")]
    if [(c.origin, c.k, c.n) for c in singles.candidates] != expected:
        findings.faults.append("Each row must have one drawn and one prior network, with its n.")
        return
    drawn_share, prior_share = (
        entry.delta / len(run.rows) / run.family_size for entry in singles.ledger[:2]
    )
    pairs = zip(run.rows, singles.candidates[::2], singles.candidates[1::2], strict=True)
    for row, drawn, prior in pairs:
        _check_candidate(drawn, drawn_share * row.prior_variance.weight, findings)
        _check_candidate(prior, prior_share, findings)
        findings.expect(
            drawn.trade_off in (None, *drawn_betas(row.budget)) and prior.trade_off is None,
            f"At k = {row.k:.15g}, a single network's β is not on the row's grid.",
        )
        findings.expect(
            (prior.errors, prior.sha256) == (row.holdout_errors, row.sha256["prior"]),
            f"At k = {row.k:.15g}, the prior network's errors or hash differ from the row's.",
        )


def _check_candidate(network: Candidate, delta: float, findings: Findings) -> None:
    name = f"At k = {network.k:.15g}, the {network.origin} network's"
    findings.same(f"{name} δ", network.delta, delta)
    if network.origin == "prior":
        bound = clopper_pearson(network.errors, network.n, delta)
    else:
        ratio = math.nan if network.log_density_ratio is None else network.log_density_ratio
        bound = drawn_bound(network.errors / network.n, ratio, network.n, delta, network.trade_off)
    findings.same(f"{name} bound", network.bound, bound)
