"""What the docs of commit bf57a14 showed must keep working. Its examples are copied unchanged."""

import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from torch import nn

import pbprior
from tests.api.conftest import QUICK
from tests.cli.conftest import cli  # noqa: F401
from tests.support import sample_arrays, slow_except, write_idx_folder, write_image_folder

EXAMPLES = sorted(Path(__file__).with_name("bf57a14").glob("*.py"))
# Added to each command that trains. Later flags win, so the documented ones are still parsed.
SMALL = (
    "--sgd.target_error null --prior.target_error null --trainer.max_epochs 1 --prior.epochs 1 "
    "--prior.min_steps 0 --posterior.steps 2 --monte_carlo.max_trials 10 --data.limit 60 "
    "--trainer.accelerator cpu --trainer.logger false"
)
SESSIONS = {
    "table": [
        'fit --config table --data.source loans.csv --data.label repaid --data.ignore "[id]"',
        "fit --config table --data.source loans.csv --data.label repaid --run_dir loans",
        "export --run_dir loans --output model",
        "predict --model_dir model --input new.csv",
        "predict --model_dir model --input new.csv --output predictions.csv",
        "verify model/certificate.json",
        "verify loans",
        "validate --run_dir loans",
        "audit --config loans/config.yaml",
    ],
    "mnist": [
        "fit --config paper --bound.inequality kl --ks '[0.25, 0.5]' --run_dir runs/mlp-0",
        "fit --config paper --bound.inequality kl --ks '[0.25, 0.5]' --resume",
        "fit --config mnist-cnn --print_config",
        "fit --config mine.yaml --run_dir runs/cnn-0",
        "compare runs/cnn-0 runs/mlp-0 --output comparison",
        "export --run_dir runs/cnn-0 --classifier sgd --unlabelled test",
    ],
    "own data": [
        "fit --config general --data.source digits.npz --network old_nets.Net --network.width 64",
        "fit --config images --data.source photos --data.backbone {backbone} --data.image_size 32",
        "fit --config general --network SmallCNN --data.source photos",
    ],
}
NET = """from torch import nn
class Net(nn.Sequential):
    def __init__(self, input_shape: tuple, classes: int, width: int = 8):
        super().__init__(nn.Flatten(), nn.Linear(196, width), nn.Linear(width, classes))
"""


@pytest.fixture
def files(tmp_path):
    images, labels = sample_arrays(100)
    write_idx_folder(tmp_path / "data", (images[:60], labels[:60]), (images[60:], labels[60:]))
    write_image_folder(tmp_path / "photos", images[:40], labels[:40] % 2)
    np.savez(tmp_path / "digits.npz", x=images, y=labels)
    table = pd.DataFrame({"id": range(100), "ink": images.mean((1, 2)), "repaid": labels > 4})
    table.to_csv(tmp_path / "loans.csv", index=False)
    table.head().to_csv(tmp_path / "new.csv", index=False)
    (tmp_path / "old_nets.py").write_text(NET)


@pytest.mark.parametrize("session", slow_except(SESSIONS, "table"))
def test_the_documented_commands_still_run(session, files, backbone, cli, tmp_path):  # noqa: F811
    for command in SESSIONS[session]:
        small = SMALL if command.startswith(("fit", "audit")) else ""
        code, out, err = cli(*shlex.split(f"{command.format(backbone=backbone)} {small}"))
        assert code == 0, (command, err)
        if "--print_config" in command:
            assert yaml.safe_load(out)["data"]["source"] == "mnist"
            (tmp_path / "mine.yaml").write_text(out)


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_still_give_useful_bounds(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(path))["certificate"].bound < 0.3


def test_the_documented_python_calls_still_run(tmp_path):
    def net():
        return nn.Linear(4, 2)

    dataset, quiet = (torch.randn(120, 4), torch.arange(120) % 2), {"progress": False}
    run, config = str(tmp_path / "run"), QUICK | {"data": {"batch_size": 256}}
    found = pbprior.certify(net(), dataset, [0.5], 0.05, 0, config=config, run_dir=run, **quiet)
    assert isinstance(found, pbprior.Certificate)
    assert (found.bound, found.k) == (pbprior.load(run, net()).certificate.bound, 0.5)
    assert pbprior.Certificate.from_json(found.to_json()) == found
    pbprior.export(run, tmp_path / "model", model=net(), **quiet)
    assert torch.export.load(tmp_path / "model/model.pt2").module()(dataset[0]).shape == (120, 2)
    own = pbprior.export(run, tmp_path / "mine", net(), model=net(), unlabelled=torch.randn(50, 4))
    assert own.bound > found.rows[0].holdout_bound
    assert "No leak" in pbprior.audit(net(), dataset, ks=[0.5], config=QUICK, **quiet)
