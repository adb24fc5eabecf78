"""A LightningDataModule as data, worker processes, and a Dataset's class names."""

import os
import random
from collections import Counter

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split
from torchvision import datasets, transforms

import pbprior
from pbprior import PBPriorError, SplitDataModule
from pbprior.__main__ import main
from pbprior.data.readers import images as image_files
from tests.api.conftest import QUICK
from tests.support import write_image_folder


def examples(count=200):
    """The first feature is the example's number, in thousandths."""
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    inputs[:, 0] = torch.arange(count) / 1000
    return inputs, (inputs[:, 1] > 0).long()


def datamodule(package=lightning):
    class Data(package.LightningDataModule):
        def prepare_data(self):
            self.all = TensorDataset(*examples())

        def setup(self, stage):
            if stage == "fit":
                self.train, self.val = random_split(self.all, [160, 40])
            if stage == "test":
                self.test = TensorDataset(*examples(50))

        def train_dataloader(self):
            return DataLoader(self.train, 16, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.val)

        def test_dataloader(self):
            return [DataLoader(self.test)]

    return Data()


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_a_datamodule_gives_its_training_set_test_set_and_batch_size(package):
    first, second = (SplitDataModule.from_dataset(datamodule(package)) for _ in range(2))
    assert (first.m, len(first.loaded.test), first.batch_size) == (160, 50, 16)
    assert first.sha256 == second.sha256
    assert SplitDataModule.from_dataset(datamodule(package), batch_size=7).batch_size == 7


