"""Which runs carry a note of tuning. The data is made up, apart from its first labels."""

import json

import numpy as np
import pytest
import yaml

from benchmarks.defaults import GRID, STEPS
from pbprior.certificate.issuing import recorded_tuning
from pbprior.config import Config
from pbprior.data.split import Shuffle
from pbprior.presets import presets, read_config

FIRST = {
    "mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4, 3, 5, 3, 6, 1, 7, 2, 8, 6, 9, 4, 0, 9, 1],
    "fashion": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9, 5, 5, 7, 9, 1, 0, 6, 4, 3, 1, 4, 8],
    "other": list(range(10)),
}
RECORDS = {"data-free-mnist", "data-free-fashion", "sgd-centred-cnn", "sgd-centred-fashion"}
QUICK = (
    "--data.limit 200 --ks 0.5 --posterior.steps 0 --monte_carlo.max_trials 100 "
    "--sgd.target_error null --trainer.max_epochs 1 --trainer.accelerator cpu --run_dir run"
)


def noted(preset, data, k=None, seed=0, limit=None, order="legacy"):
    settings = Config.of(
        {key: v for key, v in read_config(preset).items() if key != "prior"}
    ).settings
    rows = Shuffle(seed, limit, order).order(60_000).numpy()
    counted = rows[round((settings.ks[0] if k is None else k) * len(rows)) :]
    labels = np.resize(FIRST[data], 60_000)
    return recorded_tuning(settings.tuning, settings.family_size, "arrays", labels, counted)


@pytest.mark.parametrize("data", FIRST)
def test_only_a_record_preset_on_its_benchmarks_has_a_note(data):
    found = {preset for preset in presets() if noted(preset, data)}
    assert found == (set() if data == "other" else RECORDS)


@pytest.mark.parametrize(
    ("preset", "data"),
    [
        ("mnist-mlp", "mnist"),
        ("mnist-cnn", "mnist"),
        ("sgd-centred", "mnist"),
        ("fashion-cnn", "fashion"),
    ],
)
def test_a_preset_that_was_tuned_inside_s_k_has_one_if_those_examples_are_counted(preset, data):
    for change in ({"k": 0.59}, {"seed": 1}, {"limit": 50_000}, {"order": "hashed"}):
        assert "holds some of them" in noted(preset, data, **change)
        assert noted(preset, "other", **change) is None
    assert noted(preset, data, k=0.9) is None


def test_the_defaults_lie_in_the_grid_that_chose_them_and_are_those_of_paper():
    bare, paper = Config.of({}), Config.of(read_config("paper"))
    sgd, (width,) = paper.settings.sgd, paper.network["init_args"]["hidden"]
    chosen = sgd.learning_rate, sgd.momentum, paper.data.batch_size, width
    assert all(value in grid for value, grid in zip(chosen, GRID.values(), strict=True))
    assert (bare.settings.sgd, bare.data.batch_size) == (sgd, paper.data.batch_size)
    assert bare.settings.posterior.steps == paper.settings.posterior.steps in STEPS


@pytest.mark.parametrize(("options", "code"), [("", 0), ("--tuning mnist:100", 2)])
def test_the_gate_fails_on_a_note_and_the_bare_fit_has_none(cli, tmp_path, options, code):
    found, out, err = cli("fit", *QUICK.split(), *options.split())
    assert (found, "Tuning:" in out) == (0, bool(code)), err
    found, _, err = cli("verify", "run", "--max_error", 1, "--strict", "true")
    assert ("were tuned on" in err) == bool(code)


@pytest.mark.slow
def test_a_run_of_the_earlier_defaults_resumes_and_keeps_its_note_when_repeated(cli, tmp_path):
    assert cli("fit", *QUICK.split(), "--sgd.learning_rate", 0.05)[0] == 0
    file = tmp_path / "run/config.yaml"
    earlier = {"tuning": "pbprior's default settings were chosen on all of MNIST."}
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | earlier))
    assert "had already finished" in cli("fit", *QUICK.split(), "--resume")[2]
    assert cli("fit", "--config", file, "--run_dir", "again")[0] == 0
    assert "60,000" in json.loads((tmp_path / "again/certificate.json").read_text())["tuning"]
