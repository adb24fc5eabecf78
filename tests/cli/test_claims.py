"""Claims, targets and groups, from `fit` to `predict`."""

import csv
import io
import json
import re
from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import beta
from torch import nn

import pbprior
from pbprior import SplitDataModule
from pbprior.deploy import program

FIT = (
    "fit --config table --data.source t.csv --data.label y --run_dir run --ks [0.5] "
    "--network.hidden [16] --prior.epochs 10 --trainer.max_epochs 1 --posterior.steps 2 "
    "--monte_carlo.max_trials 100 --sgd.learning_rate 0.02 --trainer.logger false"
)


@pytest.fixture(autouse=True)
def no_program(monkeypatch):
    monkeypatch.setattr(program, "serialised", lambda *_: None)  # Slow, and tested elsewhere.


def rare(rows, seed):
    """One row in ten is positive, and the classes overlap."""
    random = np.random.default_rng(seed)
    positive = random.random(rows) < 0.1
    return pd.DataFrame(
        {"x": random.normal(size=rows) + 2 * positive, "y": np.where(positive, "yes", "no")}
    )


@pytest.fixture
def new(tmp_path):
    rare(2000, 0).to_csv(tmp_path / "t.csv", index=False)
    rare(5000, 1).to_csv(tmp_path / "new.csv", index=False)
    return rare(5000, 1)


def shipped(cli, tmp_path, options):
    """The export's certificate, the output of fit, and the predictions for new.csv."""
    outs = []
    for command in (
        f"{FIT} {options}",
        "validate --run_dir run",
        "export --run_dir run --output model",
        "predict --model_dir model --input new.csv",
    ):
        code, out, err = cli(*command.split())
        assert code == 0, err
        outs.append(out)
    answers = np.array([row["prediction"] for row in csv.DictReader(io.StringIO(outs[-1]))])
    return json.loads((tmp_path / "model/certificate.json").read_text()), outs[0], answers


def test_the_headline_and_the_first_screen_are_about_the_network_that_ships(new, cli, tmp_path):
    record, out, answers = shipped(cli, tmp_path, "")
    assert [(c["rate"], c["class"]) for c in record["claims"]] == [
        ("error", None),
        ("recall", "no"),
        ("recall", "yes"),
    ]
    assert record["claims"][2]["at_least"] < (answers[new.y == "yes"] == "yes").mean()
    bound = f"at most {np.ceil(record['bound'] * 1e4) / 100:.2f}%"
    assert bound in out.splitlines()[0]
    assert "Gibbs" not in out.splitlines()[0]
    for folder in ("run", "model"):
        page = (tmp_path / folder / "report.html").read_text(encoding="utf-8")
        first = re.sub("<[^>]*>", "", page.split("<body>")[1].split("The method")[0])
        assert not re.search(r"Gibbs|posterior|\bk\b|bound set", first)
        for part in (
            bound,
            "label column y",
            str(date.today().year),
            "commonest class",
            "Confusion",
        ):
            assert part in first


def test_a_named_prior_with_one_claim_gets_scipys_bound_and_nothing_else_ships(new, cli, tmp_path):
    record = shipped(cli, tmp_path, "--certify prior --claims [error]")[0]
    errors, n = record["measured"]["errors"], record["measured"]["n"]
    assert record["bound"] == pytest.approx(beta.isf(0.05, errors + 1, n - errors), rel=1e-9)
    for options in ("--classifier drawn", "--classifier sgd --unlabelled new.csv"):
        assert "no other can be exported" in cli("export", "--run_dir=run", *options.split())[2]


@pytest.mark.slow
@pytest.mark.parametrize(("named", "exports"), [("drawn", 0), ("gibbs", 2)])
def test_other_classifiers_can_be_named(new, cli, named, exports):
    code, out, _ = cli(*FIT.split(), "--certify", named)
    assert (code, named in out.splitlines()[0].lower()) == (0, True)
    assert cli("verify", "run")[0] == 0
    assert cli("export", "--run_dir=run")[0] == exports


def test_a_promised_recall_holds_on_new_rows(new, cli, tmp_path):
    record, _, answers = shipped(cli, tmp_path, "--target.positive yes --target.recall 0.8")
    recall, alarms = record["claims"][:2]
    assert (answers[new.y == "yes"] == "yes").mean() >= recall["at_least"] == 0.8
    assert (answers[new.y == "no"] == "yes").mean() < alarms["at_most"] < 0.45
    assert (answers != new.y).mean() < record["bound"]
    assert cli("verify", "model", "--min_recall", 0.8)[0] == 0


@pytest.mark.slow
def test_a_promised_recall_among_three_classes_answers_the_positive_or_not(new, cli, tmp_path):
    table = rare(2000, 0)
    table.loc[table.x < -0.5, "y"] = "never"
    table.to_csv(tmp_path / "t.csv", index=False)
    answers = shipped(cli, tmp_path, "--target.positive yes --target.recall 0.8")[2]
    assert set(answers) == {"yes", "not yes"}
    assert (answers[new.y == "yes"] == "yes").mean() >= 0.8


def test_an_abstaining_network_keeps_its_error_on_the_rest(new, cli, tmp_path):
    record, _, answers = shipped(cli, tmp_path, "--target.answered_error 0.06")
    wrong, answered = record["claims"][:2]
    assert (answers != new.y)[answers != ""].mean() < wrong["at_most"] <= 0.06
    assert 1 > (answers != "").mean() > answered["at_least"] > 0.3


