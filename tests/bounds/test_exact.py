import math
from fractions import Fraction
from itertools import product

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta, binom, multinomial

from benchmarks.exact import LOSSES
from pbprior.bounds import exact
from pbprior.bounds.histograms import histogram_of, shares_of
from pbprior.bounds.sample import Sample
from pbprior.bounds.tally import Tally


def upper(histogram, delta):
    return Tally(sum(histogram.values()), 0, histogram).upper(delta)


def chance_above_0(weights):
    """Pr[Σ weights·exponentials > 0], as a race: the two sides' exponentials end one by one."""
    weights = np.asarray(weights)
    losing = -weights[weights < 0]
    chances = [0.0] * (len(losing) + 1)
    for mine in weights[weights > 0].tolist():
        chances[0] = 1.0
        for place, theirs in enumerate(losing.tolist(), 1):
            chances[place] = (mine * chances[place - 1] + theirs * chances[place]) / (mine + theirs)
    return chances[-1]


def tail(histogram, bound):
    """The chance that the weighted mean, with its extra example, exceeds the bound."""
    return chance_above_0(np.repeat([1, *histogram], [1, *histogram.values()]) - bound)


@pytest.mark.parametrize(
    ("histogram", "delta", "value"),
    [
        ({0.0625: 900, 0.25: 100}, 0.05, 0.0855969933946373684919361),
        ({0: 100}, 0.05, 0.02951304960703993396174731),
        ({0.125: 15000, 0.875: 20}, 0.01, 0.1266658813090146640811187),
        ({0.25: 3, 0.4: 2}, 0.05, 0.6232170352735629847316223),
        ({0.0625: 900, 0.25: 100}, 1e-30, 0.1443812855003158521002654),
        ({1.0: 7}, 1e-250, 1.0),
    ],
)
def test_the_reference_values_are_met_from_above(histogram, delta, value):
    assert value <= upper(histogram, delta) <= value * (1 + 1e-9)


@pytest.mark.parametrize("delta", [0.9, 0.05, 1e-12, 1e-100])
@pytest.mark.parametrize(("errors", "n"), [(0, 1), (1, 2), (0, 300), (299, 300), (50_000, 10**6)])
def test_on_two_values_it_is_the_beta_quantile(errors, n, delta):
    quantile = beta.isf(delta, errors + 1, n - errors)
    assert upper({0.0: n - errors, 1.0: errors}, delta) == pytest.approx(quantile, rel=1e-10)
    # These go through the integral, and not through SciPy.
    shifted = upper({0.25: n - errors, 1.0: errors}, delta)
    assert 0.25 + 0.75 * quantile <= shifted <= (0.25 + 0.75 * quantile) * (1 + 1e-8)


@pytest.mark.parametrize(("loss", "n"), product([0.0, 1e-9, 0.3, 1 - 1e-9], [1, 2, 10**4, 10**9]))
@pytest.mark.parametrize("digits", [2, 250, 4000])
def test_equal_losses_have_a_closed_form_however_small_delta_is(loss, n, digits):
    value = loss - (1 - loss) * mpmath.expm1(-digits * mpmath.log(10) / n)
    assert min(value, 1) <= upper({loss: n}, Fraction(1, 10**digits)) <= value * (1 + 1e-9) + 1e-15


@given(
    st.dictionaries(st.floats(0, 1), st.integers(1, 12), min_size=1, max_size=4),
    st.sampled_from([0.9, 0.3, 0.05, 1e-6, 1e-30, 1e-120]),
)
def test_the_tail_at_the_bound_is_delta_and_never_more(histogram, delta):
    bound = upper(histogram, delta)
    assert tail(histogram, bound) <= delta
    assert tail(histogram, bound * (1 - 1e-7)) > delta or min(histogram) > bound * (1 - 1e-7)


def test_a_precision_with_groups_is_one_ratio_at_one_delta():
    # Three kinds of group: of 4 rows with one right and one wrong answer b, of 1 right, of none.
    labels = np.r_[np.tile([1, 0, 0, 0], 10), np.ones(20, int), np.zeros(5, int)]
    answers = np.r_[np.tile([1, 1, 0, 0], 10), np.ones(20, int), np.zeros(5, int)]
    groups = np.r_[np.repeat(np.arange(10), 4), np.arange(10, 35)]
    claim = Sample("ab", labels, answers, None, groups).assess(["precision"], 0.2).claims[-1]
    t = 1 - claim["at_least"]
    assert (claim["class"], claim["n"]) == ("b", 30)
    assert chance_above_0([1 - t, *[0.25 - 0.5 * t] * 10, *[-t] * 20]) == pytest.approx(0.05)


def failure_rate(values, n, delta):
    """The highest chance of a false bound, over a grid of distributions on these values."""
    samples = [c for c in product(range(n + 1), repeat=len(values)) if sum(c) == n]
    bounds = np.array([upper(dict(zip(values, c, strict=True)), delta) for c in samples])
    grid = np.array([p for p in product(range(61), repeat=len(values)) if sum(p) == 60]) / 60
    ways = multinomial.pmf(samples, n, np.full(len(values), 1 / len(values))) * len(values) ** n
    chances = ways * (grid[:, None] ** np.array(samples)).prod(2)
    return (chances * (bounds < (grid @ values)[:, None])).sum(1).max()


@pytest.mark.slow
@pytest.mark.parametrize("values", [(0, 1), (0.2, 0.9), (0, 0.5, 1), (0, 0.05, 1), (0.1, 0.8, 0.9)])
@pytest.mark.parametrize("delta", [0.05, 0.3])
def test_no_distribution_on_a_few_values_fails_more_often_than_delta(values, delta):
    rates = [failure_rate(values, n, delta) for n in (1, 2, 3, 5, 8)]
    assert delta / 10 < max(rates) <= delta


def test_many_losses_are_rounded_against_the_claim_and_a_common_one_is_kept():
    random = np.random.default_rng(0)
    losses = np.sort(np.r_[random.random(50_000), np.full(5000, 0.5)])
    histogram = histogram_of(losses)
    rounded = np.repeat(list(histogram), list(histogram.values()))
    assert 0.5 in histogram
    assert len(histogram) <= 2048
    assert 0 <= (rounded - losses).min() <= (rounded - losses).mean() < 3e-4

    bad, good = random.random((2, 5000)) / 2
    shares = shares_of(bad, good)
    unrounded = exact.ratio_upper([(*pair, 1) for pair in zip(bad, good, strict=True)], 0.05)
    assert math.fsum(count for *_, count in shares) == 5000
    assert unrounded < exact.ratio_upper(shares, 0.05) < unrounded + 0.005


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_skewed_losses_are_covered(name):
    (draw, mean), random = LOSSES[name], np.random.default_rng(0)
    bounds = np.array([Tally.of(draw(random, 150), None, False).upper(0.2) for _ in range(300)])
    assert (bounds < mean).sum() <= binom.ppf(0.999, 300, 0.2)
