import signal

import pytest
import torch
import yaml

from pbprior.posterior.module import PosteriorModule
from pbprior.training.sgd_run import SGDRun


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--ks [0.5,1]", "k = 1.0 is outside [0, 1)"),
        ("--ks [-0.1]", "outside [0, 1)"),
        ("--ks [.nan]", "a finite number"),
        ("--ks []", "ks is empty"),
        ("--delta 0", "strictly between 0 and 1"),
        ("--delta 1", "strictly between 0 and 1"),
        ("--bound.tau 0.5", "τ > 1/2"),
        ("--bound.tau [2,0.1]", "τ > 1/2"),
        ("--family_size 0", "family_size is 0"),
        ("--posterior.warm_up 1", "posterior.warm_up"),
        ("--bound.beta 0", "bound.beta"),
        ("--bound.inequality pinsker", "pinsker"),
        ("--prior.rank 4", "prior.members"),
        ("--prior.variances [0]", "prior.variances"),
        ("--posterior.parameters [tail]", "head.weight"),
        ("--config papr", "The presets are"),
        ("--data.source mnsit", "fashion-mnist"),
        ("--network.hidden [0]", "widths above 0"),
        ("--ckpt_path last.ckpt", "--ckpt_path"),
        ("--trainer.limit_train_batches 2", "drops examples"),
        ("--trainer.limit_val_batches 0.5", "drops examples"),
        ("--trainer.overfit_batches 2", "drops examples"),
        ("--trainer.fast_dev_run true", "drops examples"),
        ("--trainer.devices [0]", "cannot be used here"),
        ("--trainer.devices -1", "cannot be used here"),
        ("--trainer.strategy fsdp", "always use DDP"),
        ("--trainer.num_nodes 0", "at least 1"),
        ("--monte_carlo.slack 0", "greater than 0"),
        ("--trainer.max_steps 3", "trainer.max_epochs"),
        ("--trainer.max_epochs 0", "whole epochs"),
        ("--trainer.precision bf16-true", "float32"),
        ("--trainer.accelerator abacus", "abacus"),
        ("--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor=x", "EarlyStopping"),
    ],
)
def test_is_refused_before_anything_is_written(quick, cli, tmp_path, args, message):
    code, _, err = cli(*quick, *args.split())
    assert code == 2
    assert message in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("delta:", "delta has no value"),
        ("sgd:\n  momentum:", "sgd.momentum has no value"),
        ("delta: ${nope}", "${reference} in delta"),
        ("delta: [", "bad.yaml"),
    ],
)
def test_a_bad_yaml_file_is_named_by_its_key(cli, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    code, _, err = cli("fit", "--config", "bad.yaml")
    assert code == 2
    assert message in err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_named(quick, cli):
    code, _, err = cli(*quick, "--trainer.accelerator", "gpu")
    assert code == 2
    assert "trainer.accelerator" in err


def test_utf_16_and_lists_without_brackets_are_read(cli, tmp_path):
    (tmp_path / "shell.yaml").write_text("delta: 0.01", "utf-16")
    options = "--config shell.yaml --ks 0.5 --data.ignore city --print_config"
    config = yaml.safe_load(cli("fit", *options.split())[1])
    assert (config["delta"], config["ks"], config["data"]["ignore"]) == (0.01, [0.5], ["city"])


def test_every_refused_trainer_option_is_listed_at_once(quick, cli):
    _, _, err = cli(*quick, "--trainer.max_steps=2", "--trainer.fast_dev_run=true")
    assert "trainer.max_steps" in err
    assert "trainer.fast_dev_run" in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "message", "kept"),
    [
        ("--sgd.learning_rate 1e30", "Lower sgd.learning_rate", "config.yaml"),
        ("--network SmallCNN --data.batch_size 1", "batch of one", "config.yaml"),
        ("--trainer.max_epochs 1", "never reached sgd.target_error", "sgd.safetensors"),
        ("--posterior.learning_rate 1e30", "Lower posterior.learning", "k0.0/prior.safetensors"),
        (
            "--prior.kind continued --prior.epochs 1 --prior.target_error 0",
            "never reached prior.target_error",
            "k0.0/prior.safetensors",
        ),
    ],
)
def test_failed_training_keeps_finished_work(quick, cli, tmp_path, args, message, kept):
    code, _, err = cli(*quick, *args.split(), "--run_dir", "run")
    assert code == 2
    assert message in err
    assert (tmp_path / "run" / kept).exists()
    assert not (tmp_path / "run/certificate.json").exists()


@pytest.mark.parametrize(
    ("owner", "hook"),
    [(SGDRun, "on_train_start"), (SGDRun, "on_train_end"), (PosteriorModule, "on_validation_end")],
)
def test_a_terminated_run_does_not_report_success(quick, cli, monkeypatch, owner, hook):
    monkeypatch.setattr(owner, hook, lambda *_: signal.raise_signal(signal.SIGTERM))
    code, _, err = cli(*quick)
    assert code == 143
    assert "No certificate was written" in err
