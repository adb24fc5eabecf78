import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pbprior.bounds.grids import PAPER_GRID, ListGrid
from pbprior.bounds.inequalities import INEQUALITIES
from pbprior.bounds.inequalities.catoni import Catoni
from pbprior.bounds.inequalities.kl import KL
from pbprior.bounds.inequalities.linear import Linear
from pbprior.bounds.ledger import Accountant, claim_deltas, look_delta, population_deltas

KS = [0, 0.1, 0.25, 0.5, 0.75]


@given(st.floats(1e-9, 0.999), st.floats(0.001, 0.999), st.integers(1, 30))
def test_the_shares_never_add_up_to_more_than_delta(delta, share, count):
    accountant = Accountant(delta, share, range(count))
    assert sum(Fraction(entry.delta) for entry in accountant.ledger) <= delta
    budget = accountant.bounder(100, KL(), PAPER_GRID).budget
    assert count * (Fraction(budget.pac_bayes_delta) + Fraction(budget.monte_carlo_delta)) <= delta


@given(st.floats(1e-9, 0.999), st.integers(0, 20), st.integers(1, 20))
def test_the_claims_of_all_populations_spend_at_most_delta(delta, subgroups, claims):
    shares = population_deltas(delta, subgroups)
    parts = [part for share in shares for part in claim_deltas(share, claims)]
    assert len(parts) == (1 + subgroups) * claims
    assert 0.999 * delta < sum(map(Fraction, parts)) <= delta


@pytest.mark.parametrize("looks", [1, 2, 7.5])
def test_any_number_of_looks_spends_at_most_delta(looks):
    assert sum(Fraction(look_delta(0.05, looks, number)) for number in range(1, 100)) <= 0.05


@given(st.integers(1, 10**8))
def test_default_grids_spend_at_most_one(n):
    for grid in (
        ListGrid.of(Catoni().grid(n)),
        ListGrid.of(Linear().grid(n)),
        ListGrid.uniform(range(1, n % 50 + 2)),
    ):
        assert sum(Fraction(option.weight) for option in grid.options) <= 1
    assert all(tau > 0.5 for tau, _ in Linear().grid(n))


def test_the_scale_mixture_snaps_to_its_grid_and_spends_at_most_one():
    assert PAPER_GRID.nearest(0.1 * math.exp(-2.543)).value == 0.1 * math.exp(-254 / 100)
    assert PAPER_GRID.nearest(5.0) == PAPER_GRID.option(1)
    assert 0.9999 < math.fsum(PAPER_GRID.option(j).weight for j in range(1, 10**5)) <= 1


def test_theorem_3_1_pays_for_k_lambda_and_tau_inside_the_bracket():
    budget = Accountant(0.05, 0.2, KS).bounder(30000, Linear(), PAPER_GRID, [4, 90])
    bound, tau = budget.bound(0.06, 300, PAPER_GRID.option(254))
    nats = 300 + math.log(5 / 0.04) + math.log(math.pi**2 * 254**2 / 6) + math.log(2)
    assert tau.value == 4
    assert bound == pytest.approx((0.06 + 4 * nats / 30000) / (1 - 1 / 8), rel=1e-9)


@pytest.mark.parametrize("inequality", ["linear", "kl", "catoni"])
def test_the_training_price_is_the_slope_of_the_certified_inequality(inequality):
    n = 20000
    budget = Accountant(0.05, 0.1, KS).bounder(n, INEQUALITIES.named(inequality), PAPER_GRID)
    variance = PAPER_GRID.option(300)

    def bound(errors, kl):
        return budget.bound(errors / n, kl, variance)[0]

    slope = (bound(1000.01, 200) - bound(1000, 200)) / (bound(1000, 200.01) - bound(1000, 200))
    assert budget.nats_per_error(1000 / n, 200, variance) == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize("n", [500, 24000])
@pytest.mark.parametrize("risk", [0.004, 0.02, 0.07, 0.3])
def test_with_a_good_prior_the_default_beta_grid_beats_the_kl_inequality(n, risk):
    variances = ListGrid.uniform([1e-5])
    accountant = Accountant(0.05, 0.1, [0.5])
    catoni = accountant.bounder(n, Catoni(), variances)
    kl = accountant.bounder(n, KL(), variances)
    option = variances.options[0]
    assert catoni.bound(risk, 1, option)[0] < kl.bound(risk, 1, option)[0]
