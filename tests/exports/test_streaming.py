"""`predict` reads a file in parts, and answers or refuses as it does for one piece."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pbprior
from pbprior import PBPriorError
from pbprior.data import profile
from pbprior.data.readers import new_inputs
from pbprior.data.reading import Reading
from pbprior.data.tables import parts
from tests.support import sample_arrays, slow_except, write_image_folder

BRIEF = {"ks": [0.5], "prior": {"epochs": 1, "min_steps": 0}, "trainer": {"accelerator": "cpu"}}


def sales(rows, seed):
    random = np.random.default_rng(seed)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(900, size=rows), unit="D")
    return pd.DataFrame(
        {
            "size": random.normal(500, 100, rows).round(2),
            "town": random.choice(["north", "Köln", "1.5"], rows),
            "sold": days.strftime("%d/%m/%Y"),
        }
    )


NEW = sales(1300, seed=1)
LINES = NEW.to_csv(index=False).splitlines()
WITH_COMMAS = NEW.to_csv(index=False, sep=";", decimal=",").splitlines()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("sales") / "run", sales(400, seed=0)
    frame["price"] = frame["size"] * 2
    risk = {"kind": "absolute_error", "limit": 500}
    pbprior.certify(
        None, frame, label="price", risk=risk, config=BRIEF, run_dir=folder, progress=False
    )
    return folder


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "CHARACTERS", 8000)
    monkeypatch.setattr(parts, "CELLS", 1)
    monkeypatch.setattr(new_inputs, "NUMBERS", 1)
    monkeypatch.setattr(profile, "_MOST_ROWS", 300)


def same_as_in_one_piece(model, path):
    """Returns the refusal, or None."""
    written = io.StringIO()
    try:
        expected = model.predict(path)
    except PBPriorError as error:
        with pytest.raises(PBPriorError) as refusal:
            model.write_table(path, written, Reading(), False, "refuse")
        assert str(refusal.value) == str(error)
        return str(error)
    assert model.write_table(path, written, Reading(), False, "refuse") == len(expected)
    found = pd.read_csv(io.StringIO(written.getvalue()), float_precision="round_trip")
    assert found.prediction.tolist() == expected.tolist()
    assert found.input.tolist() == list(new_inputs.read(path, model._preprocessing, Reading())[1])
    assert len(list(new_inputs.in_parts(path, model._preprocessing, Reading()))) > 1
    return None


def text(*lines, end="\n", encoding="utf-8"):
    return lambda path: path.write_bytes(end.join(lines).encode(encoding))


def sparse_json(path):
    rows = NEW.to_dict("records")
    rows[:500] = [{"size": row["size"], "sold": row["sold"]} for row in rows[:500]]
    path.write_text("\n\n".join(map(json.dumps, rows + 3 * rows[500:])))


def with_notes(path):
    NEW.assign(note='5" disk,\n\n"a"\nand so on').to_csv(path, index=False)


SMALL_DAYS = [line[:-10] + "01/02/2021" for line in LINES[1:]]
WHOLE_SIZES = [f"{400 + n % 200};1,5;13/02/2021" for n in range(900)]
FILES = {
    "plain": (text(*LINES), None),
    "cells with line breaks": (with_notes, None),
    "stray quotes": (text(f"{LINES[0]},x,x", *(f'{s},5" disk, "a,\nb" ' for s in LINES[1:])), None),
    "Windows": (text("A title", "", *LINES, end="\r\n", encoding="utf-16"), None),
    "joined": (text(*LINES, "", "# and", *LINES, *[",,"] * 3000), None),
    "empty rows": (text(*LINES, *[",,"] * 300, *LINES[1:], ",,"), None),
    "gzip": (lambda path: NEW.to_csv(path, compression="gzip"), None),
    "zip": (lambda path: NEW.to_csv(path, compression="zip", sep="\t"), None),
    "Parquet": (lambda path: NEW.assign(other=1).to_parquet(path, row_group_size=700), None),
    "JSON Lines": (sparse_json, None),
    "late comma": (text(WITH_COMMAS[0], *WHOLE_SIZES, *WITH_COMMAS[1:]), None),
    "early point": (
        text(WITH_COMMAS[0], "1.5;;", *[s.replace(",", ".") for s in WHOLE_SIZES], "1.250;;"),
        None,
    ),
    "doubtful mark": (text(*WITH_COMMAS, *WHOLE_SIZES, "1.250;north;"), "--data.decimal"),
    "two marks": (text(*WITH_COMMAS, "5,5;;", "500.25;north;"), "row 1303"),
    "late month first": (text(LINES[0], *SMALL_DAYS, "500,north,02/13/2021"), "--data.date_order"),
    "two date orders": (text(*LINES, *SMALL_DAYS, "500,north,02/13/2021"), "has both"),
    "text": (text(*LINES, "big,north,"), "row 1302"),
    "ragged": (text("A title", *LINES, "1,2,3,4"), "line 1303 has 4 cells"),
    "open quote": (text(*LINES[:700], '5,"north,', *LINES[700:]), "line 701"),
    "not Unicode": (text(*(s.replace("ö", "o") for s in LINES), "5,ö,", encoding="cp1252"), "text"),
    "missing column": (lambda path: NEW[["size", "sold"]].to_parquet(path), "lacks the column"),
    "other units": (lambda path: NEW.assign(size=NEW["size"] * 100).to_csv(path), "column size"),
    "sorted": (lambda path: NEW.sort_values(["town", "size"]).to_csv(path), None),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", slow_except(FILES, "cells with line breaks", "two date orders"))
def test_a_table_in_parts(run, tmp_path, name):
    write, refusal = FILES[name]
    write(tmp_path / "new")
    found = same_as_in_one_piece(pbprior.load(run), tmp_path / "new")
    assert refusal in found if refusal else found is None


@pytest.mark.slow
@pytest.mark.parametrize("output", [(), ("--output", "answers.csv")])
def test_a_refusal_at_the_last_row_leaves_no_answers(run, cli, output):
    text(*LINES, "big,north,")(Path("new.csv"))
    code, out, _ = cli("predict", "--model_dir", run, "--input=new.csv", *output)
    assert (code, out, [path.name for path in Path().iterdir()]) == (2, "", ["new.csv"])


@pytest.mark.slow
def test_arrays_in_parts(tmp_path):
    inputs, network = torch.randn(1500, 4), nn.Linear(4, 2)
    data = inputs[:200], inputs[:200, 0] > 0
    pbprior.certify(network, data, config=BRIEF, run_dir=tmp_path / "run", progress=False)
    model, new = pbprior.load(tmp_path / "run", network), inputs[200:].numpy()
    for array in (new, np.asfortranarray(new)):
        np.savez_compressed(tmp_path / "new.npz", version=3, rows=array)
        assert same_as_in_one_piece(model, tmp_path / "new.npz") is None
    new[1200, 1] = np.nan
    for array, refusal in ((new, "[1200]"), (new[:0], "[0] rows")):
        np.savez(tmp_path / "new.npz", array)
        assert refusal in same_as_in_one_piece(model, tmp_path / "new.npz")
    np.savez(tmp_path / "new.npz", np.array([{}, {}]))
    with pytest.raises(PBPriorError, match="no Python objects"):
        model.write_table(tmp_path / "new.npz", io.StringIO(), Reading(), False, "refuse")


@pytest.mark.slow
def test_images_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(new_inputs, "IMAGES", 25)
    images, labels = sample_arrays(60)
    folder = write_image_folder(tmp_path / "images", images, labels % 2)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 2))
    pbprior.certify(network, folder, config=BRIEF, run_dir=tmp_path / "run", progress=False)
    assert same_as_in_one_piece(pbprior.load(tmp_path / "run", network), folder) is None
