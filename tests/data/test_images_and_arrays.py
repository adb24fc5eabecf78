import numpy as np
import pytest
import torch
from PIL import Image

from pbprior import PBPriorError, SplitDataModule
from pbprior.data.readers.images import decode
from tests.support import sample_arrays, write_image_folder


@pytest.fixture
def folder(tmp_path):
    images, labels = sample_arrays(40)
    return write_image_folder(tmp_path / "set", images, labels % 2)


@pytest.mark.parametrize(
    ("image", "suffix"),
    [
        (Image.new("L", (5, 9), 100), "png"),
        (Image.new("RGB", (300, 20), (100,) * 3), "bmp"),
        (Image.new("RGB", (8, 8), (100,) * 3).convert("CMYK"), "jpg"),
        (Image.new("RGB", (8, 8), (100,) * 3).quantize(), "gif"),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 155)), "png"),
        (Image.new("I;16", (8, 8), 100 * 257), "png"),
        (Image.new("I", (8, 8), 100), "tif"),
        (Image.new("F", (8, 8), 100 / 255), "tif"),
    ],
)
def test_any_size_and_colour_mode_shows_the_same_grey(tmp_path, image, suffix):
    image.save(tmp_path / f"a.{suffix}")
    pixels = decode(tmp_path / f"a.{suffix}", (6, 6))
    assert pixels.shape == (3, 6, 6)
    assert (pixels.int() - 100).abs().max() <= 1


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.fromarray(np.uint8([[255, 0], [0, 0]])).save(tmp_path / "a.png", exif=exif)
    assert decode(tmp_path / "a.png", (2, 2))[0].tolist() == [[0, 0], [0, 255]]


def test_stray_files_change_nothing(folder):
    before = SplitDataModule(str(folder)).describe()
    for name in ("README.txt", "0/Thumbs.db", "1/._0001.png", ".ipynb_checkpoints/a.png"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("x")
    with pytest.warns(UserWarning, match="Skipped 2 files"):
        assert SplitDataModule(str(folder)).describe() == before


def test_train_and_test_folders_are_recognised(tmp_path):
    images, labels = sample_arrays(40)
    write_image_folder(tmp_path / "train", images, np.array(["train", "bus"])[labels % 2])
    write_image_folder(tmp_path / "test", images[:3], ["train"] * 3)
    source = SplitDataModule(str(tmp_path)).loaded
    assert (source.classes, source.test.labels.tolist()) == (("bus", "train"), [1, 1, 1])
    assert SplitDataModule(str(tmp_path / "train")).loaded.classes == ("bus", "train")


def test_a_corrupt_image_is_named_before_training(folder):
    victim = next((folder / "1").iterdir())
    victim.write_bytes(victim.read_bytes()[:60])
    with pytest.raises(PBPriorError, match=f"Cannot read the image .*{victim.name}"):
        SplitDataModule(str(folder)).load()


def test_a_backbones_features_are_scaled_without_the_bound_set(folder, backbone):
    def read():
        return SplitDataModule(str(folder), backbone=backbone, image_size=32)

    first = read()
    assert (first.m, len(first.input_shape)) == (30, 1)
    paths = sorted(folder.glob("*/*.png"))
    for position in first.order[10:]:
        Image.new("L", (3, 3), 255).save(paths[position])
    second = read()
    assert second.loaded.preprocessing == first.loaded.preprocessing
    assert second.examples.sha256() != first.examples.sha256()


def test_an_unknown_backbone_is_named(folder):
    with pytest.raises(PBPriorError, match="Cannot load the backbone resnet0"):
        SplitDataModule(str(folder), backbone="resnet0").load()


def test_npz_images_become_channels_first_fractions(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), dtype=np.uint8)
    names = np.array(["b", "a"] * 15)
    np.savez(tmp_path / "a.npz", X_train=pixels, y_train=names, X_test=pixels[:1], y_test=["b"])
    source = SplitDataModule(str(tmp_path / "a.npz")).loaded
    assert torch.equal(
        source.test.inputs(torch.tensor([0]))[0, 2], torch.tensor(pixels[0, ..., 2]) / 255
    )
    assert (source.classes, source.train.labels[:2].tolist()) == (("a", "b"), [1, 0])
    assert source.test.labels.tolist() == [1]


def test_npz_rows_can_be_standardised_like_a_table(tmp_path):
    values = np.random.default_rng(0).normal(1e6, 1e4, (400, 3))
    values[::3, 0] = np.nan
    np.savez(tmp_path / "a.npz", x=values, y=np.arange(400) % 2)
    data = SplitDataModule(str(tmp_path / "a.npz"), standardise=True)
    assert (data.m, data.input_shape) == (360, (4,))
    assert data.loaded.train.values[:, 2:].std().item() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": np.ones(30)}, "holds the arrays a"),
        ({"x": np.ones((30, 2)), "y": np.arange(29) % 2}, "one label for each row"),
        ({"x": np.full((30, 2), np.inf), "y": np.arange(30) % 2}, "infinite"),
        ({"x": np.full((30, 2), None), "y": np.arange(30) % 2}, "no Python objects"),
    ],
)
def test_bad_npz_files_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(PBPriorError, match=message):
        SplitDataModule(str(tmp_path / "a.npz")).load()


def test_splits_are_not_taken_for_classes(tmp_path):
    images, labels = sample_arrays(40)
    for split in ("fold1", "fold2"):
        write_image_folder(tmp_path / split, images, labels % 2)
    with pytest.raises(PBPriorError, match="look like splits"):
        SplitDataModule(tmp_path).load()
