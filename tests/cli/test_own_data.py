import html
import json

import numpy as np
import pandas as pd
import pytest
import torch

from pbprior.certificate.issuing import lasting
from tests.support import slow_except, write_image_folder

QUICK = ["--posterior.steps=10", "--monte_carlo.max_trials=2000", "--trainer.accelerator=cpu"]


def coin_flips(kind, folder):
    rng = np.random.default_rng(0)
    values, labels = rng.integers(0, 256, (300, 8, 8), dtype=np.uint8), rng.integers(0, 2, 300)
    if kind == "table":
        pd.DataFrame(values.reshape(300, -1)).assign(y=labels).to_csv(folder / "t.csv", index=False)
        return ["--data.source", "t.csv", "--data.label", "y"]
    if kind == "arrays":
        np.savez(folder / "a.npz", x=values.reshape(300, -1), y=labels)
        return ["--data.source", "a.npz"]
    write_image_folder(folder / "images", values, labels)
    return ["--data.source", "images", "--data.image_size", 8]


@pytest.mark.parametrize("kind", slow_except(["table", "arrays", "images"], "table"))
def test_memorising_coin_flips_earns_no_bound_below_a_half(cli, tmp_path, kind):
    memorise = ["--prior.epochs=200", "--prior.target_error=0", "--prior.schedule=constant"]
    memorise += ["--network.dropout=0", "--sgd.learning_rate=0.002", "--trainer.max_epochs=1"]
    source = coin_flips(kind, tmp_path)
    # The run fails unless the prior reaches no error at all on S_k.
    code, _, err = cli(
        "fit", "--config=table", "--ks=[0.5]", *source, *memorise, *QUICK, "--run_dir=r"
    )
    assert code == 0, err
    assert json.loads((tmp_path / "r/certificate.json").read_text())["bound"] >= 0.5
    assert cli("validate", "--run_dir=r")[0] == 0


def test_the_images_preset_records_what_it_assumes(cli, tmp_path, backbone):
    fit = ["fit", "--config=images", *coin_flips("images", tmp_path), "--data.backbone", backbone]
    assert "--pretrained true" in cli(*fit, "--pretrained=false")[2]
    code, out, _ = cli(*fit, *QUICK, "--run_dir=r")
    certificate = json.loads((tmp_path / "r/certificate.json").read_text())
    assert code == 0
    assert (certificate["pretrained"], certificate["data"]["set_aside"]) == (True, 30)
    assert certificate["bound"] >= 0.5
    assert "Assumed: the pretrained weights" in out


def test_a_network_in_the_current_folder_is_found_by_its_class_path(cli, tmp_path):
    (tmp_path / "my_nets.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, classes: int, width: int = 3):\n"
        "        super().__init__(nn.Linear(64, width), nn.Linear(width, classes))\n"
    )
    fit = ["fit", "--config=table", *coin_flips("arrays", tmp_path), *QUICK, "--prior.epochs=1"]
    code, _, err = cli(*fit, "--network=my_nets.Net", "--network.width=5", "--run_dir=r")
    assert code == 0, err
    assert cli("validate", "--run_dir=r", "--network=my_nets.Net")[0] == 0


@pytest.mark.filterwarnings("ignore")
def test_warnings_stay_with_the_certificate_wherever_it_is_shown(cli, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=200), "y": rng.integers(0, 2, 200)})
    frame.assign(**{"<i>id": range(200), "note": [f"n{i}" for i in range(200)]}).to_csv(
        tmp_path / "t.csv", index=False
    )
    source = ["--data.source=t.csv", "--data.label=y", "--prior.epochs=1", "--ks=[0.5]"]
    shown = [cli("fit", "--config=table", *source, *QUICK, "--run_dir=r")[1]]
    shown.append(cli("export", "--run_dir=r", "--output=m")[1])
    for folder in ("r", "m"):
        stored = json.loads((tmp_path / folder / "certificate.json").read_text())["warnings"]
        page = (tmp_path / folder / "report.html").read_text(encoding="utf-8")
        assert (len(lasting(stored)), "<i>" in page) == (2, False)
        shown += [" ".join(stored), html.unescape(page), cli("verify", folder, "--details=true")[1]]
    for text in shown:
        assert "number the rows: <i>id" in text
        assert "never repeat a text: note" in text


def test_a_backbone_whose_code_has_changed_is_refused(cli, tmp_path, backbone, monkeypatch):
    fit = ["fit", "--config=images", *coin_flips("images", tmp_path), "--data.backbone", backbone]
    assert cli(*fit, *QUICK, "--prior.epochs=1", "--run_dir=r")[0] == 0
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: x.abs())
    for command in (["validate", "--run_dir=r"], ["export", "--run_dir=r"]):
        code, _, err = cli(*command)
        assert (code, "no longer gives the features" in err) == (2, True)
