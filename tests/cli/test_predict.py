import csv
import io
import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from pbprior.__main__ import main
from tests.support import sample_arrays, write_image_folder

CLASSES = ["<b>=1+1", "=2+2", "-1"]
QUICK = ["--posterior.steps=5", "--monte_carlo.max_trials=500", "--prior.epochs=30"]


def rows(out):
    return list(csv.reader(io.StringIO(out)))[1:]


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 400)
    frame = pd.DataFrame({"size": 1000.5 + 10 * labels + rng.normal(size=400)})
    frame["town"], frame["kind"] = rng.choice(["a", "b"], 400), np.array(CLASSES)[labels]
    frame.to_csv(folder / "<i>$5_to_$.csv", index=False)
    source = ["--data.source", str(folder / "<i>$5_to_$.csv"), "--data.label=kind"]
    assert main(["fit", "--config=table", *source, *QUICK, f"--run_dir={folder / 'run'}"]) == 0
    (folder / "<i>$5_to_$.csv").unlink()  # Export and predict do without the training data.
    assert main(["export", f"--run_dir={folder / 'run'}"]) == 0
    return folder / "run"


def test_columns_may_be_reordered_and_categories_unseen(table_run, cli, tmp_path):
    (tmp_path / "new.csv").write_text("TOWN;note;size\nnew;x;1020,5\n\nb;y;1000,5\n;z;1010,5\n")
    predict = ["predict", "--model_dir", table_run / "export-best", "--input=new.csv"]
    code, out, _ = cli(*predict)
    assert code == 0
    assert rows(out) == [["2", "-1"], ["4", "<b>=1+1"], ["5", "'=2+2"]]
    cli(*predict, "--output=p.csv")
    assert (tmp_path / "p.csv").read_text() == out
    assert "already exists" in cli(*predict, "--output=p.csv")[2]


def test_a_missing_column_is_named(table_run, cli, tmp_path):
    (tmp_path / "new.csv").write_text("town,kind\na,x\n")
    code, _, err = cli("predict", "--model_dir", table_run / "export-best", "--input=new.csv")
    assert code == 2
    assert "lacks the column size" in err


@pytest.mark.parametrize("page", ["report.html", "export-best/report.html"])
def test_the_report_stands_alone_and_keeps_users_text_as_text(table_run, page):
    shown, links = [], []
    parser = HTMLParser()
    parser.handle_data = shown.append
    parser.handle_starttag = lambda _, attrs: links.extend(
        v for k, v in attrs if k in ("src", "href")
    )
    parser.feed((table_run / page).read_text(encoding="utf-8"))
    for part in ("<b>=1+1", "<i>$5_to_$.csv", "With probability at least 95%", "How to check it"):
        assert part in "".join(shown)
    assert [link[:14] for link in links] == ["data:image/svg"]


def test_arrays_and_image_files_get_the_same_predictions(quick, cli, tmp_path):
    finished = tmp_path / "run"
    cli(*quick, "--ks=[0.5]", "--prior.kind=continued", "--run_dir", finished)
    images, labels = (part[600:] for part in sample_arrays(660))
    np.savez(tmp_path / "new.npz", images)
    write_image_folder(tmp_path / "new", images, ["all"] * 60)
    cli("export", "--run_dir", finished, "--output=model")
    from_array, from_files = (
        rows(cli("predict", "--model_dir=model", "--input", name)[1]) for name in ("new.npz", "new")
    )
    assert [row[1] for row in from_array] == [row[1] for row in from_files]
    assert from_files[3][0] == "all/0003.png"
    assert np.mean([int(row[1]) for row in from_array] == labels) > 0.5

    np.savez(tmp_path / "small.npz", images[:, :9])
    assert "[1, 9, 14]" in cli("predict", "--model_dir=model", "--input=small.npz")[2]
    (tmp_path / "model/model.safetensors").write_bytes(b"other")
    assert (
        "not the file that was certified" in cli("predict", "--model_dir=model", "--input=new")[2]
    )


@pytest.mark.slow
def test_a_backbone_travels_inside_the_exported_program(cli, tmp_path, backbone):
    images, labels = sample_arrays(120)
    folder = write_image_folder(tmp_path / "set", images, labels % 3)
    data = ["--data.source=set", "--data.backbone", backbone, "--data.image_size=32"]
    assert cli("fit", "--config=images", *data, *QUICK, "--run_dir=run")[0] == 0
    assert cli("export", "--run_dir=run", "--output=model")[0] == 0
    predicted = rows(cli("predict", "--model_dir=model", "--input=set")[1])
    resized = [Image.open(folder / name).convert("RGB").resize((32, 32)) for name, _ in predicted]
    pixels = torch.tensor(np.array(resized)).permute(0, 3, 1, 2).contiguous() / 255
    answers = torch.export.load(tmp_path / "model/model.pt2").module()(pixels).argmax(1)
    classes = json.loads((tmp_path / "model/preprocessing.json").read_text())["classes"]
    assert [classes[answer] for answer in answers] == [answer for _, answer in predicted]
    assert len(answers.unique()) > 1
