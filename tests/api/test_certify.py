import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file
from scipy.stats import norm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pbprior
from pbprior import PBPriorError
from pbprior.certificate.verification import verify
from pbprior.data.readers import datasets
from pbprior.networks import forward
from pbprior.posterior.certifier import RowCertifier
from pbprior.run_folder import RunFolder
from tests.support import same_tensors, sample_arrays, slow_except, write_image_folder
from tests.zoo import NETWORKS, TakesKeywords, dicts

EXAMPLES = [
    pytest.param(p, marks=[pytest.mark.download] if p.stem in ("images", "text") else [])
    for p in sorted(Path(__file__).parents[2].glob("docs/examples/*.py"))
    if not p.name.startswith(("my_", "stock_"))  # These have tests of their own.
]
RELEASED = sorted((Path(__file__).parents[1] / "released").glob("*/*.py"))


def noise(rows=120, columns=4, classes=2):
    return torch.randn(rows, columns), torch.arange(rows) % classes


@pytest.mark.parametrize("name", slow_except(NETWORKS, "mlp", "cnn", "lstm"))
@pytest.mark.usefixtures("unfused")
def test_every_architecture_is_certified_and_left_unchanged(certify, tmp_path, name):
    case = NETWORKS[name]
    network, inputs = case.network(), case.inputs(120)
    before, state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    labels = torch.arange(120) % 2
    options = {"parameters": case.random, "pretrained": case.pretrained}
    certificate = certify(network, (inputs, labels), run_dir=tmp_path, **options)
    assert 0.5 < certificate.bound <= 1
    assert verify(tmp_path).certificate.rows == certificate.rows
    assert same_tensors(network.state_dict(), before)
    assert network.training
    assert torch.equal(torch.get_rng_state(), state)

    # The stored prior loads into a new network, buffers and all, and makes the counted errors.
    prior, _ = RunFolder(tmp_path).load_distributions(certificate.best, case.network())
    data = pbprior.SplitDataModule.from_dataset((inputs, labels))
    x, y = data.bound_set(0.5).batch(torch.arange(60))
    assert (
        forward.logits(prior.network, x).argmax(1) != y
    ).sum() == certificate.best.holdout_errors


def test_the_bound_is_above_the_true_risk_and_close_to_it(tmp_path):
    """Two Gaussian classes, where a linear rule's error is known in closed form."""
    labels = torch.randint(2, (6000,))
    inputs = torch.randn(6000, 5) + (2 * labels[:, None] - 1) * 0.5
    options = {"config": {"certify": "all"}, "run_dir": tmp_path}
    certificate = pbprior.certify(nn.Linear(5, 1), (inputs, labels), [0.5], **options)
    stored = load_file(tmp_path / "k0.5/posterior.safetensors")
    w, b = (
        stored[f"mean.{name}"] + stored[f"std.{name}"] * torch.randn(2000, size)
        for name, size in (("weight", 5), ("bias", 1))
    )
    true_risk = norm.cdf(-(0.5 * w.sum(1) + torch.cat([b, -b], 1).T) / w.norm(dim=1)).mean()
    assert true_risk < certificate.bound < true_risk + 0.04


@pytest.mark.slow
def test_every_form_of_the_same_data_gives_the_same_certificate(certify, monkeypatch):
    inputs, labels = noise(300)
    network = nn.Linear(4, 2)
    expected = certify(network, (inputs, labels)).rows
    forms = [
        (inputs.double().numpy(), labels.tolist()),
        (inputs.tolist(), labels.float().unsqueeze(1)),
        (inputs, np.array(["cat", "dog"])[labels]),
        (inputs, nn.functional.one_hot(labels)),
        TensorDataset(inputs, labels),
        DataLoader(TensorDataset(inputs, labels), batch_size=7, shuffle=True),
        [(x.numpy(), int(y)) for x, y in zip(inputs, labels, strict=True)],
    ]
    assert all(certify(network, form).rows == expected for form in forms)
    monkeypatch.setattr(datasets, "KEPT_BYTES", 0)
    assert certify(network, TensorDataset(inputs, labels)).rows == expected
    assert certify(network, (inputs, labels), seed=1).rows != expected


