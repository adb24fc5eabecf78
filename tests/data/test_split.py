import hashlib
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from pbprior.data import orders, sample
from pbprior.data.augmentation import augment
from pbprior.data.module import SplitDataModule
from pbprior.settings import AugmentSettings
from tests.support import write_idx_folder


def numbered(folder, labels, **options):
    """Each image holds its own row number."""
    images = np.arange(len(labels)).reshape(-1, 1, 1)
    return SplitDataModule(str(write_idx_folder(folder, (images, labels))), **options)


def numbers(examples):
    return (examples.inputs(torch.arange(len(examples))) * 255).round().flatten().long().tolist()


@pytest.mark.parametrize(("k", "size"), [(0, 0), (0.29, 29), (0.555, 55), (0.999, 99)])
def test_the_two_sets_partition_s(tmp_path, k, size):
    data = numbered(tmp_path, np.zeros(100))
    prior, bound = numbers(data.prior_set(k)), numbers(data.bound_set(k))
    assert len(prior) == size
    assert prior + bound == numbers(data.examples)
    assert sorted(prior + bound) == list(range(100))


def test_the_order_comes_from_the_split_seed_alone(tmp_path):
    order = numbers(numbered(tmp_path, np.arange(30) % 10).examples)
    keys = hashlib.shake_256(b"pbprior split 0").digest(240)  # Stored runs depend on both orders.
    assert order == sorted(range(30), key=lambda i: int.from_bytes(keys[8 * i :][:8], "little"))
    legacy = numbered(tmp_path, np.zeros(30), split_order="legacy")
    assert numbers(legacy.examples)[:6] == [2, 28, 13, 10, 26, 24]
    torch.manual_seed(5)
    assert numbers(numbered(tmp_path, np.zeros(30)).examples) == order
    assert numbers(numbered(tmp_path, np.zeros(30), split_seed=1).examples) != order
    assert numbers(numbered(tmp_path, np.zeros(30), limit=24).examples) == order[:24]


@pytest.mark.parametrize("seed", [0, 42])
@pytest.mark.parametrize(
    "pick",
    [
        lambda seed: np.random.RandomState(seed).choice(2000, 400, replace=False),
        lambda seed: np.random.default_rng(seed).permutation(2000)[:400],
        lambda seed: torch.randperm(2000, generator=torch.Generator().manual_seed(seed))[:400],
        lambda seed: random.Random(seed).sample(range(2000), 400),
    ],
)
def test_rows_that_other_code_picks_with_the_same_seed_fall_on_both_sides(pick, seed):
    marks = np.zeros(2000, dtype=int)
    marks[np.asarray(pick(seed))] = 1
    data = SplitDataModule.from_dataset((np.zeros((2000, 1)), marks), split_seed=seed)
    assert 160 < data.bound_set(0.5).labels.sum() < 240


def test_only_built_in_data_keeps_the_legacy_order_under_any_name(digits):
    for source in ("sample", Path(sample.__file__).parent):
        data = SplitDataModule(source)
        assert (data.split_order, data.assumptions) == ("legacy", ())
        order = np.random.RandomState(0).permutation(10_000)
        assert torch.equal(data.examples.labels, data.loaded.train.labels[order])
    assert SplitDataModule(digits).split_order == "hashed"
    assert "random seed 0" in SplitDataModule(digits, split_order="legacy").assumptions[0]


def test_the_first_epoch_is_in_order_and_later_ones_are_not(tmp_path):
    loader = numbered(tmp_path, np.zeros(50), batch_size=7).train_dataloader()
    epochs = [loader.order(epoch).tolist() for epoch in range(3)]
    assert epochs[0] == sorted(epochs[1]) == sorted(epochs[2]) == list(range(50))
    assert epochs[0] != epochs[1] != epochs[2]
    assert [len(batch.labels) for batch in loader] == [7] * 6 + [8]


def test_a_mirrored_order_keeps_s_k_in_place_and_replaces_the_rest():
    full = orders.coupled(100, seed=1)
    mirrored = orders.mirrored(full, start=28, prior_size=30, seed=2)
    assert mirrored(0)[:2].tolist() == [28, 29]
    assert len(mirrored(0)) == 72
    kept = full(1) < 30
    assert torch.equal(mirrored(1)[kept], full(1)[kept])
    assert mirrored(0).max() == mirrored(1).max() == 29


def test_shifts_and_flips_move_whole_pixels_and_differ_between_images():
    images = torch.zeros(400, 1, 7, 9)
    images[:, 0, 3, 2] = 1
    moved = augment(images, AugmentSettings(shift=1, flip=True))
    places = {divmod(int(image.argmax()), 9) for image in moved}
    assert places == {(row, column) for row in (2, 3, 4) for column in (1, 2, 3, 5, 6, 7)}
    assert moved.amax(dim=(1, 2, 3)).min() > 0.999


def test_rotation_keeps_the_distance_from_the_centre_of_an_oblong_image():
    images = torch.zeros(50, 1, 15, 25)
    images[:, 0, 7, 17] = 1
    places = augment(images, AugmentSettings(rotate=180)).flatten(1).argmax(1)
    radii = torch.hypot(places // 25 - 7.0, places % 25 - 12.0)
    assert len(places.unique()) > 10
    assert (radii - 5).abs().max() < 0.75
