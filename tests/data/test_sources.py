import functools
import gzip
import hashlib
import http.server
import pickle
import socket
import threading

import numpy as np
import pytest
import torch
from torchvision import datasets

from pbprior.base.errors import PBPriorError
from pbprior.data.readers import published, sources
from pbprior.data.readers import published as idx
from pbprior.data.reading import Reading
from tests.support import idx_bytes, write_idx_folder

IMAGES = np.arange(6 * 4 * 4).reshape(6, 4, 4)
LABELS = np.array([3, 1, 4, 1, 5, 9])
PAIR = (IMAGES, LABELS)


def load_source(source, root):
    return sources.load_source(source, Reading(root=root))


@pytest.fixture
def these_are_mnist(monkeypatch):
    hashes = tuple(hashlib.sha256(idx_bytes(a)).hexdigest()[:16] for a in PAIR * 2)
    tiny = published._IdxDataSet("MNIST", "MNIST", hashes)
    monkeypatch.setitem(published.IDX_DATA_SETS, "mnist", tiny)


def test_the_sample_is_whole():
    sample = load_source("sample", None)
    assert (len(sample.train), len(sample.test)) == (10000, 2000)
    assert sample.train.labels.bincount().min() > 800
    assert sample.train.inputs(torch.arange(9)).max() == 1


@pytest.mark.usefixtures("these_are_mnist")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("inside", ["", "MNIST/raw"])
def test_reads_both_layouts_packed_or_not(tmp_path, packed, inside):
    write_idx_folder(tmp_path / inside, PAIR, PAIR, packed)
    source = load_source("mnist", str(tmp_path))
    assert source.name == "MNIST"
    assert source.train.labels.tolist() == LABELS.tolist()
    assert np.array_equal(source.test.pixels[:, 0], IMAGES)


@pytest.mark.usefixtures("these_are_mnist")
def test_one_data_set_is_never_taken_for_another(tmp_path):
    write_idx_folder(tmp_path, PAIR, PAIR)
    with pytest.raises(PBPriorError, match=r"files of MNIST, but data\.source is fashion-mnist"):
        load_source("fashion-mnist", str(tmp_path))
    with pytest.raises(PBPriorError, match="source sample does not read it"):
        load_source("sample", str(tmp_path))
    write_idx_folder(tmp_path, (IMAGES, LABELS[::-1]), PAIR)
    with pytest.warns(UserWarning, match="differ from the published MNIST"):
        assert "not the published MNIST" in load_source("mnist", str(tmp_path)).name


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (idx.TRAIN[0], idx_bytes(IMAGES)[:-1], "truncated"),
        (idx.TRAIN[0], gzip.compress(idx_bytes(IMAGES))[:-9], "truncated"),
        (idx.TRAIN[0], b"", "not an IDX file of images"),
        (idx.TRAIN[0], b"<html>404 Not Found</html>", "not an IDX file of images"),
        (idx.TRAIN[1], idx_bytes(IMAGES), "not an IDX file of labels"),
        (idx.TRAIN[1], idx_bytes(LABELS[:5]), "6 images but .* 5 labels"),
        (idx.TEST[1], idx_bytes(LABELS + 3), "label 12"),
        (idx.TEST[0], None, "lacks t10k-images"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    write_idx_folder(tmp_path, PAIR, PAIR)
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(PBPriorError, match=message):
        load_source("mnist", str(tmp_path))


def use_mirror(monkeypatch, port):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{port}/"])
    files = [(f"{name}.gz", None) for name in idx.TRAIN + idx.TEST]
    monkeypatch.setattr(datasets.MNIST, "resources", files)


@pytest.mark.usefixtures("these_are_mnist")
def test_downloads_once_through_torchvision(tmp_path, monkeypatch):
    served = write_idx_folder(tmp_path / "served", PAIR, PAIR, packed=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_mirror(monkeypatch, server.server_port)
        try:
            assert len(load_source("mnist", str(tmp_path / "root")).train) == 6
        finally:
            server.shutdown()
    assert len(load_source("mnist", str(tmp_path / "root")).train) == 6


def test_a_silent_server_times_out_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "DOWNLOAD_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_mirror(monkeypatch, silent.getsockname()[1])
        with pytest.raises(PBPriorError, match=r"download failed .* sample needs no network"):
            load_source("mnist", str(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_cifar10_is_read_channels_first_and_checked(tmp_path, monkeypatch):
    folder = tmp_path / datasets.CIFAR10.base_folder
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8)
    content = pickle.dumps({"data": pixels, "labels": [1, 0], "label_names": ["cat", "dog"]})
    (folder / "batch").write_bytes(content)
    md5 = hashlib.md5(content).hexdigest()
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [["batch", md5]])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [["batch", md5]])
    meta = {"filename": "batch", "key": "label_names", "md5": md5}
    monkeypatch.setattr(datasets.CIFAR10, "meta", meta)

    source = load_source("cifar10", str(tmp_path))
    assert np.array_equal(source.train.pixels, pixels.reshape(2, 3, 32, 32))
    assert source.classes == ("cat", "dog")
    (folder / "batch").write_bytes(content[:-5])
    with pytest.raises(PBPriorError, match="missing or damaged"):
        load_source("cifar10", str(tmp_path))
