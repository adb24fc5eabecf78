import math

import mpmath
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mpmath import mpf

from pbprior.base.errors import PBPriorError
from pbprior.bounds import binomial
from pbprior.bounds.grids import PAPER_GRID
from pbprior.bounds.inequalities.catoni import Catoni
from pbprior.bounds.inequalities.kl import KL
from pbprior.bounds.inequalities.linear import Linear
from tests.bounds import reference_values as reference

mpmath.mp.dps = 60

rates = st.floats(0, 1)
budgets = st.floats(1e-14, 30)
kls = st.floats(0, 1e5)
sizes = st.integers(1, 10**7)
deltas = st.floats(1e-15, 0.99)


def assert_just_above(value, exact):
    assert mpf(exact) <= mpf(value) <= min(1, mpf(exact) * (1 + mpf("1e-10")))


def exact_kl(q, p):
    q, p = mpf(q), mpf(p)
    return sum(a * mpmath.log(a / b) for a, b in [(q, p), (1 - q, 1 - p)] if a > 0)


@pytest.mark.parametrize(
    ("function", "case"),
    [
        (function, case)
        for function, cases in [
            (binomial.kl_inverse, reference.KL_INVERSE),
            (Linear().bound, reference.LINEAR),
            (KL().bound, reference.KL),
            (Catoni().bound, reference.CATONI),
            (binomial.clopper_pearson, reference.CLOPPER_PEARSON),
        ]
        for case in cases
    ],
)
def test_matches_the_reference_and_is_never_below_it(function, case):
    assert_just_above(function(*case[:-1]), case[-1])


@pytest.mark.parametrize(("j", "charge"), reference.GRID_CHARGE)
def test_grid_charge_is_never_too_small(j, charge):
    assert 0 <= -mpmath.log(PAPER_GRID.option(j).weight) - mpf(charge) < 1e-10


@given(rates, budgets)
def test_kl_inverse_is_outside_the_ball_and_tight(q, c):
    p = binomial.kl_inverse(q, c)
    assert q <= p <= 1
    assert p == 1 or exact_kl(q, p) >= c
    inside = p * (1 - 1e-9)
    assert inside <= q or exact_kl(q, inside) <= c


@given(rates, budgets)
def test_lower_kl_inverse_is_outside_the_ball_and_tight(q, c):
    p = binomial.kl_inverse_lower(q, c)
    assert 0 <= p <= q
    assert p == 0 or exact_kl(q, p) >= c
    inside = p * (1 + 1e-9) + 1e-300
    assert inside >= q or exact_kl(q, inside) <= c


@given(rates, kls, sizes, deltas, st.floats(0.500001, 1e4))
def test_linear_never_rounds_down(risk, kl, n, delta, tau):
    exact = (risk + tau * (kl - mpmath.log(delta)) / n) / (1 - 1 / (2 * mpf(tau)))
    assert_just_above(Linear().bound(risk, kl, n, delta, tau), min(1, exact))


@given(rates, kls, sizes, deltas, st.floats(1e-6, 100))
def test_catoni_never_rounds_down(risk, kl, n, delta, beta):
    exponent = mpf(beta) * risk + (kl - mpmath.log(delta)) / n
    exact = (1 - mpmath.exp(-exponent)) / (1 - mpmath.exp(-mpf(beta)))
    assert_just_above(Catoni().bound(risk, kl, n, delta, beta), min(1, exact))


@given(st.integers(0, 200), st.integers(1, 10**6), deltas)
@example(2, 393_344, 0.375)
def test_clopper_pearson_leaves_at_most_delta_in_the_tail(errors, correct, delta):
    n = errors + correct
    p = mpf(binomial.clopper_pearson(errors, n, delta))
    assert sum(math.comb(n, i) * p**i * (1 - p) ** (n - i) for i in range(errors + 1)) <= delta


@pytest.mark.parametrize(
    "call",
    [
        lambda: binomial.kl_inverse(math.nan, 0.1),
        lambda: binomial.kl_inverse(0.1, math.nan),
        lambda: KL().bound(0.1, math.nan, 10, 0.05),
        lambda: KL().bound(0.1, -1, 10, 0.05),
        lambda: KL().bound(0.1, 1, 0, 0.05),
        lambda: Linear().bound(math.nan, 1, 10, 0.05, 2),
        lambda: Linear().bound(0.1, 1, 10, 0.05, 0.5),
        lambda: Linear().bound(0.1, 1, 10, 1, 2),
        lambda: Catoni().bound(0.1, 1, 10, 0.05, 0),
        lambda: Catoni().bound(0.1, 1, 10, math.nan, 1),
        lambda: binomial.clopper_pearson(11, 10, 0.05),
    ],
)
def test_bad_arguments_raise(call):
    with pytest.raises(PBPriorError):
        call()


def test_an_infinite_kl_gives_the_trivial_bound():
    assert KL().bound(0.1, math.inf, 10, 0.05) == 1
    assert Catoni().bound(0.1, math.inf, 10, 0.05, 1) == 1
