"""Each risk of `evaluate`, against losses that are worked out by hand."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import beta, binom

import pbprior
from pbprior import PBPriorError
from pbprior.metrics import RiskBound
from tests.bounds.test_exact import tail

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=400) * 50
MISSES = np.tile([0, 1, -2, 0, 0, 1, 0, 100], 50)
CLASSES, ANSWERS = np.tile([0, 1, 2, 2], 100), np.tile([0, 1, 2, 2, 0, 2, 2, 0], 50)
FLAGS = RANDOM.integers(2, size=(400, 4))
FLIPS = np.tile([[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0], [1, 1, 0, 1]], (100, 1))
SCORES = np.tile([[3.0, 2, 1], [1, 1, 1], [1, 1, 1], [0, 1, 2]], (100, 1))
COSTS = [[0, 1, 1], [1, 0, 2], [8, 1, 0]]
# A risk, labels, predictions, the limit, and how often each loss occurs.
CASES = {
    "absolute_error": (
        {"limit": 4},
        VALUES.round(),
        VALUES.round() + MISSES,
        4,
        {0: 200, 1: 100, 2: 50, 4: 50},
    ),
    "outside_tolerance": (
        {"tolerance": 1},
        VALUES.round(),
        VALUES.round() + MISSES,
        1,
        {0: 300, 1: 100},
    ),
    "cost": ({"costs": COSTS}, CLASSES, ANSWERS, 8, {0: 300, 2: 50, 8: 50}),
    "hamming": ({}, FLAGS, FLAGS ^ FLIPS, 1, {0: 200, 0.25: 100, 0.75: 100}),
    "top_k": (
        {"k": 2},
        CLASSES,
        np.tile([[0, 1], [0, 1], [0, 1], [2, 1]], (100, 1)),
        1,
        {0: 300, 1: 100},
    ),
}


class Undershoot(pbprior.Risk):
    labels, limit = "number", 4.0

    def loss(self, predictions, labels):
        return (labels - predictions).clip(0, self.limit)


class Unbounded(Undershoot):
    def loss(self, predictions, labels):
        return abs(labels - predictions)


class Choosing(Undershoot):
    def predict(self, outputs):
        return outputs[:, 0] + 1


class Normalised(Undershoot):
    def loss(self, predictions, labels):
        return abs(labels) / abs(labels).max()


@pytest.mark.parametrize("kind", CASES)
def test_each_risk_gets_the_bound_for_its_losses_in_evaluate_and_as_a_metric(kind):
    options, labels, predictions, limit, losses = CASES[kind]
    risk = {"kind": kind, **options}
    certificate = pbprior.evaluate(labels, predictions, ["error"], risk=risk)
    (claim,) = certificate.claims
    assert (claim["rate"], claim["limit"], claim["n"], claim["where"]) == (kind, limit, 400, None)
    assert certificate.bound == claim["at_most"]
    if kind in ("outside_tolerance", "top_k"):
        assert claim["at_most"] == pytest.approx(beta.ppf(0.95, 101, 300))
    else:
        shares = {loss / limit: count for loss, count in losses.items()}
        assert tail(shares, certificate.bound / limit) == pytest.approx(0.05)
    assert pbprior.Certificate.from_json(certificate.to_json()).claims == certificate.claims
    metric = RiskBound(risk=risk)
    for part in (slice(150), slice(150, None)):
        metric.update(torch.tensor(predictions[part]), torch.tensor(labels[part]))
    assert float(metric.compute()) == pytest.approx(claim["at_most"])


def test_of_equal_scores_the_earlier_class_ranks_first():
    found = pbprior.evaluate(CLASSES, scores=SCORES, risk={"kind": "top_k", "k": 2})
    assert found.assessment.tallies["risk"].events == 100


@pytest.mark.parametrize(
    "costs",
    [
        {"a": {"b": 1}, "b": {"a": 5}},
        {"a": 1, "b": 5},
        [[0, 1], [5, 0]],
        pd.DataFrame([[0, 5], [1, 0]], ["b", "a"], ["b", "a"]),
    ],
)
def test_costs_are_by_label_and_then_by_answer(costs):
    labels, answers = list("ab" * 50), list("aa" * 10 + "bb" * 20 + "ab" * 20)
    found = pbprior.evaluate(labels, answers, risk={"kind": "cost", "costs": costs})
    assert found.assessment.summary["mean"] * 5 == pytest.approx((10 * 5 + 20) / 100)


def test_an_answer_that_no_label_shows_costs_the_largest_declared_amount():
    costs = {"ok": {"fraud": 1, "block": 500}, "fraud": {"ok": np.float32(5), "block": "5e2"}}
    labels, answers = ["ok", "fraud"] * 50, ["ok", "fraud"] * 47 + ["block"] * 6
    found = pbprior.evaluate(labels, answers, risk={"kind": "cost", "costs": costs})
    assert (found.risk["limit"], found.assessment.summary["mean"]) == (500, 0.06)
    assert pbprior.Certificate.from_json(found.to_json()).claims[0]["at_most"] > 30


@pytest.mark.parametrize("widths", [None, np.tile([2, 1], 200)])
def test_an_interval_verifies_and_prints_its_rule(widths):
    given = {"risk": {"kind": "absolute_error", "limit": np.int64(4)}, "target": {"coverage": 0.8}}
    found = pbprior.evaluate(0 * MISSES, MISSES, scores=widths, **given)
    assert pbprior.Certificate.from_json(found.to_json()).rule == found.rule
    assert ("± 1 × the example's relative" in repr(found)) == (widths is not None)


def test_a_metric_counts_the_highest_score_and_refuses_what_would_flatter():
    by_scores, by_answers = (RiskBound(risk={"kind": "cost", "costs": COSTS}) for _ in "ab")
    by_scores.update(torch.eye(3)[ANSWERS] / 100, torch.tensor(CLASSES))
    by_answers.update(torch.tensor(ANSWERS), torch.tensor(CLASSES))
    assert by_scores.compute() == by_answers.compute()
    with pytest.raises(PBPriorError, match="NaN"):
        RiskBound(risk=Undershoot()).update(torch.zeros(2), torch.tensor([0, np.nan]))
    with pytest.raises(PBPriorError, match="top k classes"):
        RiskBound(risk={"kind": "top_k", "k": 2}).update(torch.ones(5, 8).long(), torch.ones(5))


def test_a_prediction_that_is_not_finite_has_the_largest_loss_and_covers_nothing():
    predictions = np.where(np.arange(400) < 10, np.nan, VALUES)
    found = pbprior.evaluate(VALUES, predictions, risk=Undershoot(), target={"coverage": 0.9})
    assert (
        found.assessment.tallies["risk"].events
        == found.assessment.tallies["uncovered"].events
        == 10
    )
    assert "test_evaluate.Undershoot, which is code from outside" in repr(found)


def test_a_missing_limit_comes_from_rows_that_are_not_counted():
    found = pbprior.evaluate(VALUES, VALUES, risk="absolute_error")
    assert (found.m, found.claims[0]["n"], found.data["set_aside"]) == (360, 360, 40)
    moves = []
    for row in range(0, 400, 8):
        labels = np.where(np.arange(400) == row, VALUES.max() + 2 * np.ptp(VALUES), VALUES)
        changed = pbprior.evaluate(labels, VALUES, risk="absolute_error")
        moves.append(changed.risk["limit"] != found.risk["limit"])
        assert moves[-1] != (changed.assessment.tallies["risk"].events > 0)
    assert 0 < sum(moves) < 15


def test_the_interval_is_the_narrowest_that_the_binomial_tail_allows_in_every_subgroup():
    misses, by = np.r_[np.arange(300.0), 2 * np.arange(100.0)], ["a"] * 300 + ["b"] * 100
    given = {"risk": {"kind": "absolute_error", "limit": 50}, "target": {"coverage": 0.9}}
    alone = pbprior.evaluate(misses[:300], np.zeros(300), **given)
    allowed = 299 - round(alone.rule.half_width)
    assert binom.cdf(allowed, 300, 0.1) <= 0.025 < binom.cdf(allowed + 1, 300, 0.1)
    found = pbprior.evaluate(misses, np.zeros(400), by=pd.Series(by, name="kind"), **given)
    allowed = 299 - round(found.rule.half_width)
    assert binom.cdf(allowed, 300, 0.1) <= 0.05 / 8 < binom.cdf(allowed + 1, 300, 0.1)
    covered = [c for c in found.claims if c["rate"] == "coverage"]
    assert [(c["where"], c["n"], c["at_least"]) for c in covered] == [
        (None, 400, 0.9),
        ({"kind": "a"}, 300, 0.9),
        ({"kind": "b"}, 100, 0.9),
    ]
    assert 0.0499 < sum(claim["delta"] for claim in found.claims) <= 0.05


def test_a_subgroup_too_small_for_the_target_is_named():
    by = ["rare"] * 5 + ["usual"] * 395
    with pytest.raises(PBPriorError, match="5 held-out examples where subgroup is rare"):
        pbprior.evaluate(
            VALUES, VALUES + MISSES, risk=Undershoot(), by=by, target={"coverage": 0.5}
        )


def test_a_recall_holds_in_every_subgroup():
    labels, by = np.tile([0, 1], 1000), np.repeat(["x", "y"], 1000)
    scores = RANDOM.normal(size=2000) + labels * np.where(by == "x", 3, 1)
    found = pbprior.evaluate(labels, scores=scores, by=by, target={"positive": 1, "recall": 0.8})
    missed = int(((scores < found.rule.threshold) & (labels == 1) & (by == "y")).sum())
    assert binom.cdf(missed, 500, 0.2) <= 0.05 / 8 < binom.cdf(missed + 1, 500, 0.2)


def test_the_command_reads_a_file_with_no_torch_and_the_gate_takes_the_labels_units(cli, tmp_path):
    table = {
        "cost": VALUES.round(),
        "guess": VALUES.round() + MISSES,
        "site": ["<i>", "=B", "", "=B"] * 100,
    }
    pd.DataFrame(table).to_csv("t.csv", sep=";", decimal=",", index=False)
    args = "evaluate --input t.csv --label cost --prediction guess --risk.kind absolute_error "
    args += "--risk.limit 4 --risk.unit $ --by site --target.coverage 0.6 --output out"
    code = f"import sys; from pbprior.__main__ import main; main({args.split()}); "
    code += "assert 'torch' not in sys.modules"
    out = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout
    assert "counting misses above $4 as $4" in out
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    claims = json.loads((tmp_path / "out/certificate.json").read_text())["claims"]
    overall, *parts = (c["at_most"] for c in claims if c["rate"] == "absolute_error")
    for flag, value in (("max_error", overall), ("max_subgroup_error", max(parts))):
        assert cli("verify", "out", f"--{flag}", value + 0.01)[0] == 0
        assert cli("verify", "out", f"--{flag}", value - 0.01)[0] == 2
    assert [cli("verify", "out", "--min_coverage", c)[0] for c in (0.6, 0.61)] == [0, 2]
    assert cli("verify", "out", "--risk.kind", "error")[0] == 2


def test_lists_of_columns_serve_for_several_labels_and_for_sets(cli):
    columns = dict(zip("abcdABCD", np.c_[FLAGS, FLAGS ^ FLIPS].T, strict=True))
    columns = {f"{name}{name.isupper():d}": column for name, column in columns.items()}
    scores = RANDOM.random((400, 3)) + np.eye(3)[CLASSES] / 2
    named = {
        "y": np.array(list("pqr"))[CLASSES],
        "r": scores[:, 2],
        "p": scores[:, 0],
        "q": scores[:, 1],
    }
    pd.DataFrame(columns | named).to_csv("t.csv", index=False)
    given = "--label", "[a0, b0, c0, d0]", "--prediction", "[A1, B1, C1, D1]"
    cli("evaluate", "--input", "t.csv", *given, "--risk.kind", "hamming", "--output", "out")
    assert "its share of wrong labels is 25.00%" in cli("verify", "out", "--details", "true")[1]
    _, out, _ = cli(
        "evaluate",
        "--input",
        "t.csv",
        "--label",
        "y",
        "--score",
        "[r, p, q]",
        "--target.coverage",
        0.9,
    )
    direct = pbprior.evaluate(CLASSES, scores=scores, target={"coverage": 0.9})
    assert f"at least {direct.rule.threshold!r}" in out
    assert f"hold {(scores >= direct.rule.threshold).sum(1).mean():.2f} classes" in direct.details()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"risk": {"kind": "absolute_error", "limit": 0}}, "risk.limit is 0"),
        ({"risk": {"kind": "error", "limit": 5}}, "risk.limit would go unused"),
        ({"risk": "mse"}, "Give one of .*absolute_error"),
        ({"risk": "outside_tolerance"}, "risk.tolerance is None"),
        ({"risk": None, "predictions": VALUES + 1}, "For a regression, give --risk.kind"),
        ({"risk": Unbounded()}, "left its range"),
        ({"risk": Normalised()}, "depends on other examples"),
        ({"labels": [*VALUES[1:], "cheap"]}, "the text 'cheap' in example \\[399\\]"),
        ({"labels": [*VALUES[1:], np.inf]}, "not finite"),
        ({"labels": [*VALUES[1:], None]}, "missing"),
        ({"risk": {"kind": "absolute_error", "limit": "5"}}, "Give a number"),
        ({"risk": Choosing()}, "has its own predict"),
        ({"labels": [[0], [0, 1]] * 200, "risk": "hamming"}, "differ in length"),
        ({"by": np.arange(400)}, "identifiers"),
        ({"by": ["a"] * 3}, "3 values for 400 rows"),
        ({"target": {"answered_error": 0.1}}, "conflicts with risk.kind"),
        (
            {
                "labels": CLASSES,
                "predictions": ANSWERS,
                "risk": {"kind": "cost", "costs": {0: 1, 1: 2}},
            },
            "misses the class 2",
        ),
        (
            {"labels": CLASSES, "predictions": ANSWERS, "risk": {"kind": "top_k", "k": 2}},
            "have 1 columns",
        ),
        ({"labels": FLAGS, "predictions": FLAGS / 2, "risk": "hamming"}, "is 0.5"),
        ({"labels": FLAGS, "predictions": FLAGS, "risk": None}, "risk.kind hamming"),
    ],
)
def test_bad_input_is_named(changes, message):
    given = {"labels": VALUES, "predictions": VALUES, "risk": Undershoot()}
    with pytest.raises(PBPriorError, match=message):
        pbprior.evaluate(**given | changes)
