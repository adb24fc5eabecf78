"""`pbprior monitor` on files, on stored certificates, and on bad input."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pbprior
from tests.monitoring.conftest import drifting, rows
from tests.risks.conftest import QUICK, houses, others
from tests.support import with_stored
from tests.verification.conftest import RELEASED

MONITOR = ("monitor", "review", "--input", "log.csv", "--label", "y", "--prediction", "guess")


@pytest.fixture
def review(tmp_path):
    test = rows(2000, 0.05)
    drifting().to_csv(tmp_path / "log.csv", index=False)
    return with_stored(pbprior.evaluate(test.y, test.guess, by=test.site), tmp_path / "review")


def test_a_broken_promise_is_named_with_its_row_and_is_no_error(review, cli):
    log = drifting()
    found = pbprior.monitor(review, log.y, log.guess, by=log.site)
    code, out, err = cli(*MONITOR)
    assert (code, err, "Watched 9 of 9 claims" in out) == (2, "", True)
    assert f"broken at row {found.row} (line {found.row + 1}): {found.claim['rate']}" in out


def test_silence_is_not_called_a_proof_and_what_is_not_watched_is_said(review, cli):
    drifting()[:400].drop(columns="site").to_csv("log.csv", sep=";", index=False)
    code, out, _ = cli(*MONITOR)
    assert (code, "does not prove" in out, "broken" in out) == (0, True, False)
    assert "no column of subgroups (--by, by=): error where site=east" in out


@pytest.mark.parametrize("count", [0, 1])
def test_a_log_may_be_very_short(review, cli, count):
    drifting()[:count].to_csv("log.csv", index=False)
    code, out, _ = cli(*MONITOR)
    assert (code, "No alarm" in out) == (0, True)


@pytest.mark.slow
def test_the_picture_is_replaced_at_each_look_and_shows_names_as_text(cli, tmp_path):
    test, log = rows(500, 0.05, classes=["$a^$", "_b"]), drifting(classes=["$a^$", "_b"])
    certificate = pbprior.evaluate(test.y, test.guess, output=tmp_path / "review")
    log.to_csv("log.csv", index=False)
    (tmp_path / "seen.svg").write_text("the last look")
    assert cli(*MONITOR, "--output", "seen.svg")[0] == 2
    assert "recall[$a^$]" in (tmp_path / "seen.svg").read_text()
    pbprior.monitor(certificate, [], [], output="empty.png")
    assert (tmp_path / "empty.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": "maybe"}, "", "other classes than the certificate: 'maybe', first in row 2"),
        ({"y": "Yes"}, "", "'Yes' in the log, and 'yes' in the certificate"),
        ({"y": ""}, "", "label is missing in row 2"),
        ({"guess": 0.3}, "", "other classes than the certificate's"),
        ({"site": "EAST"}, "", "Spell both alike"),
        ({}, "--delta 1", r"number in \(0, 1\)"),
        ({}, "--by region", "region, which is missing"),
        ({}, "--group confidence", "about single rows"),
        ({}, "--score score", "no threshold on given scores"),
        ({}, "--risk.kind error", "only if that is your own"),
        ({}, "--output log.csv", "is no picture"),
    ],
)
def test_bad_input_names_its_cause(review, cli, change, options, message):
    drifting().assign(**change).to_csv("log.csv", index=False)
    code, out, err = cli(*MONITOR, *options.split())
    assert (code, out, err[:7]) == (2, "", "error: ")
    assert re.search(message, err)


def test_bad_input_from_python(review):
    log = drifting()
    grouped = pbprior.evaluate(log.y, log.guess, group=log.index // 3)
    for message, call in {
        "another length": lambda: pbprior.monitor(review, log.y, log.guess[:5].tolist()),
        "predictions are missing": lambda: pbprior.monitor(review, log.y),
        "no certificate": lambda: pbprior.monitor({}, log.y, log.guess),
        "folder of a run": lambda: pbprior.monitor(review, log.y, inputs=log),
        "about groups": lambda: pbprior.monitor(grouped, log.y, log.guess),
        r"returns in example \[30\]": lambda: pbprior.monitor(
            grouped, log.y, log.guess, group=log.index % 30
        ),
    }.items():
        with pytest.raises(pbprior.PBPriorError, match=message):
            call()


def test_gaps_strays_and_new_subgroups_are_counted_as_evaluate_counts_them():
    test = rows(2000, 0.05, classes=[0, 1]).replace({"west": None})
    certificate = pbprior.evaluate(test.y, test.guess, ["error"], by=test.site)
    labels, guesses = [True, False, True, True], [1.0, np.nan, 7, 1]
    with pytest.warns(UserWarning, match="count as errors|count only overall"):
        found = pbprior.monitor(certificate, labels, guesses, by=["east", None, "new", "N/A"])
    assert [watch.rows.tolist() for watch in found.watches] == [[1, 2, 3, 4], [1], [2, 4]]
    assert found.watches[0].losses.tolist() == [0, 1, 1, 0]


STORED = [path.parent for folder in RELEASED for path in sorted(folder.glob("*/certificate.json"))]


@pytest.mark.slow
@pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_stored_certificate_is_watched_also_on_unfamiliar_inputs(folder, cli):
    is_regression = folder.name.startswith("regression")
    log = pd.read_csv(folder.parent / ("prices.csv" if is_regression else "table.csv"))
    column, label = ("area", "price") if is_regression else ("size", "kind")
    options = ["monitor", folder, "--input", "log.csv", "--label", label]
    options += ["--score", "size"] * (folder.name == "evaluation")
    log.to_csv("log.csv", index=False)
    code, out, _ = cli(*options)
    assert (code, "on 600 rows" in out) == (0, True)
    drifted = pd.concat([log, *[log.assign(**{column: -1000 * log[column]})] * 4])
    drifted.to_csv("log.csv", index=False)
    code, out, _ = cli(*options)
    assert code == 2
    assert int(re.search(r"broken at row ([\d,]+)", out)[1].replace(",", "")) > 600


@pytest.mark.slow
def test_a_networks_own_answers_are_those_of_predict():
    folder = RELEASED[2] / "regression"
    log, network = pd.read_csv(folder.parent / "prices.csv"), pbprior.load(folder)
    coverage, miss = pbprior.monitor(folder, log.price, inputs=log).watches
    lower, upper = network.intervals(log).T
    assert coverage.losses.tolist() == (~log.price.between(lower, upper)).tolist()
    assert 500 * miss.losses == pytest.approx(abs(network.predict(log) - log.price).clip(upper=500))


@pytest.mark.slow
def test_given_predictions_need_no_torch(review, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from pbprior.__main__ import main; main()"
    out = subprocess.check_output([sys.executable, "-c", code, *MONITOR], cwd=tmp_path, text=True)
    assert "is broken" in out


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["top_k", "hamming"])
def test_a_run_answers_a_file_with_sets_or_several_labels(kind, cli):
    table = houses(900)
    labels = ["grade"] if kind == "top_k" else ["big", "old"]
    table = table.drop(columns=others(*labels))
    options = {"label": labels, "risk": kind}
    if kind == "top_k":
        options = {"label": "grade", "risk": {"kind": kind, "k": 2}, "target": {"coverage": 0.8}}
    pbprior.certify(None, table, config=QUICK, run_dir="run", progress=False, **options)
    network, log = pbprior.load("run"), table.assign(size=6 - table["size"])
    answers, truth = network.predict(log), log[labels].replace({"yes": 1, "no": 0}).to_numpy()
    expected = [(answers != truth).mean(1)]
    if kind == "top_k":
        missed = [
            label not in each for label, each in zip(log.grade, network.sets(log), strict=True)
        ]
        expected = [missed, (answers != truth).all(1)]
    log.index += 5  # Labels and inputs are paired by their index, and several labels by name.
    found = pbprior.monitor(network, log[labels[::-1]].squeeze(), inputs=log[::-1])
    assert np.array_equal([watch.losses for watch in found.watches], expected)
    log.to_csv("log.csv", index=False)
    assert f"broken at row {found.row} " in cli("monitor", "run", "--input", "log.csv")[1]
