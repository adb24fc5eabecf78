"""What the CIFAR-10 presets rest on: cached features, fixed filters, families and random labels."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import chisquare

import pbprior
from pbprior.data.readers import images, published
from pbprior.data.readers.backbone import Backbone
from pbprior.data.readers.sources import load_source
from pbprior.data.reading import Reading
from pbprior.networks import Scattering
from pbprior.networks import filters as scattering
from pbprior.presets import families, read_config, size_of
from tests.cli.conftest import cli  # noqa: F401
from tests.support import write_image_folder

IMAGES = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(40) // 20


@pytest.fixture
def cifar(tmp_path, monkeypatch):
    """What torchvision's class gives, for made-up images."""

    def read(root, train):
        return SimpleNamespace(data=IMAGES, targets=LABELS.tolist(), classes=["0", "1"])

    read.base_folder = "batches"
    (tmp_path / "data/batches").mkdir(parents=True)
    monkeypatch.setattr(published, "_torchvision", lambda _: read)
    return str(tmp_path / "data")


def test_a_killed_extraction_resumes_and_a_changed_image_is_not_stale(
    tmp_path, backbone, monkeypatch
):
    folder, seen, real = (
        write_image_folder(tmp_path / "images", IMAGES, LABELS),
        [],
        Backbone.forward,
    )

    def features(most=99, **options):
        def counting(self, images):
            seen.extend([1] * len(images) * (len(images) == 10))  # Its signature takes 2.
            if len(seen) > most:
                raise KeyboardInterrupt
            return real(self, images)

        seen.clear()
        monkeypatch.setattr(Backbone, "forward", counting)
        terms = {"backbone": backbone, "image_size": 32, "cache": str(tmp_path / "cache")}
        return load_source(
            str(folder), Reading(**terms | {"features": "last"} | options)
        ).train.values

    monkeypatch.setattr(images, "_CACHED_TOGETHER", 10)
    with pytest.raises(KeyboardInterrupt):
        features(most=25)
    resumed = features()
    assert len(seen) == 20
    assert torch.equal(resumed, features(cache=None))
    next((tmp_path / "cache").glob("*.safetensors")).write_bytes(b"damaged")
    assert torch.equal(resumed, features())
    write_image_folder(folder, 255 - IMAGES[:1], [0])
    assert (features() != resumed).any(1).nonzero().flatten().tolist() == [0]
    assert len(seen) == 10
    for other in ({"image_size": 48}, {"features": "stages"}):
        features(**other)
        assert len(seen) == 40
    monkeypatch.setattr(Backbone, "_signature", lambda *_: [1.0] * 16)  # As with other code.
    features()
    assert len(seen) == 40


@pytest.mark.parametrize("order", [None, "legacy", "hashed"])
def test_the_bound_set_of_cifar_takes_no_part_in_scaling_features(
    backbone, cifar, order, monkeypatch
):
    def loaded():
        terms = {"backbone": backbone, "image_size": 32, "split_order": order}
        data = pbprior.SplitDataModule("cifar10", cifar, **terms)
        return data, data.prior_set(0).inputs(torch.arange(10))

    data, before = loaded()
    changed = IMAGES.copy()
    changed[data.order[10:]] = 0
    monkeypatch.setitem(globals(), "IMAGES", changed)
    torch.testing.assert_close(loaded()[1], before)


def test_the_last_features_need_no_other_image_and_no_files(tmp_path, backbone, cifar):
    terms = {"backbone": backbone, "image_size": 48, "features": "last"}
    folder = write_image_folder(tmp_path / "images", IMAGES[10:], LABELS[10:])
    from_files = load_source(str(folder), Reading(**terms))
    whole = load_source("cifar10", Reading(root=cifar, **terms))
    assert from_files.set_aside == whole.set_aside == 0
    torch.testing.assert_close(from_files.train.values, whole.train.values[10:], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["transfer-cifar10", "data-free-cifar10"])
def test_the_presets_run_on_torchvisions_data(cli, tmp_path, backbone, cifar, preset):  # noqa: F811
    quick = ["--posterior.steps=3", "--monte_carlo.max_trials=100", "--run_dir=run"]
    quick += [f"--data.backbone={backbone}"] * (preset == "transfer-cifar10")
    code, out, _ = cli("fit", "--config", preset, *quick)
    assert code == 0
    assert "the 40 examples of CIFAR-10" in out
    assert "fixed in advance" in out
    assert cli("validate", "--run_dir=run")[0] == 0
    assert cli("export", "--run_dir=run", "--format=onnx", "--classifier=drawn")[0] == 0


def test_scattering_is_the_same_for_a_mirror_image_and_for_no_other():
    filters, images = Scattering((3, 32, 24), 10).filters, torch.rand(4, 3, 32, 24)
    torch.testing.assert_close(filters(images), filters(images.flip(3)), atol=1e-5, rtol=0)
    assert (filters(images) - filters(images.flip(2))).abs().max() > 0.01
    assert (filters(images).std(0) > 1e-5).all()


def dotted(config):
    return pd.json_normalize(config).to_dict("records")[0]


@pytest.mark.parametrize(("name", "bits"), [("transfer-cifar10", 61), ("data-free-cifar10", 109)])
def test_each_preset_lies_in_the_family_that_was_fixed_for_it(name, bits):
    given, ranges = dotted(read_config(name)), families()[name]["ranges"]
    given |= {
        "scales": scattering._SCALES,
        "orientations": scattering._ANGLES,
        "finest_wavelength": scattering._WAVELENGTH,
        "envelope_in_wavelengths": scattering._ENVELOPE,
        "elongation": scattering._ELONGATION,
        "floor": scattering._FLOOR,
        "pooling_width_in_cells": scattering._POOLING_WIDTH,
        "second_order_weight": scattering._SECOND_ORDER,
        "colour_edge_weight": scattering._COLOUR_EDGES,
        "colour_weight": scattering._COLOUR,
        "brightness_weight": scattering._BRIGHTNESS,
    }
    for key in ranges.keys() & given.keys() - {"data.backbone"}:
        if isinstance(values := ranges[key], dict):
            values = np.arange(values["from"], values["to"] + 1e-9, values["step"]).round(8)
        assert given[key] in values, key
    assert given["family_size"] == size_of(ranges) == 2**bits


def test_random_labels_are_uniform_unrelated_and_leave_the_callers_alone():
    labels = torch.arange(3000) % 3
    data = pbprior.SplitDataModule.from_dataset((torch.rand(3000, 2), labels), random_labels=True)
    pairs = (3 * labels + data.loaded.train.labels).bincount()
    assert chisquare(pairs.numpy()).pvalue > 0.01
    assert torch.equal(labels, torch.arange(3000) % 3)


@pytest.mark.slow
def test_with_random_labels_the_training_error_falls_and_the_bound_does_not(cli, digits, tmp_path):  # noqa: F811
    fit = "fit --ks [0,0.5] --data.random_labels true --sgd.target_error 0.3 --run_dir run"
    quick = "--trainer.max_epochs 400 --posterior.steps 40 --monte_carlo.max_trials 3000"
    assert "with random labels" in cli(*fit.split(), *quick.split(), "--data.source", digits)[1]
    record = json.loads((tmp_path / "run/certificate.json").read_text())
    assert record["sgd"]["training_error"] <= 0.3
    assert record["bound"] >= 0.9
    assert any("drawn uniformly" in line for line in record["assumptions"])
    assert cli("validate", "--run_dir=run")[0] == 0
