"""The gate, and the sentences about tuning and δ."""

import json

import numpy as np
import pytest

import pbprior
from tests.support import with_stored
from tests.verification.conftest import RELEASED
from tests.verification.test_verify import read

LABELS = np.arange(200) % 2
ANSWERS = np.where(np.arange(200) < 6, 1 - LABELS, LABELS)


@pytest.mark.parametrize(
    ("delta", "options", "code"),
    [
        (0.5, "", 0),
        (0.5, "--max_error 1", 2),
        (0.06, "--max_error 1", 2),
        (0.5, "--max_error 1 --max_delta 0.5", 0),
        (0.06, "--strict true", 2),
        (0.06, "--strict false --max_error 1", 2),
        (0.05, "--strict true --max_error 0.07", 0),
    ],
)
def test_the_gate_needs_a_confidence_and_states_it(cli, tmp_path, delta, options, code):
    pbprior.evaluate(LABELS, ANSWERS, ["error"], delta, output=tmp_path / "e")
    found, out, _ = cli("verify", "e", *options.split())
    assert found == code
    assert (f"at a confidence of {100 - 100 * delta:.0f}%" in out) == bool(options)


def test_a_warning_passes_the_gate_as_text(cli, tmp_path):
    pbprior.evaluate(LABELS, ANSWERS, output=tmp_path / "e")
    warned = read(tmp_path / "e") | {"warnings": ["Odd\x1b[2J."]}
    (tmp_path / "e/certificate.json").write_text(json.dumps(warned))
    found, out, err = cli("verify", "e", "--max_error", 1)
    assert (found, "Odd" in out, "\x1b" in out + err) == (0, True, False)


@pytest.mark.parametrize(("is_remark", "code"), [(False, 2), (True, 0)])
def test_an_older_warning_that_the_bound_may_be_false_fails_every_gate(
    cli, tmp_path, is_remark, code
):
    warned = {"warnings": ["Odd"], "remarks": ["Odd"] * is_remark}
    (tmp_path / "certificate.json").write_text(
        json.dumps(read(RELEASED[2] / "evaluation") | warned)
    )
    assert cli("verify", ".")[0] == 0
    assert cli("verify", ".", "--max_error", 1)[0] == code
    assert cli("verify", ".", "--max_error", 1, "--strict", "false")[0] == code


def test_a_target_recall_is_not_certified_in_place_of_the_given_predictions():
    target = {"positive": 1, "recall": 0.5}
    with pytest.raises(pbprior.PBPriorError, match="nothing of the given predictions"):
        pbprior.evaluate(LABELS, 0 * LABELS, scores=LABELS / 4, target=target)


def test_the_gate_tests_the_network_that_ships_whatever_the_headline(stored, cli):
    record = read(stored / "run")
    network = min(candidate["bound"] for candidate in record["deployable"]["candidates"])
    if "headline" in record:
        (stored / "run/certificate.json").write_text(json.dumps(record | {"headline": "gibbs"}))
    assert abs(min(row["bound"] for row in record["rows"]) - network) > 1e-3
    assert pbprior.Certificate.from_json(json.dumps(record)).bound == network
    _, out, err = cli("verify", "run", "--max_error", network)
    assert ("its bound" in err, "which export and load give" in out) == (False, True)
    assert "its bound" in cli("verify", "run", "--max_error", network - 1e-6)[2]


def test_a_tuning_caveat_replaces_the_condition_and_fails_the_strict_gate(today, cli):
    for name in ("run", "drawn"):
        code, out, err = cli("verify", today / name, "--strict")
        assert (code, "it warns: guessed" in err, "Tuning: guessed" in out) == (2, True, True)
        assert "fixed in advance" not in out


def test_a_fixed_networks_export_says_that_another_spends_delta_again(stored):
    said = pbprior.Certificate.from_json((stored / "sgd/certificate.json").read_text()).details()
    assert ("spends that share again" in said, "share one δ" in said) == (True, False)


