import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import risk_coverage
from pbprior.bounds.betting import betting_upper
from pbprior.bounds.histograms import histogram_of
from pbprior.bounds.planning import examples_for_mean
from pbprior.bounds.tally import Tally


def capital(histogram, mean):
    with mpmath.workdps(40):
        mean, stakes = mpmath.mpf(mean), [1 / (1 + mpmath.mpf(2) ** -j) for j in range(-9, 7)]
        factors = [
            [(1 - c + c * (1 - mpmath.mpf(x)) / (1 - mean)) ** n for x, n in histogram.items()]
            for c in stakes
        ]
        return sum(map(mpmath.fprod, factors)) / 16


@pytest.mark.parametrize(
    ("histogram", "delta", "value"),
    [
        ({0.0625: 900, 0.25: 100}, 0.05, 0.08695877271822376),
        ({0: 100}, 0.05, 0.04240768606644143),
        ({0.125: 15000, 1: 20}, 0.01, 0.12741207835677129),
        ({0.5: 3, 1: 2}, 0.05, 0.9604262171757483),
        ({1: 7}, 0.05, 1.0),
    ],
)
def test_the_reference_values_are_met_from_above(histogram, delta, value):
    assert value <= betting_upper(histogram, delta) <= value * (1 + 1e-8)


@given(
    st.dictionaries(st.floats(0, 1), st.integers(1, 10**6), min_size=1, max_size=4),
    st.floats(1e-12, 0.5),
    st.floats(0, 30),
)
def test_the_capital_reaches_one_over_delta_at_the_bound(histogram, delta, nats):
    bound = betting_upper(histogram, delta, nats)
    assert bound == 1 or capital(histogram, bound) >= mpmath.exp(nats) / delta
    assert capital(histogram, bound * (1 - 1e-5)) < mpmath.exp(nats) / delta


def test_a_histogram_rounds_each_loss_up_by_little():
    losses = np.sort(np.random.default_rng(0).random(5000) ** 3)
    histogram = histogram_of(losses)
    rounded = np.repeat(list(histogram), list(histogram.values()))
    assert len(histogram) <= 16 * 70
    assert (losses <= rounded).all()
    assert rounded.mean() < 1.003 * losses.mean()


@pytest.mark.slow
def test_the_planned_size_for_a_mean_succeeds_about_as_often_as_it_says():
    n, random = examples_for_mean(0.05, 0.05, 0.056, 0.05, 0.8), np.random.default_rng(0)
    samples = (Tally.of(random.exponential(0.05, n).clip(max=1), None, False) for _ in range(100))
    assert 0.6 < np.mean([sample.upper(0.05) <= 0.056 for sample in samples]) < 0.92


def test_the_closed_form_of_a_clipped_miss():
    misses = np.random.default_rng(0).normal(0.7, 1.3, 10**6)
    expected = np.minimum(abs(misses), 2).mean()
    assert risk_coverage.clipped_miss(0.7, 1.3, 2) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("name", risk_coverage.HONEST)
def test_the_claims_are_seldom_false(name):
    found = risk_coverage.tally(name, risk_coverage.HONEST[name], 6)
    assert found.violations <= found.allowed < found.runs
    assert 0 < found.mean_gap < 0.4


def test_a_gibbs_row_of_a_regression_is_above_its_closed_form():
    found = risk_coverage.tally("", risk_coverage.gibbs_regression, 1)
    assert 0 < found.mean_gap < 0.4


@pytest.mark.parametrize("name", risk_coverage.PLANTED)
def test_a_planted_fault_is_false_too_often(name):
    found = risk_coverage.tally(name, risk_coverage.PLANTED[name], 120)
    assert found.violations > found.allowed
