import numpy as np
import pandas as pd
import pytest

from pbprior.bounds.rates import ERROR, Outcomes, Rate, imprecise, missed
from pbprior.bounds.tally import Tally


def test_a_rate_counts_its_event_among_the_examples_that_meet_its_condition():
    answers, labels = np.array([0, 1, 1, 2, -1]), np.array([0, 0, 1, 1, 1])
    outcomes = Outcomes.of(labels, answers, groups=None)
    assert outcomes.tally(ERROR) == Tally(5, 3)
    assert outcomes.tally(Rate("missed", ERROR.event, lambda _, y: y == 1)) == Tally(3, 2)


@pytest.mark.parametrize("grouped", [False, True])
def test_the_one_pass_over_all_classes_gives_each_rates_own_tally(grouped):
    random = np.random.default_rng(0)
    labels, answers = random.integers(0, 5, 300), random.integers(-2, 4, 300)
    groups = 2 * random.integers(0, 40, 300) if grouped else np.arange(300)
    outcomes = Outcomes.of(labels, answers, groups)
    outcomes = outcomes if grouped else outcomes.pooled()
    for label in range(7):
        for rate in [missed(label), *imprecise(label).parts(), imprecise(label)]:
            met = rate.condition(answers, labels) if rate.condition else slice(None)
            means = pd.Series(rate.event(answers, labels)[met]).groupby(groups[met]).mean()
            tally = outcomes.tally(rate)
            assert (tally.n, tally.events) == (len(means), pytest.approx(means.sum()))
