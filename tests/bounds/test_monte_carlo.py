import math

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import entropy

from pbprior.base.errors import PBPriorError
from pbprior.bounds.monte_carlo import Counts, plan_from, risk_upper_bound


def test_no_errors_has_a_closed_form():
    counts = Counts(n=1000, passes=5, block_size=1, mean_errors=0, turned_wrong=0, turned_right=0)
    assert risk_upper_bound(counts, "plain", 0.01) == pytest.approx(1 - 0.01 ** (1 / 5000))
    assert risk_upper_bound(counts, "paired", 0.01) == pytest.approx(1 - 0.005 ** (1 / 5000))


def test_a_block_is_one_trial_and_a_short_one_is_made_up_for():
    counts = Counts(n=25, passes=4, block_size=10, mean_errors=0, turned_wrong=0, turned_right=0)
    expected = (30 / 25) * (1 - 0.1 ** (1 / 12))
    assert risk_upper_bound(counts, "plain", 0.1) == pytest.approx(expected)


@pytest.mark.parametrize("estimator", ["plain", "paired"])
@pytest.mark.parametrize("block_size", [1, 16])
def test_coverage_when_the_examples_of_a_block_fail_together(estimator, block_size):
    rng = np.random.default_rng(0)
    n, passes, delta, repeats = 100, 10, 0.3, 600
    mean_wrong = np.arange(n) < 20
    chances = np.where(mean_wrong, 0.8, 0.15)
    violations = 0
    for _ in range(repeats):
        draws = rng.random((passes, math.ceil(n / block_size))).repeat(block_size, 1)[:, :n]
        wrong = draws < chances
        flips = int((wrong & ~mean_wrong).sum()), int((~wrong & mean_wrong).sum())
        counts = Counts(n, passes, block_size, 20, *flips)
        assert counts.errors == wrong.sum()
        violations += risk_upper_bound(counts, estimator, delta) < chances.mean()
    assert violations <= delta * repeats / 2  # Hoeffding's inequality is loose by more than this.


def test_pairing_is_chosen_only_when_draws_seldom_change_a_prediction():
    narrow = Counts(10000, 1, 1, mean_errors=500, turned_wrong=3, turned_right=3)
    wide = Counts(10000, 1, 1, mean_errors=500, turned_wrong=2000, turned_right=300)
    assert plan_from(narrow, 10000, 0.01, 1e-3, 10).estimator == "paired"
    assert plan_from(wide, 10000, 0.01, 1e-3, 10).estimator == "plain"


@pytest.mark.parametrize("slack", [0.004, 0.001])
def test_the_planned_passes_reach_the_slack_and_half_as_many_do_not(slack):
    rng, n = np.random.default_rng(0), 20000

    def simulated(size, passes):
        wrong = size // 10
        flips = rng.binomial(passes * (size - wrong), 0.03), rng.binomial(passes * wrong, 0.2)
        return Counts(size, passes, 1, wrong, *map(int, flips))

    def reached(passes):
        counts = simulated(n, passes)
        return risk_upper_bound(counts, plan.estimator, 0.01) - counts.risk

    plan = plan_from(simulated(5000, 1), n, 0.01, slack, most_passes=1000)
    assert reached(plan.passes) <= 1.05 * slack < reached(plan.passes // 2)
    assert plan_from(simulated(5000, 1), n, 0.01, slack, most_passes=2).passes == 2


def test_impossible_counts_are_refused():
    with pytest.raises(PBPriorError, match="impossible"):
        Counts(10, 1, 1, mean_errors=2, turned_wrong=0, turned_right=3)


def test_the_paired_bound_matches_an_independent_root_finder():
    counts = Counts(
        n=95, passes=40, block_size=10, mean_errors=30, turned_wrong=400, turned_right=300
    )

    def root(q, end):
        return brentq(lambda p: entropy([q, 1 - q], [p, 1 - p]) - math.log(20) / 400, q, end)

    expected = 30 / 95 + (100 / 95) * (root(400 / 4000, 0.999) - root(300 / 4000, 1e-9))
    assert risk_upper_bound(counts, "paired", 0.1) == pytest.approx(expected)
