"""model.onnx gives the answers that its certificate counted."""

import json
import runpy
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from onnxruntime import quantization
from PIL import Image
from torch import nn

import pbprior
from pbprior import PBPriorError
from pbprior.__main__ import main
from tests.exports.conftest import bound_rows, columns_of
from tests.risks.conftest import QUICK, houses, others
from tests.support import sample_arrays, slow_except, write_image_folder

pytestmark = pytest.mark.usefixtures("untraced")
PRICE = {"kind": "absolute_error", "limit": 300}


def exported(folder, frame, label, form="onnx", classifier="best", config=None, **options):
    frame = frame.drop(columns=others(*np.ravel(label)), errors="ignore")
    options |= {"config": QUICK | (config or {}), "progress": False}
    pbprior.certify(None, frame, label=label, run_dir=folder / "run", **options)
    terms = {"format": form, "dataset": frame, "progress": False}
    found = pbprior.export(folder / "run", folder / "out", classifier, **terms)
    assert main(["verify", str(folder / "out"), "--model", str(folder / "out/model.onnx")]) == 0
    assert pbprior.load(folder / "out").certificate.bound == found.bound
    return found


def confusion(certificate, labels, answers):
    place = {name: n for n, name in enumerate(certificate.data["classes"])}
    place |= {"": -2} | {f"not {name}": -3 for name in place}
    return Counter(zip(map(place.get, labels), map(place.get, answers), strict=True))


def stored_confusion(certificate):
    return {(label, answer): n for label, answer, n in certificate.measured.assessment.confusion}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "onnx-int8"])
def test_the_tutorials_model_reproduces_its_counts(cli, tmp_path, serve, form):
    runpy.run_path(Path(__file__).parents[2] / "docs/make_loans.py")
    fit = "fit --config table --data.source loans.csv --data.label default --run_dir run"
    assert cli(*fit.split(), "--target.positive=yes", "--target.recall=0.9")[0] == 0
    (tmp_path / "loans.csv").rename(tmp_path / "moved.csv")
    code, out, _ = cli("export", "--run_dir=run", f"--format={form}", "--data.source=moved.csv")
    assert code == 0
    assert "ONNX file of the prior's network" in out.splitlines()[0]
    assert "spends δ anew" in cli("verify", f"run/export-best-{form}", "--details", "true")[1]
    folder = tmp_path / f"run/export-best-{form}"
    certificate = pbprior.load(folder).certificate
    rows = pd.read_csv(tmp_path / "moved.csv").iloc[bound_rows(certificate)]
    found = serve(folder, columns_of(rows))
    assert list(found) == ["prediction", "probabilities"]
    for answers in found["prediction"]:
        assert confusion(certificate, rows["default"], answers) == stored_confusion(certificate)
        assert (answers[rows["default"] == "yes"] == "yes").mean() > 0.9
    highest = found["probabilities"][0].argmax(1)
    assert highest[rows["default"] == "yes"].mean() < 0.85


RULES = {
    "abstains": {"target": {"answered_error": 0.2}},
    "one of many": {"target": {"positive": "b", "recall": 0.7}},
    "drawn": {"classifier": "drawn"},
    "drawn in 8 bits": {"classifier": "drawn", "form": "onnx-int8"},
    "costs": {"risk": {"kind": "cost", "costs": {"a": 9, "b": 1, "c": 1, "d": 4}}},
    "top_k": {"risk": {"kind": "top_k", "k": 2}},
    "sets": {"target": {"coverage": 0.9}},
}


