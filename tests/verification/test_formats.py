"""What any released version stored must open in every later one."""

import json
import math
import shutil

import pandas as pd
import pytest
import yaml

from pbprior import Certificate, PBPriorError
from pbprior.certificate import migrate
from pbprior.certificate.records import FORMAT
from tests.verification.conftest import RELEASED
from tests.verification.make_fixture import ADDED, FIT


def test_every_earlier_format_has_a_fixture():
    assert {path.name for path in RELEASED} >= {f"format-{n}" for n in range(1, FORMAT)}


def holds(now, then):
    """Keys may be added. Only a run's headline and the list of remarks may change."""
    if isinstance(then, dict):
        renewed = ("classifier", "bound", "k", "remarks") if "deployable" in then else ("remarks",)
        then = {key: value for key, value in then.items() if key not in renewed}
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_a_stored_run_is_read_whole(stored):
    content = (stored / "run/certificate.json").read_text()
    then, now = json.loads(content), json.loads(Certificate.from_json(content).to_json())
    assert now["format"] == FORMAT
    assert holds(now | {"format": then["format"]}, then)


@pytest.mark.parametrize(
    "file",
    [f for f in sorted(RELEASED[2].glob("*.csv")) if f.with_suffix("").is_dir()],
    ids=lambda file: file.stem,
)
def test_each_export_of_format_3_verifies_and_answers_as_it_did(file, cli, tmp_path):
    export = file.with_suffix("")
    rows = file.with_name("prices.csv" if "regression" in file.stem else "new.csv")
    assert cli("predict", "--model_dir", export, "--input", rows, "--output", "now.csv")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv(file))
    if (export / "model.pt2").exists():  # It gave plain scores, or was not what was counted.
        code = cli("verify", export, "--model", export / "model.pt2")[0]
        assert code == (0 if file.stem == "prior" else 2)


def test_an_older_bound_is_restated_in_the_labels_units():
    for name in ("regression", "regression-onnx"):
        content = (RELEASED[2] / name / "certificate.json").read_text()
        assert 30 < Certificate.from_json(content).bound < 500


def test_every_command_takes_a_stored_run(stored, cli):
    for command in (
        "verify run",
        "verify drawn",
        "verify sgd",
        *(["verify evaluation"] if (stored / "evaluation").exists() else []),
        "validate --run_dir run",
        "fit --config run/config.yaml --print_config",
        "export --run_dir run --output again --classifier sgd --unlabelled new.csv",
        "predict --model_dir sgd --input new.csv --output again.csv",
    ):
        code, _, err = cli(*command.split())
        assert code == 0, err
    assert (stored / "again.csv").read_text() == (stored / "predictions.csv").read_text()
    then, now = (
        json.loads((stored / f / "certificate.json").read_text()) for f in ("sgd", "again")
    )
    assert now["weights_sha256"] == then["weights_sha256"]
    assert now["bound"] == pytest.approx(then["bound"])


@pytest.mark.parametrize(
    "command",
    [
        "verify run",
        "verify sgd",
        "validate --run_dir run",
        "export --run_dir run",
        "compare run sgd",
        "predict --model_dir sgd --input new.csv",
    ],
)
def test_a_newer_format_is_refused(stored, cli, command):
    for name in ("run", "sgd"):
        (stored / name / "certificate.json").write_text(json.dumps({"format": FORMAT + 1}))
    code, _, err = cli(*command.split())
    assert code == 2
    assert f"format {FORMAT + 1}" in err
    assert "Upgrade pbprior" in err


@pytest.mark.slow
def test_a_stored_config_keeps_its_split(stored, cli):
    quick = ["--prior.kind=snapshot", "--posterior.steps=0", "--trainer.max_epochs=1"]
    assert cli("fit", "--config", "run/config.yaml", *quick, "--run_dir=again")[0] == 0
    then, now = (
        json.loads((stored / f / "certificate.json").read_text()) for f in ("run", "again")
    )
    assert now["data"]["sha256"] == then["data"]["sha256"]
    assert now["split_order"] == ("legacy" if then["format"] == 1 else "hashed")


