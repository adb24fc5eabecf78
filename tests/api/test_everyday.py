"""The everyday presets ship the prior's network, and run nothing that does not shape it."""

import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from scipy.stats import beta
from torch import nn

import pbprior
from pbprior import PBPriorError, SplitDataModule
from pbprior.__main__ import main
from pbprior.training import sgd_run
from pbprior.training.checkpoints import Checkpoints
from tests.support import same_tensors, stored_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHORT = {"trainer": {"max_epochs": 2, "accelerator": "cpu"}}


def blobs(rows=400):
    inputs = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
    return inputs, (inputs[:, 0] > 0).long()


def table(rows=400, noise=0.0):
    inputs, labels = blobs(rows)
    flipped = np.random.default_rng(0).random(rows) < noise
    return pd.DataFrame(inputs.numpy()).add_prefix("x").assign(y=labels.numpy() ^ flipped)


def fit(model, data, config=SHORT, **options):
    return pbprior.certify(model, data, config=config, progress=False, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everyday")
    fit(nn.Linear(4, 2), blobs(), SHORT | {"claims": ["error"]}, run_dir=folder)
    return folder


def test_the_priors_network_gets_the_whole_delta_and_is_the_only_stage(run):
    stored = json.loads((run / "certificate.json").read_text())
    (row,), (network,) = stored["rows"], stored["deployable"]["candidates"]
    errors = network["errors"]
    assert (row["kl"], row["n"], stored["sgd"]) == (0, 200, None)
    assert (
        stored["bound"] == row["bound"] == pytest.approx(beta.isf(0.05, errors + 1, 200 - errors))
    )
    assert [path.name for path in run.glob("k*/*")] == ["prior.safetensors"]
    assert {path.name for path in run.glob("tensorboard/*")} <= {"certificate", "prior_k=0.5"}
    inputs, labels = SplitDataModule.from_dataset(blobs()).bound_set(0.5).batch(torch.arange(200))
    assert (pbprior.load(run, nn.Linear(4, 2)).predict(inputs) != labels.numpy()).sum() == errors


@pytest.mark.parametrize(
    "change", [{"bound": 0.001}, {"n": 399}, {"kl": 1.0}, {"holdout_bound": 0.001}, {"k": 0.25}]
)
def test_a_changed_row_does_not_verify(run, change):
    stored = json.loads((run / "certificate.json").read_text())
    stored["rows"][0] |= change
    with pytest.raises(PBPriorError):
        pbprior.Certificate.from_json(json.dumps(stored))


def test_no_other_classifier_can_be_exported(run, tmp_path):
    with pytest.raises(PBPriorError, match="--certify all"):
        pbprior.export(run, tmp_path / "out", "drawn", model=nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("flags", "skips"),
    [
        ("", True),
        ("--prior.epochs 3 --ks 0.5", True),
        ("--posterior.steps 5", False),
        ("--bound.inequality=kl", False),
        ("--posterior.steps 5 --posterior.skip true", True),
    ],
)
def test_a_setting_of_the_posterior_asks_for_one(capsys, flags, skips):
    with pytest.raises(SystemExit):
        main(["fit", "--config", "table", *flags.split(), "--print_config"])
    assert yaml.safe_load(capsys.readouterr().out)["posterior"]["skip"] is skips


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "origins"),
    [
        ({"certify": "all"}, ["drawn", "prior"]),
        ({"certify": "drawn"}, ["drawn"]),
        ({"certify": "gibbs"}, []),
        ({"posterior": {"steps": 2}}, ["drawn", "prior"]),
        ({"ks": [0]}, ["drawn", "prior"]),
    ],
)
def test_the_whole_method_comes_back(change, origins):
    found = fit(nn.Linear(4, 2), blobs(), SHORT | change)
    assert found.best.counts.n == found.best.n
    assert [network.origin for network in found.deployable.candidates] == origins


@pytest.mark.parametrize(("rows", "k"), [(200, 0.5), (4000, 0.7), (20_000, 0.8)])
def test_k_rises_with_the_size_of_the_data(rows, k):
    config = {"trainer": {"max_epochs": 1}, "data": {"batch_size": 2000}}
    assert fit(nn.Linear(4, 2), blobs(rows), config).k == k


@pytest.mark.slow
def test_early_stopping_ignores_the_bound_set_and_ends_sooner_on_noise(monkeypatch):
    assert "No leak" in pbprior.audit(None, table(), label="y", progress=False)
    epochs, end = [], sgd_run.SGDRun.on_train_end
    monkeypatch.setattr(
        sgd_run.SGDRun, "on_train_end", lambda run, *a: epochs.append(run.epochs) or end(run, *a)
    )
    fit(None, table(3000, noise=0.4), None, label="y")
    search, cycle = epochs
    assert search < 20 and cycle <= search / 3


@pytest.mark.slow
def test_early_stopping_resumes_to_the_same_weights(monkeypatch, tmp_path):
    options = {"label": "y", "config": {"prior": {"epochs": 8, "min_steps": 0}}, "resume": True}
    fit(None, table(), run_dir=tmp_path / "unbroken", **options)
    save, stops = Checkpoints.save_checkpoint, []

    def save_and_stop(checkpoints, record, path, **_):
        save(checkpoints, record, path)
        stops.append(path.name)
        raise InterruptedError

    monkeypatch.setattr(sgd_run, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(Checkpoints, "save_checkpoint", save_and_stop)
    while not (tmp_path / "run/certificate.json").exists() and len(stops) < 30:
        with suppress(InterruptedError):
            fit(None, table(), run_dir=tmp_path / "run", **options)
    assert stops.count("prior_k=0.5_search_unfinished.ckpt") == 5
    weights = (stored_weights(tmp_path / name, "k0.5/prior") for name in ("unbroken", "run"))
    assert same_tensors(*weights)


@pytest.mark.slow
def test_a_large_table_with_gaps_gets_a_smaller_ensemble_that_loads_again(tmp_path):
    frame = table(70_000)
    frame.loc[::7, "x1"] = np.nan
    frame.to_csv(tmp_path / "table.csv", index=False)
    config = {"trainer": {"max_epochs": 1}}
    found = fit(None, tmp_path / "table.csv", config, label="y", run_dir=tmp_path / "run")
    assert len(stored_weights(tmp_path / "run", f"k{found.k}/prior")["signs"]) == 1
    assert (
        pbprior.load(tmp_path / "run").predict(frame[:500]).astype(int) == frame.y[:500]
    ).mean() > 0.9