@pytest.mark.parametrize("name", slow_except(RULES, "abstains"))
def test_each_rule_is_inside_the_file(tmp_path, serve, name):
    frame = houses(1000)
    certificate = exported(tmp_path, frame, "grade", **RULES[name])
    rows, assessment = frame.iloc[bound_rows(certificate)], certificate.measured.assessment
    found, labels = serve(tmp_path / "out", columns_of(rows)), rows.grade.to_numpy(str)
    for way, answers in enumerate(found["prediction"]):
        assert confusion(certificate, labels, answers) == stored_confusion(certificate)
        if name == "top_k":
            missed = ~(found["top_k"][way] == labels[:, None]).any(1)
            assert missed.sum() == assessment.tallies["risk"].events
        if name == "sets":
            held = found["set"][way][np.arange(len(rows)), np.searchsorted(list("abcd"), labels)]
            assert (~held).sum() == assessment.tallies["uncovered"].events
    loaded = pbprior.load(tmp_path / "out").predict(rows).reshape(len(rows), -1)[:, 0]
    assert [answer or "" for answer in loaded] == list(found["prediction"][0])
    if name in ("abstains", "one of many", "costs"):
        assert (np.array(list("abcd"))[found["probabilities"][0].argmax(1)] != answers).any()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "onnx-int8"])
def test_a_regression_reproduces_its_misses_and_its_coverage(tmp_path, serve, form):
    frame = houses(1500)
    options = {"risk": PRICE, "target": {"coverage": 0.8}, "by": "region"}
    certificate = exported(tmp_path, frame, "price", form, **options)
    rows, assessment = frame.iloc[bound_rows(certificate)], certificate.measured.assessment
    found, prices = serve(tmp_path / "out", columns_of(rows)), rows.price.to_numpy()
    for predicted, lower, upper in zip(*found.values(), strict=True):
        misses = np.minimum(abs(predicted - prices), 300) / 300
        assert misses.mean() == pytest.approx(assessment.summary["mean"], rel=1e-5)
        assert ((prices < lower) | (prices > upper)).sum() == assessment.tallies["uncovered"].events
    ends = pbprior.load(tmp_path / "out").intervals(rows)
    assert ends == pytest.approx(np.c_[found["lower"][0], found["upper"][0]], abs=1e-3)


@pytest.mark.slow
def test_several_labels_and_groups(tmp_path, serve):
    frame = houses(900).assign(street=np.arange(900) // 3)
    certificate = exported(tmp_path, frame, ["big", "old"], risk="hamming", group="street")
    answers = serve(tmp_path / "out", columns_of(frame))["prediction"][0]
    assert (answers == pbprior.load(tmp_path / "run").predict(frame)).all()
    assert certificate.measured.assessment.tallies == certificate.unconverted.assessment.tallies


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "onnx-int8"])
def test_an_image_folder_with_its_backbone_inside(cli, tmp_path, serve, backbone, form):
    images, labels = sample_arrays(300)
    write_image_folder(tmp_path / "images", images, labels % 3)
    fit = "fit --config images --data.source images --data.image_size 32 --run_dir run"
    assert cli(*fit.split(), "--data.backbone", backbone, "--posterior.steps=2")[0] == 0
    assert cli("export", "--run_dir=run", "--output=out", "--format", form)[0] == 0
    model = pbprior.load(tmp_path / "out")
    paths = np.array(sorted((tmp_path / "images").glob("*/*")))
    rows = bound_rows(model.certificate)
    pixels = [Image.open(path).convert("RGB").resize((32, 32)) for path in paths[rows]]
    for answers in serve(tmp_path / "out", {"images": np.array(pixels)})["prediction"]:
        found = confusion(model.certificate, [path.parent.name for path in paths[rows]], answers)
        assert found == stored_confusion(model.certificate)
    assert list(model.predict(tmp_path / "images")[rows].astype(str)) == list(answers)


