import math

import numpy as np
import pytest
from scipy.stats import beta, binom, entropy

from benchmarks.claims_coverage import HONEST, PLANTED, tally
from pbprior.bounds.deployable import DrawnUpper
from pbprior.bounds.planning import chance_of_success, examples_needed
from pbprior.bounds.rules import Rule, Target
from pbprior.bounds.sample import Sample
from pbprior.bounds.thresholds import Scale, aimed, log_odds_grid
from tests.bounds.test_exact import tail
from tests.support import slow_for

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
    assert claim["n"] == 51
    assert tail({1: 1, 0.5: 25, 0: 25}, claim["at_most"]) == pytest.approx(0.05)


@pytest.mark.parametrize("positives", [17, 71, 400])
def test_the_recall_threshold_is_the_highest_that_the_binomial_tail_allows(positives):
    labels, scores = np.repeat([1, 0], [positives, 100]), np.arange(positives + 100.0)
    found = aimed(Sample("ab", labels, labels, scores), Target("b", 0.8), ALL, 0.05, Scale())
    misses = int(found.rule.threshold)
    assert binom.cdf(misses, positives, 0.2) <= 0.025 < binom.cdf(misses + 1, positives, 0.2)
    assert found.claims[0]["at_least"] == 0.8


def test_a_threshold_from_a_grid_pays_for_the_grid():
    sample = Sample("ab", LABELS, ANSWERS, np.where(LABELS == ANSWERS, 2.0, 1.0))
    wrong, answered, _ = aimed(
        sample, Target(answered_error=0.1), ALL, 0.06, Scale([0, 1.5, 3])
    ).claims
    assert wrong["at_most"] == pytest.approx(beta.isf(0.01, 1, 120))
    assert answered["at_least"] == pytest.approx(beta.ppf(0.01, 120, 31))


@pytest.mark.parametrize(
    "name",
    slow_for(
        HONEST, *(name for name in HONEST if name.startswith(("Groups", "Target p", "Target f")))
    ),
)
def test_the_claims_are_seldom_false(name):
    found = tally(name, HONEST[name], runs=60)
    assert found.violations <= found.allowed < found.runs


@pytest.mark.parametrize("name", slow_for(PLANTED, "Planted: a threshold that is not paid for"))
def test_a_planted_fault_fails_that_same_test(name):
    found = tally(name, PLANTED[name], runs=100)
    assert found.violations > found.allowed


def test_the_planned_size_succeeds_as_often_as_it_says():
    n = examples_needed(0.01, 0.02, 0.05, 0.8)
    errors = np.random.default_rng(0).binomial(n, 0.01, 20_000)
    succeeded = (beta.isf(0.05, errors + 1, n - errors) <= 0.02).mean()
    assert 0.8 < succeeded == pytest.approx(chance_of_success(n, 0.01, 0.02, 0.05), abs=0.01)


def test_with_groups_the_recall_pays_nothing_for_the_grid_and_the_false_alarms_do():
    labels, scores = np.repeat([1, 0], [300, 200]), np.r_[np.arange(300.0), np.arange(200.0) - 150]
    sample = Sample("ab", labels, labels, scores, np.arange(500))
    found = aimed(sample, Target("b", 0.8), ALL, 0.06, Scale(range(100)))
    misses, (recall, alarms) = found.rule.threshold, found.claims[:2]
    assert binom.cdf(misses, 300, 0.2) <= 0.03 < binom.cdf(misses + 1, 300, 0.2)
    assert recall["at_least"] == 0.8
    assert binom.cdf(max(0, 50 - misses), 200, alarms["at_most"]) == pytest.approx(0.01 / 100)


def test_rows_within_the_margin_count_against_every_claim():
    scores, labels = np.tile([-1, -0.05, 0.05, 1], 2), np.repeat([0, 1], 4)
    sample = Sample("ab", labels, 0 * labels, scores)
    flagging = sample.assess(ALL, 0.05, Rule(1, 0.5, 0.0, 1, margin=0.1)).tallies
    assert (flagging["missed 1"].events, flagging["false alarms"].events) == (3, 3)
    abstaining = sample.assess(ALL, 0.05, Rule(None, 0.5, 0.0, 1, margin=0.1)).tallies
    assert (abstaining["unanswered"].events, abstaining["answered error"].mean) == (6, 3 / 4)


@pytest.mark.parametrize(("classes", "size"), [(2, 41), (3, 44), (10, 50)])
def test_no_two_abstaining_thresholds_are_one_rule(classes, size):
    grid, tie = log_odds_grid(True, classes), math.log((1 / classes) / (1 - 1 / classes))
    assert (len(grid), sum(threshold <= tie for threshold in grid)) == (size, 1)


@pytest.mark.parametrize(
    ("positive", "classes", "place"),
    [
        ("1.0", ["0", "1"], 1),
        (1, ["0.0", "1.0"], 1),
        (0, ["true", "false"], 1),
        (True, ["no", "yes"], 1),
        ("01", ["1", "01"], 1),
        ("9007199254740993.0", ["9007199254740992", "9007199254740993"], 1),
    ],
)
def test_the_positive_class_is_found_under_another_spelling(positive, classes, place):
    assert Target(positive, 0.5).positive_among(classes) == place


def test_a_spelling_that_fits_two_classes_is_refused():
    with pytest.raises(ValueError, match="not a class"):
        Target("1.0", 0.5).positive_among(["1", "01"])
