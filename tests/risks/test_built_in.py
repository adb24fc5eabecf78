"""A built-in risk is one class in pbprior/bounds/risks/, and nothing else has to know of it."""

import json

import numpy as np
import pandas as pd
import pytest

import pbprior
from pbprior.bounds.risks import RISKS, stored_risk

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LABELS = np.random.default_rng(0).normal(size=400).round(3)
KIND = {"class_path": "too_low", "init_args": {"slack": 0.5}}


@pytest.fixture(autouse=True)
def too_low(monkeypatch):
    built_in = RISKS.built_in  # The search is over before the class exists.

    class TooLow(pbprior.Risk):
        __module__ = "pbprior.bounds.risks.too_low"
        name = "too_low"
        labels = "number"
        binary = True
        is_share = True
        title = "share too low"
        words = "is over {slack} too low on at most {value} of new examples"
        amounts = ("slack",)

        def __init__(self, slack=1.0):
            self.slack = slack

        def loss(self, predictions, labels):
            return labels - predictions > self.slack

    monkeypatch.setitem(built_in, "too_low", TooLow)


def test_a_new_risk_is_planned_evaluated_worded_and_verified(cli):
    guesses = LABELS - 0.75 * (np.arange(400) < 40)
    pd.DataFrame({"y": LABELS, "guess": guesses}).to_csv("t.csv", index=False)
    evaluate = "evaluate --input t.csv --label y --prediction guess --output out --risk.unit kg"
    code, out, err = cli(*evaluate.split(), "--risk.kind", json.dumps(KIND))
    assert code == 0, err
    assert "its share too low is 10.00%" in cli("verify", "out", "--details", "true")[1]
    assert "is over 0.5 kg too low on at most 12.82% of new examples" in out
    assert cli("verify", "out", "--risk.kind", "too_low")[0] == 0
    plan = "plan", "--error", 0.1, "--bound", 0.5
    assert cli(*plan, "--risk.kind", "too_low") == cli(*plan)
    assert "Give one of" in cli(*plan, "--risk.kind", "too_high")[2]


@pytest.mark.parametrize(
    "change",
    [
        {"limit": 2.0},
        {"binary": False},
        {"labels": "class"},
        {"parameters": {}},
        {"parameters": {"slack": 0.5, "other": 1}},
        {"kind": "too_high"},
    ],
)
def test_stored_facts_that_the_risk_could_not_have_are_refused(change):
    facts = pbprior.evaluate(LABELS, LABELS, risk=KIND).risk
    assert stored_risk(facts, ()).slack == 0.5
    with pytest.raises(pbprior.PBPriorError, match=r"not pbprior's|malformed"):
        stored_risk(facts | change, ())