@pytest.mark.slow
def test_gaps_and_spellings_are_read_as_predict_reads_them(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "prediction": np.where(random.random(600) < 0.2, np.nan, random.lognormal(size=600)),
            "mean": random.normal(size=600),
            "town": random.choice(["São Paulo", "a.c", "(x", "1.5", "7", "true", ""], 600),
            "zip": random.choice(["02134", "00501", "90210"], 600),
        }
    )
    exported(tmp_path, frame.assign(y=(frame.town > "a") ^ (frame["mean"] > 1)), "y")
    towns = [
        " São  Paulo ",
        "Sa\u0303o Paulo",
        "são paulo",
        "abc",
        "a.c",
        "(x",
        "1.50",
        "15",
        "7.0",
    ]
    towns += ["07", "TRUE", "", " ", "N/A", "null", "nan", "new", "a.c\u200b", "7\n"]
    towns += ["a\u200f.c", "São\x0bPaulo", "(\ufeffx\x1a", "São \x1fPaulo"]
    new = pd.DataFrame({"town": towns})
    new["zip"] = np.resize(["2134", "02134", "501.0", "", "21340", "90210"], len(new))
    new["prediction"] = np.resize([np.nan, 0, 1e30, -3, 2], len(new))
    new["mean"] = np.resize([1, np.nan, -1e9], len(new))
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    feed = {n: c.to_numpy(float if c.dtype == float else object) for n, c in new.items()}
    found = session.run(["prediction_", "probabilities"], feed)[1]
    assert found == pytest.approx(pbprior.load(tmp_path / "run").probabilities(new), abs=1e-5)
    assert len(np.unique(found[:, 0].round(5))) > 12


@pytest.mark.slow
def test_the_count_is_of_the_cells_as_the_file_writes_them(cli, tmp_path, serve):
    """The file knows 1,000 for the category 1000, and does not know 1E2 for 100."""
    plans = np.resize(["1,000", "1E2", "basic", "5,000", "0.00001"], 1000)
    frame = pd.DataFrame({"plan": plans, "rate": [f"{n % 7}%" for n in range(1000)]})
    frame = frame.assign(y=np.resize(list("abcde"), 1000))
    frame.to_csv(tmp_path / "plans.csv", index=False)
    fit = "fit --config table --data.source plans.csv --data.label y --ks [0.5] --run_dir run"
    fit += " --data.independent true"
    assert cli(*fit.split(), "--data.categorical=plan", "--prior.epochs=12")[0] == 0
    assert "rate as a share" in cli("export", "--run_dir=run", "--output=out", "--format=onnx")[1]
    certificate = pbprior.load(tmp_path / "out").certificate
    rows = frame.assign(rate=np.arange(1000) % 7 / 100).iloc[bound_rows(certificate)]
    answers = serve(tmp_path / "out", columns_of(rows))["prediction"][0]
    assert confusion(certificate, rows.y, answers) == stored_confusion(certificate)
    assert set(rows.plan[answers != rows.y]) == {"1E2"}
    assert certificate.unconverted.errors == 0


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(6, 3)

    def forward(self, words, extras):
        return self.head(
            torch.cat([self.embedding(words).mean(1), extras.view(len(extras), 2)], 1)
        ).softmax(1)


class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > -1e9 else 2 * inputs)


def own_run(folder, model, inputs, **options):
    labels = (inputs["extras"] if isinstance(inputs, dict) else inputs)[:, 0].round().long() % 2
    pbprior.certify(
        model, (inputs, labels), config=QUICK, run_dir=folder, progress=False, **options
    )
    return {"model": model, "dataset": (inputs, labels), "format": "onnx", "progress": False}


@pytest.mark.slow
def test_your_own_network_with_several_inputs_needs_no_class_once_converted(tmp_path):
    inputs = {"words": torch.randint(5, (400, 7)), "extras": torch.rand(400, 2)}
    terms = own_run(tmp_path / "run", Reader(), inputs, target={"positive": 1, "recall": 0.5})
    found = pbprior.export(tmp_path / "run", tmp_path / "out", **terms)
    assert found.rule.threshold == pytest.approx(
        found.unconverted.assessment.rule.threshold, abs=1e-3
    )
    served, original = pbprior.load(tmp_path / "out"), pbprior.load(tmp_path / "run", Reader)
    assert served.probabilities(inputs) == pytest.approx(original.probabilities(inputs), abs=1e-5)


class Saturates(nn.Linear):
    def forward(self, inputs):
        return (1000 * super().forward(inputs)).softmax(1)


