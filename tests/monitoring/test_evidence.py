"""`pbprior.monitor` against the recursion written as a plain loop, and against simulation."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq

import pbprior
from benchmarks.monitoring import alarms, promising, stream
from pbprior.bounds.monitoring import evidence
from pbprior.certificate.gate import name_of
from tests.monitoring.conftest import drifting, rows

STAKES = np.array([1 / (1 + 2.0**-j) for j in range(-9, 7)])


def looped(losses, bound):
    wealth, means = np.zeros(16), []
    for t, loss in enumerate(losses, 1):
        entry = 1 / math.log2(t + 1) - 1 / math.log2(t + 2)
        wealth = (wealth + entry) * (1 - STAKES + STAKES * loss / bound)
        means.append(wealth.mean())
    return np.array(means)


def assert_watches(found, expected, lowest=0):
    """`expected` has, under each claim's name, its losses by their rows from 0.

    A difference is given less its `lowest` value.
    """
    assert [name_of(watch.claim) for watch in found.watches] == list(expected)
    assert sum(watch.delta for watch in found.watches) == pytest.approx(found.delta)
    firsts = []
    for watch, losses in zip(found.watches, expected.values(), strict=True):
        claim = watch.claim
        bound = claim["at_most"] if "at_most" in claim else 1 - claim["at_least"]
        if claim["rate"] == "difference":
            bound -= lowest
        if claim["rate"] == "f1":  # Of n rows with e errors, F1 is 2(n − e)/(2n − e).
            bound = brentq(lambda e, f1: 2 * (1 - e) / (2 - e) - f1, 0, 1, (claim["at_least"],))
        means = looped(losses.astype(float), bound) * watch.delta
        assert watch.rows.tolist() == (losses.index + 1).tolist()
        assert np.minimum(watch.evidence, 1e9) == pytest.approx(np.minimum(means, 1e9), rel=1e-8)
        firsts += (losses.index[means >= 1][:1] + 1).tolist()
    assert (found.broken, found.row) == (True, min(firsts))


@pytest.mark.parametrize("count", [0, 1, 15, 16, 17, 8300])
@pytest.mark.parametrize("bound", [0.245, 0.3, 0.999])
def test_the_evidence_is_that_of_the_recursion(count, bound):
    losses = np.random.default_rng(count).random(count) ** 3
    assert evidence(losses, bound) == pytest.approx(looped(losses, bound), rel=1e-10, abs=0)


@pytest.mark.parametrize("bound", [1e-300, 1e-6, 0.5])
def test_nothing_overflows_and_a_long_good_history_hides_no_change(bound):
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        found = evidence(np.repeat([0.0, 1.0, 0.0], 50_000), bound)
    assert np.isfinite(found).all()
    assert 50_000 <= np.argmax(found >= 20) < 50_040


def test_each_claim_is_watched_on_its_own_rows_with_its_part_of_delta():
    test, log = rows(2000, 0.05), drifting()
    certificate = pbprior.evaluate(test.y, test.guess, ["recall", "precision"], by=test.site)
    expected = {}
    parts = {"": log} | {f" where site={site}": part for site, part in log.groupby("site")}
    for where, part in parts.items():
        wrong = part.y != part.guess
        expected[f"error{where}"] = wrong
        for rate, column in (("recall", part.y), ("precision", part.guess)):
            expected |= {f"{rate}[{c}]{where}": wrong[column == c] for c in ("no", "yes")}
    assert_watches(pbprior.monitor(certificate, log.y, log.guess, 0.1, by=log.site), expected)


@pytest.mark.parametrize("from_scores", [True, False])
def test_a_threshold_for_a_recall_among_three_classes(from_scores):
    test, log = rows(2000, 0.05, classes="abc"), drifting(classes="abc")
    target = {"positive": "c", "recall": 0.8}
    certificate = pbprior.evaluate(test.y, claims=["precision"], scores=test.score, target=target)
    flagged, is_c = log.score >= certificate.rule.threshold, log.y == "c"
    given = {"predictions": np.where(flagged, "c", "not c")}
    found = pbprior.monitor(certificate, log.y, **({"scores": log.score} if from_scores else given))
    expected = {
        "recall[c]": ~flagged[is_c],
        "false_alarms[c]": flagged[~is_c],
        "error": flagged != is_c,
        "precision[c]": ~is_c[flagged],
    }
    assert_watches(found, expected)


@pytest.mark.parametrize("from_scores", [True, False])
def test_an_abstention_is_no_wrong_answer(from_scores):
    test, log = rows(3000, 0.1), drifting()
    target = {"answered_error": 0.06}
    certificate = pbprior.evaluate(test.y, test.guess, scores=test.confidence, target=target)
    answered, wrong = log.confidence >= certificate.rule.threshold, log.y != log.guess
    if from_scores:
        found = pbprior.monitor(certificate, log.y, log.guess, scores=log.confidence)
    else:
        found = pbprior.monitor(certificate, log.y, log.guess.where(answered, None))
    expected = {"answered_error": wrong[answered], "answered": ~answered}
    assert_watches(found, expected | {"error": wrong | ~answered})


def test_a_regression_is_watched_in_the_labels_units_with_its_intervals():
    random = np.random.default_rng(0)
    widths = pd.Series(random.uniform(1, 3, 1600))
    misses = widths * random.normal(size=1600) * np.repeat([1, 4], [1300, 300])
    labels = pd.Series(random.normal(100, 30, 1600))
    options = {"risk": {"kind": "absolute_error", "limit": 8}, "target": {"coverage": 0.9}}
    guesses = labels + misses
    certificate = pbprior.evaluate(labels[:1000], guesses[:1000], scores=widths[:1000], **options)
    expected = {
        "coverage": abs(misses) > -certificate.rule.threshold * widths,
        "absolute_error": abs(misses).clip(upper=8),
    }
    assert_watches(pbprior.monitor(certificate, labels, guesses, scores=widths), expected)
    assert "relative widths" in str(pbprior.monitor(certificate, labels, guesses))


def test_sets_and_the_top_k_are_made_from_each_classs_score():
    random = np.random.default_rng(0)
    labels = pd.Series(random.integers(0, 4, 1400))
    scores = random.normal(size=(1400, 4))
    scores[np.arange(1000), labels[:1000]] += 3
    options = {"risk": {"kind": "top_k", "k": 2}, "target": {"coverage": 0.9}}
    certificate = pbprior.evaluate(labels[:800], scores=scores[:800], **options)
    own = pd.Series(scores[np.arange(1400), labels])
    expected = {
        "coverage": own < certificate.rule.threshold,
        "top_k": own < np.sort(scores)[:, -2],
    }
    assert_watches(pbprior.monitor(certificate, labels, scores=scores), expected)
    found = pbprior.monitor(certificate, labels, np.argsort(-scores)[:, :2])
    assert [name_of(claim) for claim, _ in found.unwatched] == ["coverage"]
    assert found.watches[0].losses.tolist() == expected["top_k"].tolist()


def test_costs_and_several_labels():
    test, log = rows(2000, 0.05), drifting()
    risk = {"kind": "cost", "costs": {"no": 1, "yes": 9}}
    certificate = pbprior.evaluate(test.y, test.guess, ["error"], risk=risk)
    costs = (log.y != log.guess) * log.y.map(risk["costs"])
    assert_watches(pbprior.monitor(certificate, log.y, log.guess), {"cost": costs})

    def flags(part, column):
        return np.stack([part[column] == "yes", part.site == "east"], axis=1)

    certificate = pbprior.evaluate(flags(test, "y"), flags(test, "guess"), risk="hamming")
    found = pbprior.monitor(certificate, flags(log, "y"), flags(log, "guess"))
    assert_watches(found, {"hamming": (log.y != log.guess) / 2})


class Twice(pbprior.Risk):
    limit = 2.0

    def loss(self, predictions, labels):
        return 2.0 * (predictions != labels)


def test_a_risk_of_the_users_own_is_watched_only_if_it_is_given():
    test, log = rows(2000, 0.05), drifting()
    certificate = pbprior.evaluate(test.y, test.guess, ["error"], risk=Twice())
    found = pbprior.monitor(certificate, log.y, log.guess, risk=Twice())
    assert_watches(found, {certificate.risk["kind"]: 2 * (log.y != log.guess)})
    with pytest.raises(pbprior.PBPriorError, match=r"No claim can be watched.*name your risk"):
        pbprior.monitor(certificate, log.y, log.guess)


def test_a_group_counts_once_when_the_next_begins():
    test, log = rows(6000, 0.05), drifting()
    wanted = ["recall", "precision"]
    certificate = pbprior.evaluate(test.y, test.guess, wanted, group=test.index // 3)
    log["group"] = np.sort(np.random.default_rng(0).integers(0, 300, len(log)))
    found = pbprior.monitor(certificate, log.y, log.guess, group=log.group)

    log["wrong"] = log.y != log.guess
    ends = log.index.to_series().groupby(log.group).transform("max")
    closed = log[ends < len(log) - 1]
    expected = {"error": closed.wrong.groupby(ends).mean()}
    for c in ("no", "yes"):
        expected[f"recall[{c}]"] = closed.wrong[closed.y == c].groupby(ends).mean()
    for c, claim in zip(("no", "yes"), certificate.claims[-2:], strict=True):
        said, bound = closed.guess == c, 1 - claim["at_least"]
        a, b = ((said & closed.wrong).groupby(ends).mean(), said.groupby(ends).mean())
        expected[f"precision[{c}]"] = (bound + a - bound * b)[b > 0]
    assert_watches(found, {n: x.set_axis(x.index.astype(int)) for n, x in expected.items()})


def test_a_look_at_any_row_agrees_with_every_later_one():
    """Also while the log still lacks a class or a subgroup."""
    test, log = rows(2000, 0.05), drifting()
    certificate = pbprior.evaluate(test.y, test.guess, by=test.site)
    whole = pbprior.monitor(certificate, log.y, log.guess, by=log.site)
    for end in (1, 2, 17, whole.row - 1, whole.row, whole.row + 1):
        found = pbprior.monitor(certificate, log.y[:end], log.guess[:end], by=log.site[:end])
        assert found.row == (whole.row if end >= whole.row else None)
        for watch, later in zip(found.watches, whole.watches, strict=True):
            assert watch.evidence == pytest.approx(later.evidence[later.rows <= end], rel=1e-12)
    assert not pbprior.monitor(certificate, [], []).broken
    without_sites = pbprior.monitor(certificate, log.y, log.guess)
    assert [w.delta for w in without_sites.watches] == [w.delta for w in whole.watches[:3]]


def test_a_claim_that_promises_nothing_gets_no_delta():
    certificate, log = promising(0.05, ["recall"]), stream(np.random.default_rng(0), [0.5] * 50)
    error, first, second = certificate.claims
    found = pbprior.monitor(
        replace(certificate, claims=(error, first | {"at_least": 0}, second)), *log
    )
    assert [watch.delta for watch in found.watches] == pytest.approx([0.025, 0.025])
    assert "it promises nothing: recall[0]" in str(found)


@pytest.mark.slow
def test_at_exactly_the_promise_at_most_delta_of_the_streams_raise_an_alarm():
    found = alarms(promising(0.05, ["error"]), np.full(10_000, 0.05), streams=100, delta=0.2)
    assert np.isfinite(found).mean() <= 0.2


@pytest.mark.slow
@pytest.mark.parametrize("claims", [["error"], ["error", "recall"]])
def test_a_doubled_error_shows_within_900_rows(claims):
    found = alarms(promising(0.05, claims), np.repeat([0.04, 0.1], [20_000, 2000]), streams=60)
    assert 20_000 < np.median(found) <= 20_900


def test_f1_is_watched_through_its_rate_and_an_auc_is_not():
    test, log = rows(2000, 0.05), drifting()
    certificate = pbprior.evaluate(test.y, test.guess, ["f1", "auc"], scores=test.score)
    found = pbprior.monitor(certificate, log.y, log.guess)
    wrong = log.y != log.guess
    expected = {f"f1[{c}]": wrong[(log.y == c) | (log.guess == c)] for c in ("no", "yes")}
    assert_watches(found, {"error": wrong} | expected)
    assert "no mean of a loss of each row: auc[yes]" in str(found)


def test_a_difference_is_watched_with_the_baselines_answers():
    test, log = rows(2000, 0.05), drifting()
    costs = {"no": 1, "yes": 9}
    options = {"baseline": ["no"] * 2000, "risk": {"kind": "cost", "costs": costs}}
    certificate = pbprior.evaluate(test.y, test.guess, ["error"], **options)
    new, old = (log.y != log.guess) * log.y.map(costs), 9 * (log.y == "yes")
    found = pbprior.monitor(certificate, log.y, log.guess, baseline=["no"] * 900)
    assert_watches(found, {"cost": new, "difference": new - old + 9}, lowest=-9)
    assert found.watches[1].row is not None
    assert "baseline=): difference" in str(pbprior.monitor(certificate, log.y, log.guess))


@pytest.mark.parametrize("aim", [{"precision": 0.8}, {"false_alarms": 0.1}])
def test_at_a_stated_prevalence_only_the_rates_within_a_class_are_watched(aim):
    test, log = rows(4000, 0.02), drifting()
    options = {"scores": test.score, "target": {"positive": "yes", **aim}, "prevalence": 0.3}
    certificate = pbprior.evaluate(test.y, **options)
    flagged, is_yes = log.score >= certificate.rule.threshold, log.y == "yes"
    sides = [("recall[yes]", ~flagged[is_yes]), ("false_alarms[yes]", flagged[~is_yes])]
    found = pbprior.monitor(certificate, log.y, scores=log.score)
    assert_watches(found, dict(sides if "precision" in aim else sides[::-1]))
    assert {claim["rate"] for claim, _ in found.unwatched} == {"error", "precision"}