def test_an_unprovable_target_keeps_the_run(new, cli, tmp_path):
    code, _, err = cli(*FIT.split(), "--target.positive=yes", "--target.recall=0.999")
    assert (code, "the best that can be proved" in err, "3,688" in err) == (2, True, True)
    assert not (tmp_path / "run").exists(), "no model could prove that, so none was trained"
    untrained = "--target.answered_error=0.012", "--sgd.learning_rate=1e-9"
    assert cli(*FIT.split(), *untrained)[0] == 2
    assert "The target cannot be proved" in cli("verify", "run", "--details", "true")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target.positive maybe --target.recall 0.8", "Give one of no, yes"),
        ("--target.answered_error 0.1 --certify drawn", "conflicts"),
        ("--data.group y", "is the label"),
    ],
)
def test_bad_requests_stop_before_training(new, cli, tmp_path, options, message):
    code, _, err = cli(*FIT.split(), *options.split())
    assert (code, message in err, (tmp_path / "run").exists()) == (2, True, False), err


def test_balanced_weights_come_from_s_k_and_raise_the_recall(new, cli, tmp_path):
    answers = shipped(cli, tmp_path, "--sgd.class_weight balanced")[2]
    assert (answers[new.y == "yes"] == "yes").mean() > 0.7
    assert cli("audit", "--config", "run/config.yaml", "--data.limit=300")[0] == 0


def patients(count, seed):
    """Four columns give a patient away, and say nothing else. One is right 84% of the time."""
    random = np.random.default_rng(seed)
    sick, marks = random.integers(0, 2, count), random.normal(size=(count, 4))
    sign = random.normal(size=count) + 2 * sick
    rows = np.repeat(np.arange(count), random.integers(2, 20, count))
    table = pd.DataFrame(
        marks[rows] + 0.01 * random.normal(size=(len(rows), 4)), columns=list("abcd")
    )
    return table.assign(sign=sign[rows], patient=[f"p{row}" for row in rows], y=sick[rows])


@pytest.mark.slow
def test_groups_get_a_true_and_useful_bound_where_rows_give_them_away(cli, tmp_path):
    patients(300, 0).to_csv(tmp_path / "t.csv", index=False)
    (new := patients(1000, 1)).to_csv(tmp_path / "new.csv", index=False)
    record, _, answers = shipped(
        cli, tmp_path, "--data.group patient --certify prior --claims [error]"
    )
    assert (record["m"], record["measured"]["n"], record["warnings"]) == (270, 135, [])
    assert (answers != new.y.astype(str)).groupby(new.patient).mean().mean() < record["bound"] < 0.4
    assert "patient" not in (tmp_path / "model/preprocessing.json").read_text()
    assert cli("audit", "--config", "run/config.yaml")[0] == 0


@pytest.mark.slow
def test_groups_refuse_the_mirrored_order_and_unlabelled_inputs(cli, tmp_path):
    patients(100, 0).to_csv(tmp_path / "t.csv", index=False)
    patients(100, 1).to_csv(tmp_path / "new.csv", index=False)
    fit = [*FIT.split(), "--data.group=patient"]
    code, _, err = cli(*fit, "--prior.order=mirrored")
    assert (code, (tmp_path / "run").exists()) == (2, False), err
    assert "With groups, a mirrored order" in err
    assert cli(*fit)[0] == 0
    ledger = json.loads((tmp_path / "run/certificate.json").read_text())["deployable"]["ledger"]
    assert [entry["delta"] for entry in ledger] == pytest.approx([0.025, 0.025])
    export = "export --run_dir run --classifier sgd --unlabelled new.csv --output model"
    code, _, err = cli(*export.split())
    assert (code, (tmp_path / "model").exists()) == (2, False), err
    assert "This run has groups" in err


@pytest.mark.parametrize("limit", [None, 40])
def test_no_group_falls_on_both_sides_or_counts_twice(limit):
    groups = np.random.default_rng(0).integers(0, 60, 500)
    data = SplitDataModule.from_dataset((groups[:, None], groups % 2), limit=limit, group=groups)
    prior, bound, held = (
        part(0.5).inputs(torch.arange(len(part(0.5)))).flatten().tolist()
        for part in (data.prior_set, data.bound_set, data.held_out)
    )
    assert len(set(prior)) == len(bound) == len(set(bound)) == data.m // 2 == (limit or 60) // 2
    assert set(held) == set(bound) - set(prior)
    assert len(held) == np.isin(groups, bound).sum()
    assert len(set(zip(held, data.held_out_groups(0.5), strict=True))) == len(bound)


def test_groups_reach_python_and_arrays(cli, tmp_path):
    config = {
        "prior": {"epochs": 2, "min_steps": 0},
        "posterior": {"steps": 3, "batch_size": 20},
        "monte_carlo": {"max_trials": 100},
        "trainer": {"max_epochs": 1, "accelerator": "cpu"},
    }
    x, y, who = torch.randn(200, 4), torch.arange(200) % 2, np.arange(200) // 4
    found = pbprior.certify(
        lambda: nn.Linear(4, 2), (x, y), group=who, config=config, progress=False
    )
    assert (found.m, found.best.n) == (50, 25)
    np.savez(tmp_path / "a.npz", x=x, y=y, who=who)
    assert SplitDataModule("a.npz", group="who", standardise=True).m == 40