def test_no_hook_reaches_the_users_datamodule(certify):
    theirs, met, sizes = datamodule(), [], set()

    class Looks(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            met.append(trainer.datamodule)
            sizes.add(len(batch[1]))

    config = QUICK | {"trainer": QUICK["trainer"] | {"callbacks": [Looks()]}}
    found = certify(nn.Linear(4, 2), theirs, config=config)
    assert (found.m, sizes) == (160, {16})
    assert found.best.test_error is not None
    assert met
    assert theirs not in met
    assert theirs.trainer is None


def test_a_datamodule_that_cannot_serve_is_told_why(certify):
    theirs = datamodule()
    theirs.train_dataloader = lambda: {"a": DataLoader(theirs.train), "b": DataLoader(theirs.val)}
    with pytest.raises(PBPriorError, match="train_dataloader returns a dict"):
        pbprior.audit(nn.Linear(4, 2), theirs)
    theirs.train_dataloader = lambda: 1 / 0
    with pytest.raises(PBPriorError, match="Your Data fails: ZeroDivisionError"):
        certify(nn.Linear(4, 2), theirs)


def noisy(x):
    return x + 0.1 * (torch.randn(4) + np.random.rand() + random.random())


def augmented(transform, workers, prior=None, loss=None):
    """A run whose SGD takes two epochs over 200 examples."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 2))
    config = QUICK | {
        "ks": [0.5],
        "data": {"batch_size": 20, "workers": workers},
        "sgd": {"target_error": None},
        "prior": QUICK["prior"] | (prior or {}),
        "trainer": QUICK["trainer"] | {"max_epochs": 2},
    }
    return pbprior.certify(
        network, examples(), config=config, augment=transform, loss=loss, progress=False
    )


def test_workers_change_no_bit_and_get_only_the_examples_of_their_run(tmp_path):
    def recorded(x):
        with (tmp_path / "log").open("a") as file:
            file.write(f"{os.getpid()} {round(x[0].item() * 1000)}\n")
        return noisy(x)

    prior = {"kind": "continued", "epochs": 1}
    alone, helped = augmented(noisy, 0, prior), augmented(recorded, 2, prior)
    assert (alone.rows, alone.sgd) == (helped.rows, helped.sgd)  # They hash the weights.
    processes, met = np.loadtxt(tmp_path / "log", dtype=int).T
    assert len(set(processes)) > 2
    # The full run comes last, so before its 400 examples the transform has met S_k alone.
    prior_set = SplitDataModule.from_dataset(examples()).order[:100].tolist()
    assert set(met[:-400]) == set(prior_set)


@pytest.mark.slow
def test_workers_leave_our_own_recipe_as_it_is(certify, digits):
    config = QUICK | {"sgd": {"augment": {"shift": 1}}, "network": {"init_args": {"hidden": [4]}}}
    found = [certify(None, digits, config=config | {"data": {"workers": n}}) for n in (0, 2)]
    assert found[0].rows == found[1].rows


def test_a_mirrored_run_repeats_the_full_runs_augmentations():
    draws = []

    def recorded(x):
        draws.append(torch.rand(()).item())
        return x

    augmented(recorded, 0, {"kind": "continued", "order": "mirrored", "epochs": 2})
    before, full_run = set(draws[:-400]), set(draws[-400:])
    assert len(full_run) == 400
    assert full_run <= before


def test_an_exception_in_a_worker_is_shown_as_the_users():
    last = SplitDataModule.from_dataset(examples()).examples.inputs(torch.tensor([99]))[0]

    def picky(x):
        return 1 / 0 if torch.equal(x, last) else x

    with pytest.raises(PBPriorError, match=r"fails in picky .*ZeroDivisionError"):
        augmented(picky, 2, loss=functional.cross_entropy)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    labels = np.arange(120) % 2
    images = np.random.default_rng(0).integers(0, 50, (120, 4, 4, 3)) + 200 * labels.reshape(
        -1, 1, 1, 1
    )
    names = np.array(["cracked", "intact"])[labels]
    return write_image_folder(tmp_path_factory.mktemp("tiles"), images.astype(np.uint8), names)


@pytest.mark.slow
def test_an_image_is_decoded_once_if_it_can_be_kept(certify, folder, monkeypatch):
    def counted(path, *args):
        counts[path] += 1
        return decode(path, *args)

    counts, decode = Counter(), image_files.decode
    monkeypatch.setattr(image_files, "decode", counted)
    config = QUICK | {"network": {"init_args": {"hidden": []}}}
    kept = certify(None, folder, config=config | {"data": {"image_size": 4}})
    assert set(counts.values()) == {1}
    monkeypatch.setattr(image_files, "KEPT_BYTES", 0)
    read = certify(None, folder, config=config | {"data": {"image_size": 4, "workers": 2}})
    assert max(counts.values()) > 2
    assert read.rows == kept.rows


def test_a_datasets_classes_name_the_labels(certify, folder, tmp_path):
    images = datasets.ImageFolder(folder, transforms.ToTensor())
    loader = DataLoader(Subset(images, range(1, 120)))
    config = QUICK | {"prior": {"min_steps": 60}, "target": {"positive": 1, "recall": 0.5}}
    network = pbprior.networks.FullyConnected((3, 4, 4), 2, [])
    found = certify(network, loader, config=config, run_dir=tmp_path / "run")
    assert list(found.data["classes"]) == ["cracked", "intact"]
    assert "intact" in (tmp_path / "run/report.html").read_text()
    loaded = pbprior.load(tmp_path / "run")
    assert loaded.classes == [0, 1]
    assert loaded.certificate.rule.positive == 1
    assert set(loaded.predict(images).tolist()) == {0, 1}

    inputs, labels = next(iter(DataLoader(loader.dataset, 119)))
    np.savez(tmp_path / "same.npz", x=inputs.numpy(), y=labels.numpy())
    assert (
        main(["validate", f"--run_dir={tmp_path}/run", f"--data.source={tmp_path}/same.npz"]) == 0
    )


def test_names_are_left_out_where_the_labels_were_changed(folder):
    flipped = datasets.ImageFolder(folder, transforms.ToTensor(), lambda label: 1 - label)
    assert SplitDataModule.from_dataset(flipped).loaded.classes == ("0", "1")