def test_a_finished_run_resumes_in_its_own_order(stored, cli):
    number = json.loads((stored / "run/certificate.json").read_text())["format"]
    command = FIT + ADDED[number]
    if number < 3:  # The preset has changed since, so give the run's settings, but no order.
        settings = yaml.safe_load((stored / "run/config.yaml").read_text())
        settings["data"] = {key: settings["data"][key] for key in ("source", "label", "batch_size")}
        settings.pop("cuda_graphs", None)
        (stored / "settings.yaml").write_text(yaml.safe_dump(settings))
        command = "fit --config settings.yaml --run_dir run"
    elif number == 3:
        assert "Use --config run/config.yaml" in cli(*command.split(), "--resume")[2]
        command = "fit --config run/config.yaml --run_dir run"
    code, _, err = cli(*command.split(), "--resume")
    assert (code, "had already finished" in err) == (0, True), err


@pytest.mark.parametrize(
    ("folder", "command"),
    [
        ("run", "export --run_dir run --output again"),
        ("run", "validate --run_dir run"),
        ("run", "compare run copy"),
        ("run", "fit --config run/config.yaml --run_dir run --resume"),
        ("sgd", "predict --model_dir sgd --input new.csv"),
    ],
)
def test_no_command_repeats_an_edited_number(stored, cli, folder, command):
    shutil.copytree(stored / "run", stored / "copy")
    file = stored / folder / "certificate.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"delta": 0.001}))
    code, out, err = cli(*command.split())
    assert (code, out, "does not hold up" in err) == (2, "", True), err
    assert not (stored / "again").exists()
    with pytest.raises(PBPriorError, match="does not hold up"):
        Certificate.from_json(file.read_text())


@pytest.mark.parametrize("name", ["drawn", "sgd"])
def test_the_certificate_of_an_export_opens_too(stored, name):
    content = (stored / name / "certificate.json").read_text()
    then, opened = json.loads(content), Certificate.from_json(content)
    assert f"at most {math.ceil(then['bound'] * 10**4) / 100:.2f}%" in str(opened)
    assert opened.run == Certificate.from_json((stored / "run/certificate.json").read_text())
    then["format"] = then["run"]["format"] = FORMAT
    assert holds(json.loads(opened.to_json()), then)


@pytest.mark.parametrize(
    "file", sorted(RELEASED[1].glob("rules/*.json")), ids=lambda file: file.stem
)
def test_the_ledgers_and_grids_of_format_2_still_verify(file):
    then, now = json.loads(file.read_text()), Certificate.from_json(file.read_text())
    assert holds(json.loads(now.to_json()) | {"format": 2}, then)
    assert Certificate.from_json(now.to_json()) == now


@pytest.mark.parametrize(
    ("change", "caveat"),
    [
        ({"family_size": 2**164}, "widened during the search"),
        ({"prior": "snapshot", "data": {"name": "MNIST"}}, "chosen on all of MNIST"),
        ({"prior": "continued", "data": {"name": "MNIST"}}, None),
        ({"prior": "snapshot"}, None),
    ],
)
def test_an_older_certificate_gets_the_caveat_of_its_preset(change, caveat):
    record = json.loads((RELEASED[1] / "run/certificate.json").read_text())
    record = record | change | {"data": record["data"] | change.get("data", {})}
    found = migrate.certificate(record)["tuning"]
    assert caveat in found if caveat else found is None


@pytest.mark.parametrize("folder", RELEASED[:3], ids=lambda path: path.name)
def test_an_older_config_declares_independence_only_for_a_recount(folder):
    then = yaml.safe_load((folder / "run/config.yaml").read_text()) | {"cuda_graphs": False}
    now = migrate.config(then)
    assert "cuda_graphs" not in now
    assert now["data"]["split_order"] == then["data"].get("split_order", "legacy")
    assert not now["data"].keys() & {"independent", "time"}
    assert migrate.config(now) == now
    recount = migrate.data_options(now)
    assert (recount["independent"], recount["time"]) == (True, "none")


def test_a_file_with_only_some_settings_is_not_taken_for_an_older_config():
    written = {"prior": {"kind": "snapshot"}, "data": {"limit": 100}}
    assert migrate.config(written) == written