@pytest.mark.slow
@pytest.mark.parametrize("target", [{"positive": 1, "recall": 0.3}, {"coverage": 0.3}])
def test_probabilities_of_exactly_0_and_1_get_the_answers_of_the_original(tmp_path, target):
    inputs = torch.rand(400, 2)
    terms = own_run(tmp_path / "run", Saturates(2, 2), inputs, target=target)
    pbprior.export(tmp_path / "run", tmp_path / "out", **terms)
    served, original = (
        pbprior.load(tmp_path / "out"),
        pbprior.load(tmp_path / "run", terms["model"]),
    )
    assert (served.probabilities(inputs) == 0).any()
    assert (served.predict(inputs) == original.predict(inputs)).all()
    if "coverage" in target:
        assert served.sets(inputs) == original.sets(inputs)


@pytest.mark.slow
def test_the_sgd_solution_is_compared_in_its_converted_form(tmp_path):
    terms = own_run(tmp_path / "run", nn.Linear(2, 2), torch.rand(400, 2)) | {"format": "onnx-int8"}
    new = torch.rand(3000, 2)
    found = pbprior.export(tmp_path / "run", tmp_path / "out", "sgd", unlabelled=new, **terms)
    pbprior.export(
        tmp_path / "run", tmp_path / "other", found.measured.origin, model=terms["model"]
    )
    reference = pbprior.load(tmp_path / "other", terms["model"]).predict(new)
    differing = pbprior.load(tmp_path / "out").predict(new) != reference
    assert 0 < differing.sum() == found.disagreement.disagreements


@pytest.mark.slow
def test_what_cannot_be_converted_or_counted_is_refused_and_leaves_no_folder(tmp_path, monkeypatch):
    def refused(run, words, **terms):
        with pytest.raises(PBPriorError, match=words):
            pbprior.export(tmp_path / run, tmp_path / "out", **terms)
        assert not (tmp_path / "out").exists()

    inputs = torch.rand(300, 2)
    refused(
        "odd",
        "cannot be converted.*ata-dependent",
        **own_run(tmp_path / "odd", Branching(2, 2), inputs),
    )
    terms = own_run(tmp_path / "run", nn.Linear(2, 2), inputs)
    refused("run", "Give it again", **terms | {"dataset": None})
    refused("run", "data differs", **terms | {"dataset": (inputs + 1, terms["dataset"][1])})
    refused("run", "Give torch, onnx or onnx-int8", **terms | {"format": "tflite"})
    free = own_run(tmp_path / "free", nn.Linear(2, 2), inputs, ks=[0])
    refused("free", "empty at k = 0", **free | {"format": "onnx-int8"})
    real = onnxruntime.InferenceSession.run

    def with_other_answers(session, names, feed):
        first, *rest = real(session, names, feed)
        return [np.where(first == "0", "1", "0") if first.dtype == object else first, *rest]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", with_other_answers)
    refused("run", "other answers than those that were counted", **terms)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    refused("run", r'pip install "\.\[onnx\]"', **terms)


@pytest.mark.slow
def test_the_counts_are_the_files_and_its_scales_come_from_s_k_alone(tmp_path, monkeypatch):
    seen, real = [], quantization.quantize_static

    def ruined(given, found, reader, **options):
        batches = list(iter(reader.get_next, None))
        seen.extend(row for batch in batches for row in batch["inputs"].tolist())
        reader.get_next = partial(next, iter(batches), None)
        model = onnx.load(given)
        weights = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
        weights.raw_data = (-np.frombuffer(weights.raw_data, np.float32)).tobytes()
        real(model, found, reader, **options)

    monkeypatch.setattr(quantization, "quantize_static", ruined)
    inputs = torch.rand(400, 20)
    terms = own_run(tmp_path / "run", nn.Linear(20, 2), inputs) | {"format": "onnx-int8"}
    found = pbprior.export(tmp_path / "run", tmp_path / "out", **terms)
    assert found.bound > 0.5 > found.unconverted.bound
    assert sorted(seen) == sorted(np.delete(inputs.numpy(), bound_rows(found), 0).tolist())
    # Nor can the float network's better counts be put in their place unnoticed.
    record = json.loads((tmp_path / "out/certificate.json").read_text())
    record["bound"] = record["measured"]["bound"] = found.unconverted.bound
    (tmp_path / "out/certificate.json").write_text(json.dumps(record))
    with pytest.raises(PBPriorError, match="the evidence gives"):
        pbprior.load(tmp_path / "out")
