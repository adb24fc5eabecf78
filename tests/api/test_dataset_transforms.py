"""A training set's random transforms train, and those of the test or validation set are counted."""

import multiprocessing
import random

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, random_split
from torchvision import datasets, transforms

import pbprior
from pbprior import PBPriorError, SplitDataModule
from pbprior.data.readers.datasets import Items
from pbprior.data.workers import Workers
from tests.support import write_idx_folder, write_image_folder

LABELS = np.arange(80) % 2
PIXELS = np.random.default_rng(0).integers(0, 256, (80, 4, 4), dtype=np.uint8)
PLAIN = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
RANDOM = transforms.Compose([transforms.RandomHorizontalFlip(), PLAIN])
QUICK = {"ks": [0.5], "trainer": {"max_epochs": 2, "accelerator": "cpu"}}


class Own(Dataset):
    def __init__(self, transform, rows=slice(None)):
        self.pixels, self.labels, self.transform = PIXELS[rows], LABELS[rows], transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, position):
        image = transforms.functional.to_pil_image(self.pixels[position])
        return self.transform(image) if self.transform else image, self.labels[position]


class Applies(Dataset):
    def __init__(self, subset, transform):
        self.subset, self.transform = subset, transform

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, position):
        image, label = self.subset[position]
        return self.transform(image), label


def datamodule(train, validation):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(train, 10, shuffle=True)

        def val_dataloader(self):
            return DataLoader(validation)

    return Data()


def parts(dataset):
    return random_split(dataset, [60, 20], torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    write_image_folder(root / "folder", PIXELS, LABELS)
    write_idx_folder(root / "MNIST/raw", (PIXELS, LABELS), (PIXELS[:9], LABELS[:9]))
    return {
        "folder": lambda transform: parts(datasets.ImageFolder(root / "folder", transform)),
        "torchvision": lambda transform: [
            datasets.MNIST(root, t, transform) for t in (True, False)
        ],
        "own": lambda transform: (Own(transform, slice(60)), Own(transform, slice(60, 80))),
        "wrapper": lambda transform: [Applies(part, transform) for part in parts(Own(None))],
        "joined": lambda transform: (ConcatDataset(parts(Own(transform))), Own(transform)),
    }


@pytest.mark.parametrize("kind", ["folder", "torchvision", "own", "wrapper", "joined"])
def test_the_plain_transforms_are_counted(kinds, kind):
    (train, _), (plain, held) = kinds[kind](RANDOM), kinds[kind](PLAIN)
    expected = torch.stack([plain[row][0] for row in range(len(plain))])
    rows = torch.arange(len(plain))
    for data in (
        SplitDataModule.from_dataset(datamodule(train, held)),
        SplitDataModule.from_dataset(train, held),
    ):
        assert torch.equal(data.loaded.train.inputs(rows), expected)
        assert not torch.equal(
            data.loaded.train.augmented.inputs(rows), expected
        )  # It is as it was.


@pytest.mark.slow
def test_training_gets_the_random_ones_and_the_count_does_not(certify, tmp_path):
    def negated(image):
        return PLAIN(image) * -random.uniform(0.5, 1)

    class Bright(Own):
        def __getitem__(self, position):
            return super().__getitem__(position)[0], int(self.pixels[position, 0, 0] > 127)

    data, network = (
        datamodule(Bright(negated), Bright(PLAIN)),
        nn.Sequential(nn.Flatten(), nn.Linear(16, 2)),
    )
    config = QUICK | {"sgd": {"learning_rate": 0.1}, "trainer": {"max_epochs": 8}}
    found = certify(network, data, config=config)
    assert found.best.holdout_errors > 0.7 * found.best.n
    assert any("transforms of your validation set" in line for line in found.assumptions)
    assert "No leak" in pbprior.audit(network, data, config=QUICK, progress=False)


class Mixes(Own):
    def __getitem__(self, position):
        other = random.randrange(len(self)) if self.transform else position
        first, second = (PLAIN(self.pixels[row]) for row in (position, other))
        return (first + second) / 2, self.labels[position]


@pytest.mark.parametrize(
    ("train", "held", "message"),
    [
        (Subset(Own(RANDOM), range(60)), Subset(Own(RANDOM), range(60, 80)), "different inputs"),
        (Own(RANDOM), Applies(Own(None), PLAIN), "different inputs"),
        (Mixes(RANDOM), Mixes(None), "outside its transforms"),
    ],
)
def test_transforms_that_cannot_be_told_apart_are_refused(train, held, message):
    with pytest.raises(PBPriorError, match=message):
        SplitDataModule.from_dataset(datamodule(train, held))


def test_a_seldom_change_is_not_counted():
    seldom = transforms.Compose([transforms.RandomInvert(0.001), PLAIN])
    assert SplitDataModule.from_dataset(Own(seldom), Own(PLAIN)).loaded.train.augmented is not None


def test_a_validation_set_with_other_transforms_is_not_trusted():
    for transform in (PLAIN, transforms.ToTensor()):
        data = SplitDataModule.from_dataset(datamodule(Own(PLAIN), Own(transform)))
        assert (data.loaded.validation is not None) == (transform is PLAIN)


def test_an_augmentation_may_return_an_array(certify):
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    found = [
        certify(network, Own(PLAIN), config=QUICK, augment=flip).rows
        for flip in (lambda x: x.numpy()[..., ::-1], lambda x: x.flip(-1))
    ]
    assert found[0] == found[1]


@pytest.fixture
def spawning():
    """As on macOS, whose limit is also 256 open files."""
    resource = pytest.importorskip("resource")
    method, limits = multiprocessing.get_start_method(), resource.getrlimit(resource.RLIMIT_NOFILE)
    multiprocessing.set_start_method("spawn", force=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    multiprocessing.set_start_method(method, force=True)


@pytest.mark.slow
@pytest.mark.usefixtures("spawning")
def test_spawned_workers_take_many_tensors_and_tasks_and_name_a_lambda():
    items = Items([(torch.tensor([number]), 0) for number in range(600)], None)
    workers = Workers(items.inputs, 1)
    for rows in (torch.arange(600), torch.arange(5).flip(0)):
        assert [int(found) for found in workers(rows.split(1))] == rows.tolist()
    with pytest.raises(PBPriorError, match="no lambda"):
        list(Workers(lambda task: task, 1)([1, 2]))
