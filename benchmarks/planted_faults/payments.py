"""Faults in which a choice or an estimate is not paid for with a part of δ."""

from dataclasses import replace
from typing import Any

from benchmarks.planted_faults.planting import Real, fault
from pbprior.bounds.claimer import Claimer
from pbprior.bounds.deployable import DrawnUpper
from pbprior.bounds.exact import _quantile
from pbprior.bounds.grids import GeometricGrid, Option, combined
from pbprior.bounds.ledger import Accountant, Bounder, family_delta
from pbprior.bounds.ranking import misordered
from pbprior.bounds.tally import Tally
from pbprior.certificate.records import Row
from pbprior.posterior.validations import Validations

_LEDGER = "bounds/test_ledger.py::"
_THEOREM = f"{_LEDGER}test_theorem_3_1_pays_for_k_lambda_and_tau_inside_the_bracket"
_LARGE_KL = "training/test_large_kl.py::"
_EVERYTHING = f"{_LARGE_KL}test_the_bound_follows_from_the_stored_weights_and_pays_for_everything"


def _free(option: Option | None) -> Option | None:
    return option and replace(option, weight=1.0)


@fault(
    "The Monte Carlo error is ignored",
    Row.from_evidence,
    "training/test_evidence.py::test_the_bound_pays_for_the_monte_carlo_error",
)
def _(real: Real, kind: type, bounder: Bounder, *more: Any, **described: Any) -> Row:
    row: Row = real(kind, bounder, *more, **described)
    return replace(row, bound=bounder.bound(row.empirical_risk, row.kl, row.prior_variance)[0])


@fault("τ or β is optimised and not paid for", Bounder._delta, _THEOREM)
def _(real: Real, bounder: Bounder, variance: Option, trade_off: Option | None) -> Any:
    return real(bounder, variance, _free(trade_off))


@fault("λ is optimised and not paid for", Bounder._delta, _THEOREM)
def _(real: Real, bounder: Bounder, variance: Option, trade_off: Option | None) -> Any:
    return real(bounder, _free(variance), trade_off)


@fault("k is optimised and not paid for", Accountant.bounder, _THEOREM)
def _(real: Real, accountant: Accountant, *more: Any) -> Any:
    return real(replace(accountant, ks=accountant.ks[:1]), *more)


@fault(
    "λ stays between the points of its grid",
    GeometricGrid.nearest,
    f"{_LEDGER}test_the_scale_mixture_snaps_to_its_grid_and_spends_at_most_one",
)
def _(real: Real, grid: GeometricGrid, value: float) -> Any:
    return replace(real(grid, value), value=min(value, grid.option(1).value))


@fault("Tuning is declared and not paid for", Accountant.bounder, _EVERYTHING)
def _(real: Real, accountant: Accountant, *more: Any) -> Any:
    return real(replace(accountant, family_size=1), *more)


@fault("Only one of the tensors' λs is paid for", combined, _EVERYTHING)
def _(real: Real, options: list[Option], sizes: list[int]) -> Any:
    return replace(real(options, sizes), weight=options[0].weight)


@fault(
    "The drawn network's β is not paid for",
    DrawnUpper.__call__,
    f"{_LARGE_KL}test_the_drawn_network_gets_catonis_inequality_at_its_own_density_ratio",
)
def _(real: Real, upper: DrawnUpper, *more: Any) -> Any:
    return real(replace(upper, beta=_free(upper.beta)), *more)


@fault(
    "A threshold from a grid is not paid for",
    Claimer._measured,
    "bounds/test_claims.py::test_a_threshold_from_a_grid_pays_for_the_grid",
)
def _(real: Real, claimer: Claimer, listed: Any, deltas: Any, grid_size: int = 1) -> Any:
    return real(claimer, listed, deltas, 1)


@fault(
    "A repeated trainer.validate is not paid for",
    Validations.next_look,
    "api/test_lightning.py::test_the_callbacks_ks_and_every_validation_share_delta",
)
def _(real: Real, validations: Validations) -> Any:
    return replace(validations, looks={}).bounder(), real(validations)[1]


@fault(
    "The exact bound has no extra example",
    _quantile,
    "bounds/test_exact.py::test_no_distribution_on_a_few_values_fails_more_often_than_delta",
)
def _(real: Real, bad: Any, both: Any, counts: Any, log_delta: float) -> Any:
    """The largest loss that was seen takes the place of the largest possible."""
    bad, both, counts = (values[1:][counts[1:] > 0] for values in (bad, both, counts))
    largest = bad.max()
    return largest and largest * real(bad / largest, both, counts, log_delta)


@fault(
    "An AUC's pairs are counted as trials",
    misordered,
    "bounds/test_claims.py::test_the_claims_are_seldom_false[AUC]",
)
def _(real: Real, scores: Any, is_positive: Any, groups: Any) -> Any:
    return Tally.of(1.0 * (scores[is_positive, None] < scores[~is_positive]).ravel(), None, False)


@fault(
    "The best of several evaluated models is not paid for",
    family_delta,
    "risks/test_review.py::test_a_family_divides_delta_however_large_it_is",
)
def _(real: Real, delta: float, family_size: int) -> Any:
    return delta
