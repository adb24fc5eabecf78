import math

import numpy as np
import pytest
from scipy.stats import beta, binom, entropy

from benchmarks.claims_coverage import HONEST, PLANTED, tally
from pbprior.bounds.assessment import Sample
from pbprior.bounds.deployable import DrawnUpper
from pbprior.bounds.planning import chance_of_success, examples_needed
from pbprior.bounds.rules import Target

ALL = ["error", "recall", "precision"]
# 100 of class a with 10 wrong, 50 of class b with 20 wrong, and none of class c.
LABELS, ANSWERS = (
    np.repeat([0, 0, 1, 1], [90, 10, 20, 30]),
    np.repeat([0, 1, 0, 1], [90, 10, 20, 30]),
)


def by_name(assessment):
    return {(c["rate"], c["class"]): c.get("at_most", c.get("at_least")) for c in assessment.claims}


def test_each_claim_is_an_exact_binomial_bound_at_its_part_of_delta():
    found = Sample("abc", LABELS, ANSWERS).assess(ALL, 0.12)
    claims = by_name(found)
    assert claims["error", None] == pytest.approx(beta.isf(0.06, 31, 120))
    assert claims["recall", "b"] == pytest.approx(beta.ppf(0.01, 30, 21))
    assert claims["precision", "a"] == pytest.approx(beta.ppf(0.01, 90, 21))
    assert claims["recall", "c"] == claims["precision", "c"] == 0
    assert math.fsum(claim["delta"] for claim in found.claims) <= 0.12
    assert found.baseline == pytest.approx(1 / 3)


def test_a_drawn_networks_recall_pays_its_density_ratio_on_that_class_alone():
    claims = by_name(Sample("ab", LABELS, ANSWERS).assess(ALL, 0.08, upper=DrawnUpper(2.0, None)))
    nats = 2 + math.log(2 * math.sqrt(50) / 0.01)
    assert entropy([0.6, 0.4], [claims["recall", "b"], 1 - claims["recall", "b"]]) == pytest.approx(
        nats / 50
    )
    assert 0.3 < claims["precision", "a"] < beta.ppf(0.01, 90, 21)


def test_a_group_counts_once_by_its_mean_however_many_rows_it_has():
    groups = np.repeat(np.arange(51), [1000] + [2] * 50)
    answers = np.concatenate([np.ones(1000, int), np.tile([0, 1, 0, 0], 25)])
    (claim,) = Sample("ab", 0 * answers, answers, None, groups).assess(["error"], 0.05).claims
    mean, bound = (1 + 25 / 2) / 51, claim["at_most"]
    assert claim["n"] == 51
    assert entropy([mean, 1 - mean], [bound, 1 - bound]) == pytest.approx(math.log(20) / 51)


@pytest.mark.parametrize("positives", [17, 71, 400])
def test_the_recall_threshold_is_the_highest_that_the_binomial_tail_allows(positives):
    labels, scores = np.repeat([1, 0], [positives, 100]), np.arange(positives + 100.0)
    found = Sample("ab", labels, labels, scores).aim(Target("b", 0.8), ALL, 0.05)
    misses = int(found.rule.threshold)
    assert binom.cdf(misses, positives, 0.2) <= 0.025 < binom.cdf(misses + 1, positives, 0.2)
    assert found.claims[0]["at_least"] == 0.8


def test_a_threshold_from_a_grid_pays_for_the_grid():
    sample = Sample("ab", LABELS, ANSWERS, np.where(LABELS == ANSWERS, 2.0, 1.0))
    wrong, answered, _ = sample.aim(Target(answered_error=0.1), ALL, 0.06, [0, 1.5, 3]).claims
    assert wrong["at_most"] == pytest.approx(beta.isf(0.01, 1, 120))
    assert answered["at_least"] == pytest.approx(beta.ppf(0.01, 120, 31))


@pytest.mark.parametrize("name", HONEST)
def test_the_claims_are_seldom_false(name):
    found = tally(name, HONEST[name], runs=60)
    assert found.violations <= found.allowed < found.runs


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_fails_that_same_test(name):
    found = tally(name, PLANTED[name], runs=100)
    assert found.violations > found.allowed


def test_the_planned_size_succeeds_as_often_as_it_says():
    n = examples_needed(0.01, 0.02, 0.05, 0.8)
    errors = np.random.default_rng(0).binomial(n, 0.01, 20_000)
    succeeded = (beta.isf(0.05, errors + 1, n - errors) <= 0.02).mean()
    assert 0.8 < succeeded == pytest.approx(chance_of_success(n, 0.01, 0.02, 0.05), abs=0.01)
