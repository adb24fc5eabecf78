"""`predict`, `.module`, model.pt2 and model.onnx give the same answers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

import pbprior
from pbprior.deploy.served import Table
from tests.risks.conftest import QUICK
from tests.support import slow_except

PRICE = {"kind": "absolute_error", "limit": 300}
KINDS = {
    "recall": {"target": {"positive": 2, "recall": 0.9}},
    "abstains": {"target": {"answered_error": 0.2}},
    "sets": {"target": {"coverage": 0.9}},
    "costs": {"risk": {"kind": "cost", "costs": {0: 1, 1: 1, 2: 20}}},
    "top_k": {"risk": {"kind": "top_k", "k": 2}},
    "number": {"risk": PRICE},
    "interval": {"risk": PRICE, "target": {"coverage": 0.9}},
}


def run(folder, model, data, **options):
    pbprior.certify(model, data, config=QUICK, run_dir=folder / "run", progress=False, **options)


@pytest.mark.parametrize("kind", slow_except(KINDS, "recall"))
def test_the_program_and_the_module_give_the_certified_answer(tmp_path, kind):
    inputs, is_number = torch.randn(2000, 2), KINDS[kind].get("risk") == PRICE
    signal = inputs[:, 0] + 0.6 * torch.randn(2000)
    labels = 1e9 + 100 * signal.double() if is_number else (signal > 0).long() + (signal > 1)
    model = nn.Linear(2, 1 if is_number else 3)
    run(tmp_path, model, (inputs, labels), **KINDS[kind])
    pbprior.export(tmp_path / "run", tmp_path / "out", model=model, progress=False)
    loaded, new = pbprior.load(tmp_path / "out", model), torch.randn(500, 2)
    expected = loaded.predict(new)
    for module in (loaded.module, torch.export.load(tmp_path / "out/model.pt2").module()):
        with torch.no_grad():
            found = module(new)
        if kind == "interval":
            assert found[:, 2:].numpy() == pytest.approx(loaded.intervals(new), abs=1e-3)
        if is_number:
            assert found[:, 0].numpy() == pytest.approx(expected, abs=1e-3)
            continue
        codes = [{None: -2, "not 2": -3}.get(answer, answer) for answer in expected.flat]
        assert found.get("top_k", found["prediction"]).flatten().tolist() == codes
        if kind == "sets":
            assert [row.nonzero()[:, 0].tolist() for row in found["set"]] == loaded.sets(new)
        elif kind != "top_k":
            assert (found["prediction"] != found["probabilities"].argmax(1)).any()


def test_the_served_module_encodes_a_table_bit_for_bit_as_training_does(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "town": random.choice(["a", "b", "c"], 300),
            "rent": np.where(random.random(300) < 0.3, np.nan, random.lognormal(6, 2, 300)),
            "home": random.choice(["owned", "rented"], 300),
            "large": 1.7e9 + random.normal(size=300),
            "tiny": 1e-12 * random.normal(size=300),
        }
    )
    run(tmp_path, None, frame.assign(y=frame.town == "a"), label="y")
    frame.loc[:3, "large"] = [np.nan, 0, 1e200, -1e200]
    frame.loc[0, "town"] = "unknown"
    loaded, encoded = pbprior.load(tmp_path / "run"), []
    loaded.module.register_forward_pre_hook(lambda _, given: encoded.extend(given))
    loaded.predict(frame)
    columns = json.loads((tmp_path / "run/preprocessing.json").read_text())["columns"]
    cells = [
        pd.Index(column["categories"]).get_indexer(frame[column["name"]])
        if "categories" in column
        else frame[column["name"]]
        for column in columns
    ]
    assert torch.equal(Table(columns)(torch.tensor(np.array(cells, float).T)), encoded[0])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["table", "npz"])
def test_onnx_tells_large_numbers_apart_in_a_single_column(tmp_path, form):
    seconds = 1.7e9 + np.random.default_rng(0).uniform(0, 200, 1000)
    late = 1 * (seconds > 1.7e9 + 90)
    if form == "table":
        data, config = pd.DataFrame({"0": seconds, "late": late}), {"label": "late"}
    else:
        data, config = tmp_path / "x.npz", {"standardise": True}
        np.savez(data, x=seconds[:, None], y=late)
    config = QUICK | {"data": config}
    pbprior.certify(None, data, config=config, run_dir=tmp_path / "run", progress=False)
    pbprior.export(tmp_path / "run", tmp_path / "out", format="onnx", dataset=data, progress=False)
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    found = session.run(["prediction"], {"0": seconds})[0].astype(int)
    assert (found == pbprior.load(tmp_path / "run").predict(seconds[:, None])).all()
    assert (found == late).mean() > 0.95
    assert not (tmp_path / "out/model.pt2").exists()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["categories alone", "named numbers"])
def test_onnx_takes_columns_by_name(tmp_path, form):
    values = np.random.default_rng(0).integers(20, size=(600, 4))
    frame, labels = pd.DataFrame(values / 20, columns=list("abcd")), values[:, 0] > 9
    if form == "categories alone":
        frame = frame.map("kind {}".format)
        model, data, options = None, frame.assign(y=labels), {"label": "y"}
    else:
        model, data, options = nn.Linear(4, 2), (frame, labels), {}
    run(tmp_path, model, data, **options)
    pbprior.export(tmp_path / "run", tmp_path / "out", model=model, format="onnx", dataset=data)
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    (found,) = session.run(["probabilities"], {n: c.to_numpy() for n, c in frame.items()})
    expected = pbprior.load(tmp_path / "run", model).probabilities(frame)
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_a_conversion_finds_the_repeats_that_the_run_found(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=1400), "town": random.choice(["a", "b"], 1400)})
    frame.loc[0, "town"] = "a long name, which pads the texts of its batch alone"
    frame = pd.concat([frame, frame.tail(200)], ignore_index=True).assign(y=lambda rows: rows.x > 0)
    run(tmp_path, None, frame, label="y")
    found = pbprior.export(tmp_path / "run", tmp_path / "out", format="onnx", dataset=frame)
    assert found.measured.assessment.distinct
    assert found.measured.assessment.distinct == found.unconverted.assessment.distinct


class Bag(nn.Embedding):
    def forward(self, tokens):
        return (super().forward(tokens) * (tokens > 0)[..., None]).sum(1)


def pad(items):
    sequences, labels = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(sequences, batch_first=True), torch.tensor(labels)


@pytest.mark.slow
def test_export_takes_the_collate_fn_of_certify(tmp_path):
    items = [(torch.randint(1, 20, (4 + n % 3,)) + 19 * (n % 2), n % 2) for n in range(300)]
    run(tmp_path, Bag(40, 2), items, collate_fn=pad)
    terms = {"model": Bag(40, 2), "format": "onnx", "dataset": items, "progress": False}
    pbprior.export(tmp_path / "run", tmp_path / "out", collate_fn=pad, **terms)
    served, original = pbprior.load(tmp_path / "out"), pbprior.load(tmp_path / "run", Bag(40, 2))
    assert (served.predict(items, pad) == original.predict(items, pad)).all()


@pytest.mark.parametrize("name", ["onnx", "onnx-int8"])
def test_a_stored_file_that_takes_floats_answers_as_it_did(name):
    folder = Path(__file__).parents[1] / "verification/format-3"
    found = pbprior.load(folder / name).predict(folder / "new.csv")
    assert found.tolist() == pd.read_csv(folder / f"{name}.csv").prediction.tolist()


@pytest.mark.slow
def test_predict_needs_no_lightning():
    folder = Path(__file__).parents[1] / "verification/format-3"
    script = (
        "import sys; sys.modules['lightning'] = None; "
        "from pbprior.__main__ import main; sys.exit(main(sys.argv[1:]))"
    )
    options = ["predict", "--model_dir", folder / "run", "--input", folder / "new.csv"]
    subprocess.run([sys.executable, "-c", script, *options], check=True)
