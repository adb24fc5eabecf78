"""F1, AUC, a stated prevalence, the targets about a class, a baseline and a family."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta, binom

import pbprior
from pbprior import Certificate, PBPriorError
from pbprior.__main__ import main
from tests.bounds.test_exact import tail

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# Of 100 positives 80 are found, and of 300 negatives 30 are flagged.
LABELS = np.repeat(["yes", "yes", "no", "no"], [80, 20, 30, 270])
ANSWERS = np.repeat(["yes", "no", "yes", "no"], [80, 20, 30, 270])
SCORES = np.r_[np.arange(100.0) + 240, np.arange(300.0)]


def evaluated(*args, **options):
    """Its claims about all examples, once `verify` has redone them."""
    certificate = pbprior.evaluate(*args, **options)
    assert Certificate.from_json(certificate.to_json()).claims == certificate.claims
    assert math.fsum(claim["delta"] for claim in certificate.claims) <= certificate.delta
    return certificate, {(c["rate"], c["class"]): c for c in certificate.claims if not c["where"]}


def test_f1_follows_from_the_share_of_hits_among_the_flagged_or_positive():
    _, claims = evaluated(LABELS, ANSWERS, ["f1"], 0.04)
    share = beta.ppf(0.01, 80, 51)
    assert claims["f1", "yes"]["at_least"] == pytest.approx(2 * share / (1 + share))


@pytest.mark.parametrize("positive", [None, "yes", "no"])
def test_an_auc_has_one_trial_for_each_of_the_rarer_class_and_a_tie_counts_half(positive):
    scores = np.r_[np.repeat([1.0, 0.0, -1.0], [85, 10, 5]), np.zeros(300)]
    scores = -scores if positive == "no" else scores
    target = {"positive": positive}
    _, claims = evaluated(LABELS, ANSWERS, ["auc"], 0.1, scores=scores, target=target)
    claim = claims["auc", positive or "yes"]
    assert claim["n"] == 100
    assert tail({0: 85, 0.5: 10, 1: 5}, 1 - claim["at_least"]) == pytest.approx(0.05)


def test_a_group_gives_an_auc_one_row_and_sorted_scores_do_not_bias_it():
    group = np.arange(400) // 4
    _, claims = evaluated(LABELS, ANSWERS, ["auc"], scores=SCORES, group=group)
    assert claims["auc", "yes"]["n"] == 25
    # In the file's order, each positive would beat its own block.
    scores = np.r_[3 * np.arange(100.0) + 2.5, np.arange(300.0)]
    _, claims = evaluated(LABELS, ANSWERS, ["auc"], scores=scores)
    assert 0.35 < claims["auc", "yes"]["at_least"] < 0.5


@pytest.mark.parametrize("wanted", [["recall", "precision"], ["error"]])
def test_a_precision_at_a_prevalence_follows_from_both_sides_at_no_further_delta(wanted):
    certificate, claims = evaluated(LABELS, ANSWERS, wanted, 0.04, prevalence=0.01)
    hits, alarms = 0.01 * beta.ppf(0.01, 80, 21), 0.99 * beta.isf(0.01, 31, 270)
    (claim,) = (claim for claim in claims.values() if claim["rate"] == "precision")
    assert (claim["class"], claim["prevalence"], claim["delta"]) == ("yes", 0.01, 0)
    assert claim["at_least"] == pytest.approx(hits / (hits + alarms))
    assert "where 1% of the examples are of that class" in str(certificate)


def test_among_three_classes_a_prevalence_rests_on_the_false_alarms_of_all_the_rest():
    labels = np.where(np.arange(400) >= 350, "maybe", LABELS)
    _, claims = evaluated(labels, ANSWERS, None, 0.08, prevalence=0.5, target={"positive": "yes"})
    hits, alarms = beta.ppf(0.01, 80, 21), beta.isf(0.01, 31, 270)
    assert claims["precision", "yes"]["at_least"] == pytest.approx(hits / (hits + alarms))


def test_the_threshold_for_false_alarms_is_the_lowest_that_the_binomial_tail_allows():
    target = {"positive": "yes", "false_alarms": 0.1}
    certificate, claims = evaluated(LABELS, scores=SCORES, target=target, delta=0.04)
    flagged = SCORES.astype(np.float32) >= np.float32(certificate.rule.threshold)
    alarms, found = flagged[100:].sum(), flagged[:100].sum()
    assert binom.cdf(alarms, 300, 0.1) <= 0.02 < binom.cdf(alarms + 1, 300, 0.1)
    assert claims["false_alarms", "yes"]["at_most"] == 0.1
    assert claims["recall", "yes"]["at_least"] == pytest.approx(beta.ppf(0.01, found, 101 - found))
    assert "flags at most 10.00%" in str(certificate)


@pytest.mark.parametrize("group", [None, np.arange(400) // 2])
def test_false_alarms_are_held_in_every_subgroup(group):
    target, by = {"positive": "yes", "false_alarms": 0.2}, np.arange(400) // 200
    certificate, _ = evaluated(LABELS, scores=SCORES, target=target, by=by, group=group)
    assert [c["at_most"] for c in certificate.claims if c["rate"] == "false_alarms"] == [0.2] * 3
    assert (SCORES[200:] >= certificate.rule.threshold).mean() < 0.2


def test_a_target_precision_pays_for_its_grid():
    target = {"positive": "yes", "precision": 0.6}
    certificate, claims = evaluated(LABELS, scores=SCORES, target=target)
    rule, tally = certificate.rule, certificate.assessment.tallies["imprecise 1"]
    proved = beta.ppf(0.025 / rule.grid_size, tally.n - tally.events, tally.events + 1)
    assert rule.grid_size > 30
    assert 0.6 <= claims["precision", "yes"]["at_least"] == pytest.approx(proved)


@pytest.mark.parametrize(
    ("target", "words"),
    [({"precision": 0.999}, "a precision of"), ({"false_alarms": 0.001}, "of false alarms")],
)
def test_a_target_out_of_reach_says_what_can_be_proved(target, words):
    with pytest.raises(PBPriorError, match=f"cannot be proved.*{words}"):
        pbprior.evaluate(LABELS, scores=SCORES, target={"positive": "yes", **target})


def test_a_baseline_is_compared_row_by_row_in_each_subgroup():
    old = ANSWERS.copy()
    old[:40], old[80:85] = "no", "yes"  # 40 more errors and 5 fewer, all in the first subgroup.
    by = np.arange(400) // 200
    certificate, _ = evaluated(LABELS, ANSWERS, ["error"], 0.08, baseline=old, by=by)
    whole, first, second = (c["at_most"] for c in certificate.claims if c["rate"] == "difference")
    assert tail({0: 40, 0.5: 355, 1: 5}, (1 + whole) / 2) == pytest.approx(0.02)
    assert tail({0: 40, 0.5: 155, 1: 5}, (1 + first) / 2) == pytest.approx(0.01)
    assert second == pytest.approx(1 - 0.01 ** (1 / 200))
    gain = math.floor(-1e4 * whole) / 100
    assert f"better than the baseline by at least {gain:.2f} percentage points" in str(certificate)


def test_a_difference_is_in_the_labels_units_and_a_series_is_paired_by_its_index():
    labels = pd.Series(np.random.default_rng(0).permutation(200) * 8.0, np.arange(200) + 7)
    risk = {"kind": "absolute_error", "limit": 16, "unit": "$"}
    certificate, claims = evaluated(labels, labels + 6, risk=risk, baseline=labels[::-1] - 2)
    at_most = claims["difference", None]["at_most"]
    assert at_most == pytest.approx(4 + 12 * (1 - 0.025 ** (1 / 200)))
    assert "worse than the baseline by at most $4.22 in its absolute error" in str(certificate)


@pytest.mark.parametrize("digits", [1, 120, 400, 4000])
def test_a_family_divides_delta_however_large_it_is(digits):
    labels = np.arange(20_000) % 2
    certificate, _ = evaluated(labels, labels, ["error"], family_size=10**digits)
    nats = digits * math.log(10) - math.log(0.05)
    assert certificate.bound == pytest.approx(-math.expm1(-nats / 20_000))
    assert "from a family of" in str(certificate)
    forged = json.loads(certificate.to_json()) | {"family_size": 10 ** (digits + 1)}
    with pytest.raises(PBPriorError, match="the evidence gives"):
        Certificate.from_json(json.dumps(forged))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"claims": ["auc"]}, "An AUC needs scores"),
        ({"claims": ["auc"], "scores": SCORES, "predictions": None}, "claimed beside the AUC"),
        ({"prevalence": 0.1, "labels": np.arange(400) % 3, "predictions": [0] * 400}, "Name it"),
        ({"prevalence": 5}, "prevalence is 5"),
        ({"claims": ["f1"], "risk": "absolute_error"}, "f1 needs answers of one class"),
        ({"claims": ["f1"], "scores": SCORES, "target": {"answered_error": 0.3}}, "f1 conflicts"),
        ({"target": {"precision": 0.8}, "scores": SCORES}, "go together"),
        ({"target": {"positive": "yes"}}, "only names the class"),
        ({"baseline": ANSWERS[:9]}, "In the baseline: There are 400 labels and 9"),
        ({"baseline": [None, *ANSWERS[1:]]}, "In the baseline: 1 predictions are missing"),
        ({"baseline": ANSWERS, "scores": SCORES, "target": {"answered_error": 0.3}}, "new rule"),
        ({"family_size": 0}, "whole number from 1"),
        ({"family_size": 2.5}, "whole number from 1"),
    ],
)
def test_bad_input_names_its_cause(options, cause):
    with pytest.raises(PBPriorError, match=cause):
        pbprior.evaluate(**{"labels": LABELS, "predictions": ANSWERS} | options)


@pytest.mark.slow
def test_the_command_draws_both_curves_and_its_claims_reach_the_gate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame({"y": LABELS, "new": ANSWERS, "old": "no", "s": SCORES})
    table.to_csv("test.csv", index=False)
    command = (
        "evaluate --input test.csv --label y --prediction new --baseline old --score s "
        "--claims [f1,auc] --prevalence 0.02 --family_size 3 --independent true --output review"
    )
    assert main(command.split()) == 0
    page = (tmp_path / "review" / "report.html").read_text()
    assert 'alt="The ROC curve"' in page
    assert 'alt="The precision-recall curve"' in page
    for requirement, status in (("difference<=0", 0), ("auc>=0.8", 0), ("f1[yes]>=0.8", 2)):
        assert main(["verify", "review", "--require", requirement]) == status


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--prevalence 0.1 --target.false_alarms 0.2 --target.positive a",
        "--data.group site --target.precision 0.6 --target.positive a",
        "--certify drawn --posterior.steps 5 --monte_carlo.max_trials 2000 --prevalence 0.1",
        "--risk.kind cost --risk.costs [[0,1],[3,0]] --target.positive a",
    ],
)
def test_a_runs_claims_survive_validate_and_onnx(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(1200, 2)).round(5), columns=["u", "v"])
    table["y"] = np.where(table.u + 0.4 * random.normal(size=1200) > 0.3, "a", "b")
    if "site" in options:
        table["site"] = random.integers(0, 600, 1200)
    table.to_csv("table.csv", index=False)
    for command in (
        "fit --config table --data.source table.csv --data.label y --prior.epochs 3 "
        f"--network.hidden [8] --claims [f1,auc] --run_dir run {options}",
        "validate --run_dir run",
        "export --run_dir run --format onnx --output model",
        "verify model",
    ):
        assert main(command.split()) == 0
    export = Certificate.from_json((tmp_path / "model" / "certificate.json").read_text())
    before, after = export.unconverted.claims, export.claims
    assert [(c["rate"], c["class"], c.get("prevalence")) for c in after] == [
        (c["rate"], c["class"], c.get("prevalence")) for c in before
    ]
    (auc,) = (claim for claim in after if claim["rate"] == "auc")
    assert auc["class"] == ("b" if "drawn" in options else "a")
    assert 0.7 < auc["at_least"] < 0.97
