"""The hashes of an export's files and of an evaluated model, and the report's inventory."""

import html
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import pbprior
from pbprior.deploy import program
from tests.risks.conftest import QUICK, houses, others

BRIEF = QUICK | {"prior": QUICK["prior"] | {"epochs": 1}}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("made"), houses(700).drop(columns=others("big"))
    config = QUICK | {"data": {"limit": 600}}
    options = {"target": {"positive": "yes", "recall": 0.8}, "config": config, "progress": False}
    pbprior.certify(None, frame, label="big", run_dir=folder / "run", **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "serialised", lambda *_: b"a program, which nothing here opens")
        pbprior.export(folder / "run", folder / "torch", progress=False)
        pbprior.export(folder / "run", folder / "onnx", format="onnx", dataset=frame)
    return folder


@pytest.mark.parametrize(("form", "count"), [("torch", 4), ("onnx", 4)])
def test_a_changed_byte_or_a_missing_file_fails_verify(made, cli, tmp_path, form, count):
    folder = shutil.copytree(made / form, tmp_path / "copy")
    paths = [p for p in folder.iterdir() if p.name not in ("report.html", "certificate.json")]
    assert len(paths) == count
    for path in paths:
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        assert f"{path.name} is not the file" in cli("verify", folder)[2]
        path.unlink()
        assert f"{path.name} is missing" in cli("verify", folder)[2]
        path.write_bytes(content)
    assert cli("verify", folder)[0] == 0


def test_a_file_that_was_added_is_no_part_of_the_export(made, cli, tmp_path):
    shutil.copy(made / "onnx/model.onnx", shutil.copytree(made / "torch", tmp_path / "copy"))
    assert "model.onnx is no part of this export" in cli("verify", "copy")[2]


def test_only_the_certified_file_passes_as_the_model(made, cli):
    def code(folder, file):
        return cli("verify", made / folder, "--model", made / file)[0]

    assert code("onnx", "onnx/model.onnx") == code("torch", "torch/model.pt2") == 0
    assert code("onnx", "torch/model.pt2") == code("torch", "onnx/model.onnx") == 2
    assert code("run", "torch/model.pt2") == code("torch", "nowhere") == 2


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_an_older_export_says_which_files_are_unchecked(cli, tmp_path, release):
    stored = Path(__file__).parents[1] / "verification" / release / "drawn"
    (shutil.copytree(stored, tmp_path / "old") / "model.pt2").write_bytes(b"anything")
    code, out, _ = cli("verify", "old", "--details", "true")
    assert code == 0
    assert re.search(r"Not checked:\n  - model.pt2.*\n  - network.json", out)
    assert "not everything could be checked" in cli("verify", "old")[1]
    assert cli("verify", "old", "--model", "old/model.pt2")[0] == 2
    (tmp_path / "old/model.onnx").write_bytes(b"no older export had one")
    assert cli("verify", "old")[0] == 2


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("opened"),)


def test_an_evaluation_is_bound_to_a_file_that_is_never_opened(cli, tmp_path):
    (tmp_path / "booster.pkl").write_bytes(pickle.dumps(Trap()))
    (tmp_path / "other.pkl").write_bytes(pickle.dumps("another model"))
    (tmp_path / "test.csv").write_text("y,guess\n" + "a,a\nb,b\nb,a\n" * 30)
    evaluate = [
        "evaluate",
        "--input",
        "test.csv",
        "--label",
        "y",
        "--prediction",
        "guess",
        "--output",
    ]
    assert cli(*evaluate, "bound", "--model", "booster.pkl")[0] == cli(*evaluate, "free")[0] == 0
    assert cli("verify", "bound", "--model", "booster.pkl")[0] == 0
    assert "is not the booster.pkl" in cli("verify", "bound", "--model", "other.pkl")[2]
    assert "names no model's file" in cli("verify", "free", "--model", "booster.pkl")[2]
    assert "is no file" in cli(*evaluate, "lost", "--model", "nowhere")[2]
    assert not (tmp_path / "opened").exists()
    assert not (tmp_path / "lost").exists()


def report_text(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.split("<body>")[1])).split())


@pytest.mark.parametrize("form", ["run", "torch", "onnx"])
def test_the_report_is_about_what_ships_and_accounts_for_every_row(made, form):
    text = report_text(made / form)
    first, rest = text.split("What it is made of")
    assert "Gibbs" not in first
    inventory, method = rest.split("The method")
    assert re.search(
        r"preprocessing.* 60 Trained on 270 Counted.* 270 .*limit 100 All 700", inventory
    )
    assert "region One of =east, north, south" in inventory
    assert "Tabular, with" in inventory
    assert "hold-out bounds of the priors" in method.split("For researchers")[0]
    assert "the 600 examples of" in method
    if form != "run":
        assert all(
            sha256 in inventory for sha256 in pbprior.load(made / form).certificate.files.values()
        )


class TakesNested(nn.Linear):
    def forward(self, values, extras):
        return super().forward(values) + extras["ids"]


def test_the_report_names_nested_inputs_as_the_onnx_file_does(tmp_path):
    items = [((torch.rand(3), {"ids": torch.randint(2, (2,))}), n % 2) for n in range(60)]
    pbprior.certify(TakesNested(3, 2), items, config=BRIEF, run_dir=tmp_path, progress=False)
    listed = "inputs.0 float32, of shape [3] inputs.1.ids int64, of shape [2]"
    assert listed in report_text(tmp_path)


class MakesTensors(nn.Linear):
    def forward(self, inputs):
        places = torch.arange(inputs.size(1), device=inputs.device)
        found = super().forward(inputs * places + torch.ones(len(inputs), 3, device=inputs.device))
        return found.to(inputs.device, copy=True)


def test_the_program_moves_to_another_device_with_the_tensors_that_it_makes(tmp_path):
    model, inputs = MakesTensors(3, 2), torch.rand(100, 3)
    data = inputs, torch.arange(100) % 2
    pbprior.certify(model, data, config=BRIEF, run_dir=tmp_path / "run", progress=False)
    pbprior.export(tmp_path / "run", tmp_path / "out", model=model, progress=False)
    loaded = torch.export.load(tmp_path / "out/model.pt2").module()
    assert torch.equal(loaded(inputs), pbprior.load(tmp_path / "out", model).module(inputs))
    assert loaded.to("meta")(inputs.to("meta")).is_meta