@pytest.mark.slow
def test_items_may_be_dicts_or_longer_tuples(certify):
    network, inputs, labels = TakesKeywords(), dicts(120), torch.arange(120) % 3
    items = [
        {"a": inputs["a"][i], "label": labels[i], "b": inputs["b"][i].tolist()} for i in range(120)
    ]
    expected = certify(network, (inputs, labels)).rows
    assert certify(network, items).rows == expected
    assert certify(network, TensorDataset(inputs["a"], inputs["b"], labels)).rows == expected


def test_it_prints_in_a_terminal_and_a_notebook(certify):
    certificate = certify(nn.Linear(4, 2), noise(), np.array([0.25, 0.5]), 0.1, test=noise())
    certificate.data["name"] = "<b>"
    assert [row.k for row in certificate.rows] == [0.25, 0.5]
    assert certificate.best.test_error is not None
    assert "With probability at least 90%" in str(certificate)
    assert "<table>" in certificate._repr_html_()
    assert "examples of &lt;b&gt;" in certificate._repr_html_()


class Jitters(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(1), y


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x, y[:-1]), "one label for each row"),
        (lambda x, y: (x[:10], y[:10]), "too few for any bound"),
        (lambda x, y: (x, y * 0), "single class"),
        (lambda x, y: (x, x[:, 0]), "looks continuous"),
        (lambda x, y: (x, y / y), "label is missing"),
        (lambda x, y: (x, x > 0), "multi-label"),
        (lambda x, y: (x / y[:, None], y), "infinite or NaN"),
        (lambda x, y: (np.full((120, 4), "a"), y), "arrays of numbers"),
        (lambda x, y: TensorDataset(x), r"\(input, label\)"),
        (lambda x, y: [(x[0, : 1 + i % 2], i % 2) for i in range(50)], "one shape"),
        (Jitters, "pass the random ones as augment"),
    ],
)
def test_bad_data_is_named(certify, change, message):
    with pytest.raises(PBPriorError, match=message):
        certify(nn.Linear(4, 2), change(*noise()))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"bound": {"inequality": "pinsker"}}, "pinsker"),
        ({"sgd": {"rate": 1}}, "rate"),
        ({"data": {"label": "y"}}, "data.label"),
        ({"trainer": {"epochs": 1}}, "trainer.epochs"),
        ({"trainer": {"max_steps": 2}}, "first epoch"),
        ("tabel", "The presets are"),
    ],
)
def test_bad_settings_are_named(certify, config, message):
    with pytest.raises(PBPriorError, match=message):
        certify(nn.Linear(4, 2), noise(), config=config)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_in_the_docs_give_useful_bounds(path, tmp_path, monkeypatch):
    if any(path.read_bytes() == old.read_bytes() for old in RELEASED):
        pytest.skip("tests/released runs the same file")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [path.name])
    if path.stem == "images":
        images, labels = sample_arrays(800)
        folder = write_image_folder(tmp_path / "digits", images[labels < 2], labels[labels < 2])
        monkeypatch.setattr("sys.argv", [path.name, str(folder)])
    assert runpy.run_path(str(path), run_name="__main__")["certificate"].bound < 0.3


def test_an_interrupted_run_resumes_to_the_same_certificate(certify, tmp_path, monkeypatch):
    data, model, real = noise(), nn.Linear(4, 2), RowCertifier.evidence
    unbroken = certify(model, data)
    monkeypatch.setattr(RowCertifier, "evidence", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        certify(model, data, run_dir=tmp_path)
    with pytest.raises(PBPriorError, match="resume=True"):
        certify(model, data, run_dir=tmp_path)
    with pytest.raises(PBPriorError, match="no longer computes"):
        certify(nn.Linear(4, 3), data, run_dir=tmp_path, resume=True)
    monkeypatch.setattr(RowCertifier, "evidence", real)
    monkeypatch.setattr(Trainer, "fit", None)
    for _ in range(2):  # A script that is run again initialises its model again.
        assert certify(nn.Linear(4, 2), data, run_dir=tmp_path, resume=True) == unbroken
    with pytest.raises(PBPriorError, match="certified another network"):
        certify(nn.Linear(4, 3), data, run_dir=tmp_path, resume=True)


def test_a_split_in_the_settings_cannot_be_overruled_silently(certify):
    data = pbprior.SplitDataModule.from_dataset(noise())
    with pytest.raises(PBPriorError, match="Give it to the DataModule"):
        certify(nn.Linear(4, 2), data, config={"data": {"split_order": "legacy"}})
