import html
import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta

import pbprior
from pbprior import PBPriorError
from tests.verification.test_verify import edited, numbers

EVALUATE = "evaluate --input test.csv --label y --prediction guess --output out"


def command(options):
    given = EVALUATE.replace("--prediction guess", "") if "target.recall" in options else EVALUATE
    return f"{given} {options}".split()


def frame(rows=2000):
    random = np.random.default_rng(0)
    positive = random.random(rows) < 0.2
    score = random.normal(size=rows) + 3 * positive - 1.5
    y, guess = (np.where(flag, "yes", "<b>no") for flag in (positive, score > 0))
    columns = {"y": y, "guess": guess, "score": score, "sure": abs(score)}
    return pd.DataFrame(columns | {"who": random.integers(0, rows // 4, rows)})


@pytest.fixture
def table(tmp_path):
    frame().to_csv(tmp_path / "test.csv", index=False)
    return frame()


def stored(tmp_path):
    return json.loads((tmp_path / "out/certificate.json").read_text())


def test_the_error_alone_is_scipys_bound_and_needs_no_torch(table, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from pbprior.__main__ import main\n"
    program += (
        f"sys.exit(main({EVALUATE.split()} + ['--claims', '[error]']) + main(['verify', 'out']))"
    )
    out = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    errors = (table.y != table.guess).sum()
    expected = beta.isf(0.05, errors + 1, 2000 - errors)
    assert stored(tmp_path)["bound"] == pytest.approx(expected, rel=1e-9)
    assert pbprior.evaluate(table.y, table.guess, ["error"]).bound == stored(tmp_path)["bound"]
    assert "played no part in training" in out


@pytest.mark.parametrize(
    "options",
    [
        "--claims [error,recall,precision]",
        "--group who --claims [precision]",
        "--score score --target.positive yes --target.recall 0.8 --claims [precision]",
        "--score score --target.positive yes --target.recall 0.8 --group who",
        "--score sure --target.answered_error 0.04",
    ],
)
def test_every_kind_verifies_and_no_claim_can_be_edited(table, cli, tmp_path, options):
    code, _, err = cli(*command(options))
    assert code == 0, err
    record = stored(tmp_path)
    assert sum(claim["delta"] for claim in record["claims"]) <= 0.05
    assert pbprior.Certificate.from_json(json.dumps(record)).claims == tuple(record["claims"])
    for path, value in numbers(record["claims"]):
        changed = edited(
            record["claims"], path, value + 1 if isinstance(value, int) else value + 1e-4
        )
        forged = record | {
            "claims": changed,
            "assessment": record["assessment"] | {"claims": changed},
        }
        with pytest.raises(PBPriorError):
            pbprior.Certificate.from_json(json.dumps(forged))
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "<b>no" not in page
    assert "<b>no" in html.unescape(page)


def test_the_gate_fails_a_valid_certificate_that_promises_too_little(table, cli):
    assert cli(*EVALUATE.split())[0] == 0
    assert cli("verify", "out", "--max_error=0.1", "--min_recall=0.8", "--max_delta=0.05")[0] == 0
    for gate, message in (
        ("--max_error=0.05", "above 0.05"),
        ("--min_recall=0.91", "recall[yes]"),
        ("--max_delta=0.01", "above 0.01"),
    ):
        code, _, err = cli("verify", "out", gate)
        assert (code, "promises too little" in err, message in err) == (2, True, True)
    assert "as a share" in cli("verify", "out", "--max_error=2")[2]


def test_the_gate_fails_a_recall_that_was_never_claimed(table, cli):
    assert cli(*EVALUATE.split(), "--claims=[error]")[0] == 0
    code, _, err = cli("verify", "out", "--min_recall=0")
    assert (code, "claims no recall" in err) == (2, True)


def test_telling_one_class_from_two_others_passes_no_gate_on_the_error(table, cli, tmp_path):
    labels = table.y.where((table.y == "yes") | (table.index % 2 == 0), "maybe")
    target = {"positive": "yes", "recall": 0.8}
    pbprior.evaluate(labels, scores=table.score, target=target, output=tmp_path / "out")
    assert cli("verify", "out", "--min_recall=0.8")[0] == 0
    code, _, err = cli("verify", "out", "--max_error=1")
    assert (code, "one class from the rest" in err) == (2, True)


def test_a_model_that_finds_no_positive_gets_a_plain_warning():
    with pytest.warns(UserWarning, match="does not beat always answering the commonest class"):
        found = pbprior.evaluate([0] * 960 + [1] * 40, [0] * 1000)
    assert (found.claims[2]["class"], found.claims[2]["at_least"]) == ("1", 0)
    assert "4.00%" in found.warnings[0]


def test_a_target_that_cannot_be_proved_says_what_can(table):
    target = {"positive": "yes", "recall": 0.999}
    with pytest.raises(PBPriorError, match=r"a recall of 99\.\d\d%.*about 3,688"):
        pbprior.evaluate(table.y, scores=table.score, target=target)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, "--score score --target.positive maybe --target.recall 0.8", "Give one of <b>no, yes"),
        ({}, "--score score --target.recall 0.8", "go together"),
        ({}, "--target.positive yes --target.recall 0.8 --target.answered_error 0.1", "conflict"),
        ({}, "--target.answered_error 0.1", "needs scores"),
        ({}, "--claims [accuracy]", "'error', 'recall'"),
        ({}, "--group whom", "which is missing"),
        ({"who": lambda t: t.who % 11}, "--group who", "11 groups, too few groups"),
        ({"who": lambda t: t.who.where(t.index != 7)}, "--group who", "missing .* row 9"),
        ({"guess": lambda t: t.guess.str.upper()}, "", "spelled unlike the labels"),
        ({"guess": lambda t: (t.guess == "yes") * 1}, "", "spelled unlike the labels"),
        (
            {"sure": lambda t: t.sure.where(t.index != 3)},
            "--score sure --target.answered_error 0.1",
            "NaN",
        ),
        ({"y": lambda t: t.score}, "", "regression"),
        ({"y": lambda t: t.y.where(t.index > 9, "yes|<b>no")}, "", "multi-label"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cli, tmp_path, change, options, message):
    frame(200).assign(**change).to_csv(tmp_path / "test.csv", index=False)
    code, _, err = cli(*command(options))
    assert code == 2
    assert re.search(message, err), err
    assert not (tmp_path / "out").exists()


def test_plan_lists_sizes_with_their_chances(cli):
    code, out, _ = cli("plan", "--error", 0, "--bound", 0.01)
    assert (code, out.splitlines()[1].split()) == (0, ["100%", "299", "598"])
    assert "No number of examples" in cli("plan", "--error", 0.02, "--bound", 0.02)[2]


@pytest.mark.parametrize("grouped", [False, True])
def test_hundreds_of_classes_each_get_their_own_recall(tmp_path, grouped):
    random = np.random.default_rng(0)
    labels = np.arange(10_000) % 400
    answers = np.where(random.random(10_000) < 0.2, random.permutation(labels), labels)
    group = np.arange(10_000) // 2 if grouped else None
    found = pbprior.evaluate(labels, answers, ["recall"], group=group, output=tmp_path / "out")
    hits, claim = (answers[labels == 7] == 7).sum(), found.claims[8]
    exact = beta.ppf(0.025 / 400, hits, 26 - hits)
    assert (claim["class"], claim["n"]) == ("7", 25)
    assert claim["at_least"] == pytest.approx(exact, rel=0.15 if grouped else 1e-9)
    assert claim["at_least"] <= exact
    assert pbprior.Certificate.from_json(json.dumps(stored(tmp_path))) == found
    assert "the other 100 classes" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