@pytest.mark.parametrize(
    "command",
    ["verify \x1b[2J", "verify e \x1b[2J", "predict \x1b[2J", "fit --ks \x1b[2J", "\x1b[2J"],
)
def test_no_error_sends_a_control_character_to_the_terminal(cli, command):
    code, _, err = cli(*command.split())
    assert (code, "\x1b" in err) == (2, False)


@pytest.fixture
def incomes(tmp_path):
    """All six errors are of the class <=50K, and in the subgroup a [b]."""
    names = np.array(["<=50K", "> 50K [net]"])
    answers = np.where(np.arange(200) < 12, 1, LABELS)
    by = np.where(np.arange(200) < 100, "a [b]", ">= 1")
    return with_stored(pbprior.evaluate(names[LABELS], names[answers], by=by), tmp_path / "e")


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("error", [0]),
        ("risk", [0]),
        ("recall[<=50K]", [1]),
        ("recall[> 50K [net]]", [2]),
        ("recall", [1, 2]),
        ("error where subgroup=>= 1", [3]),
        ("recall[<=50K] where subgroup = a [b]", [7]),
        ("recall[> 50K [net]] in each subgroup", [5, 8]),
        ("recall everywhere", [1, 2, 4, 5, 7, 8]),
    ],
)
def test_a_requirement_tests_the_weakest_claim_that_it_names(incomes, cli, name, places):
    claims = [incomes.claims[place] for place in places]
    if "at_most" in claims[0]:
        sign, limit, step = "<", max(claim["at_most"] for claim in claims), -1e-9
    else:
        sign, limit, step = ">", min(claim["at_least"] for claim in claims), 1e-9
    wanted = f"{name} {sign}= {limit}", f"{name}{sign}={limit + step}", f"{name} {sign} {limit}"
    assert [cli("verify", "e", "--require", text)[0] for text in wanted] == [0, 2, 2]


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        ("auc >= 0.5", "claims no auc. Its claims are error <= 0.0"),
        ("recall[rich] >= 0", "recall[<=50K] where subgroup=a [b] >= 0."),
        ("error where subgroup=c <= 1", "Its claims are"),
        ("error ≥ 0", "no lower limit on error. Its claims are"),
        ("recall <= 1", "no upper limit on recall. Its claims are"),
        ("error <= 5", "as a share"),
        ("error <= 5%", "no claim, sign and number"),
        ("error", "no claim, sign and number"),
    ],
)
def test_a_requirement_that_no_claim_answers_fails(incomes, cli, requirement, message):
    code, out, err = cli("verify", "e", "--require", requirement, "--require", "error <= 1")
    assert (code, message in err, "passes" in out) == (2, True, False)


def test_a_gate_on_the_difference_passes_only_the_better_model(cli, tmp_path):
    risk = {"kind": "cost", "costs": [[0, 5], [5, 0]]}
    pbprior.evaluate(LABELS, ANSWERS, baseline=0 * LABELS, risk=risk, output=tmp_path / "new")
    pbprior.evaluate(LABELS, 0 * LABELS, baseline=ANSWERS, risk=risk, output=tmp_path / "old")
    assert [cli("verify", m, "--require", "difference <= 0")[0] for m in ("new", "old")] == [0, 2]
    assert [cli("verify", "new", f"--require=difference < {d}")[0] for d in (-1.5, -2.4)] == [0, 2]
    assert "from -5 to 5" in cli("verify", "new", "--require", "difference <= 6")[2]


def test_each_listed_claim_is_a_requirement_that_passes(incomes, cli):
    listed = cli("verify", "e", "--require", "auc >= 0")[2].split("claims are ")[1].rstrip(".\n")
    requirements = [f"--require={text}" for text in listed.split(", ")]
    assert (len(requirements), cli("verify", "e", *requirements)[0]) == (9, 0)
