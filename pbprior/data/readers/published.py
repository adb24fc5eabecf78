"""MNIST, Fashion-MNIST and CIFAR-10, found or downloaded, and IDX files like MNIST's."""

import gzip
import hashlib
import http.client
import math
import shutil
import socket
import struct
import tempfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pbprior.base.errors import PBPriorError, note, require
from pbprior.data.examples import Images, Source
from pbprior.data.readers.images import ImageFiles, image_source
from pbprior.data.reading import Reading

TRAIN = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte")
TEST = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
DIGITS = tuple(str(digit) for digit in range(10))
DOWNLOAD_TIMEOUT_SECONDS = 20

_SAMPLE_HASHES = ("18cf686fe9683d1d", "ebc0518a5ab35f17")
_REMEDY = "Replace it with a whole copy."


def find(folder: Path, name: str) -> Path | None:
    """The file under any of the names that it gets in the wild, packed or not."""
    stems = (name, name.replace("-idx", ".idx"))
    paths = (folder / (stem + suffix) for stem in stems for suffix in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def holds_any(folder: Path, names: tuple[str, ...] = TRAIN + TEST) -> bool:
    return any(find(folder, name) for name in names)


def read_pair(folder: Path, names: tuple[str, str]) -> tuple[Images, list[str]]:
    """The examples, and the SHA-256 of each file's unpacked content."""
    images, images_hash = _read(folder, names[0], dimensions=3)
    labels, labels_hash = _read(folder, names[1], dimensions=1)
    require(
        len(images) == len(labels),
        f"In {folder}, {names[0]} holds {len(images):,} images but {names[1]} holds "
        f"{len(labels):,} labels. Use two files from the same data set.",
    )
    require(
        int(labels.max()) < len(DIGITS),
        f"{folder / names[1]} has the label {int(labels.max())}. IDX labels must be 0 to 9.",
    )
    return Images(images.unsqueeze(1), labels.long()), [images_hash, labels_hash]


def read_images(path: Path) -> np.ndarray:
    return _read_file(path, dimensions=3)[0].numpy()


def _read(folder: Path, name: str, dimensions: int) -> tuple[torch.Tensor, str]:
    path = find(folder, name)
    if path is None:
        raise PBPriorError(f"{folder} lacks {name} (or {name}.gz). Put it beside the other files.")
    return _read_file(path, dimensions)


def _read_file(path: Path, dimensions: int) -> tuple[torch.Tensor, str]:
    content = bytearray(path.stat().st_size)  # Writable, so that the tensor needs no copy.
    with path.open("rb") as file:
        file.readinto(content)
    if content.startswith(b"\x1f\x8b"):  # Browsers unpack files without renaming them.
        try:
            content = bytearray(gzip.decompress(content))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise PBPriorError(f"{path} is truncated or damaged ({error}). {_REMEDY}") from error
    header = 4 * (dimensions + 1)
    require(
        len(content) >= header and content[:4] == bytes([0, 0, 8, dimensions]),
        f"{path} is not an IDX file of {'images' if dimensions == 3 else 'labels'}. {_REMEDY}",
    )
    shape = struct.unpack(f">{dimensions}I", content[4:header])
    require(
        len(content) - header == math.prod(shape),
        f"{path} is truncated or damaged: its header promises {math.prod(shape):,} bytes of "
        f"data, and {len(content) - header:,} follow. {_REMEDY}",
    )
    require(math.prod(shape) > 0, f"{path} holds no examples. {_REMEDY}")
    values = np.frombuffer(content, np.uint8, offset=header).reshape(shape)
    return torch.from_numpy(values), hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class _IdxDataSet:
    title: str
    torchvision_class: str
    # The start of the SHA-256 of each unpacked file, in the order of TRAIN + TEST.
    hashes: tuple[str, ...]


IDX_DATA_SETS = {
    "mnist": _IdxDataSet(
        "MNIST",
        "MNIST",
        ("ba891046e6505d7a", "65a50cbbf4e906d7", "0fa7898d509279e4", "ff7bcfd416de3373"),
    ),
    "fashion-mnist": _IdxDataSet(
        "Fashion-MNIST",
        "FashionMNIST",
        ("c59f468a2f672dc8", "bad3541b69d91243", "5b4141f0afbad91e", "0402a96d92fd2663"),
    ),
}


def is_built_in(train_hashes: list[str]) -> bool:
    """The training files of MNIST, Fashion-MNIST or the sample, under whatever name."""
    known = [_SAMPLE_HASHES, *(data_set.hashes[:2] for data_set in IDX_DATA_SETS.values())]
    return tuple(digest[:16] for digest in train_hashes) in known


def load_idx_folder(folder: Path, name: str) -> Source:
    train, hashes = read_pair(folder, TRAIN)
    test = read_pair(folder, TEST)[0] if holds_any(folder, TEST) else None
    return Source(name, train, test, DIGITS, built_in=is_built_in(hashes))


def load_idx_data_set(source: str, root: Path) -> Source:
    wanted = IDX_DATA_SETS[source]
    raw = root / wanted.torchvision_class / "raw"
    folder = next((f for f in (raw, root / "raw", root) if holds_any(f)), None)
    if folder is None:
        _download(wanted.torchvision_class, wanted.title, root)
        folder = raw
    train, train_hashes = read_pair(folder, TRAIN)
    test, test_hashes = read_pair(folder, TEST)
    hashes = tuple(digest[:16] for digest in train_hashes + test_hashes)
    if hashes == wanted.hashes:
        return Source(wanted.title, train, test, _class_names(source), built_in=True)

    # The data sets share their file names, so only the content tells them apart.
    for name, other in IDX_DATA_SETS.items():
        require(
            other is wanted or not set(hashes) & set(other.hashes),
            f"{folder} holds files of {other.title}, but data.source is {source}. "
            f"Pass --data.source {name}, or point --data.root at {wanted.title}.",
        )
    name = f"IDX files in {folder} (not the published {wanted.title})"
    note(f"The files differ from the published {wanted.title}. The certificate is for them.")
    return Source(name, train, test, DIGITS, built_in=is_built_in(train_hashes))


def load_cifar10(root: Path, reading: Reading) -> Source:
    cifar = _torchvision("CIFAR10")
    if root.name == cifar.base_folder:
        root = root.parent
    if not (root / cifar.base_folder).exists():
        _download("CIFAR10", "CIFAR-10", root)
    try:  # torchvision checks each file's MD5 before it unpickles it.
        parts = [cifar(root, train=train) for train in (True, False)]
    except RuntimeError as error:
        raise PBPriorError(
            f"A file of CIFAR-10 in {root / cifar.base_folder} is missing or damaged. "
            "Delete that folder to download it again."
        ) from error
    if reading.backbone or reading.image_size:
        resized = [ImageFiles(part.data, torch.tensor(part.targets)) for part in parts]
        # The slice that scales the features must lead the order that a built-in set will get.
        reading = replace(reading, split_order=reading.split_order or "legacy")
        source = image_source("CIFAR-10", resized, tuple(parts[0].classes), reading)
        return replace(source, built_in=True)
    train, test = (
        Images(torch.from_numpy(p.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(p.targets))
        for p in parts
    )
    return Source("CIFAR-10", train, test, tuple(parts[0].classes), built_in=True)


def _class_names(source: str) -> tuple[str, ...]:
    return DIGITS if source == "mnist" else tuple(_torchvision("FashionMNIST").classes)


def _torchvision(class_name: str) -> Any:
    from torchvision import datasets  # Slow to import, and most runs do not need it.

    return getattr(datasets, class_name)


def _download(class_name: str, title: str, root: Path) -> None:
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # torchvision sets none.
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Through a side folder, so that a broken download leaves nothing that looks like data.
        with tempfile.TemporaryDirectory(prefix=".download-", dir=root) as staging:
            data_set = _torchvision(class_name)
            archive = root / getattr(data_set, "filename", "")
            if archive.is_file():
                shutil.copy(archive, staging)
            data_set(staging, download=True)
            folder = getattr(data_set, "base_folder", class_name)
            shutil.copytree(Path(staging, folder), root / folder, dirs_exist_ok=True)
    except (RuntimeError, OSError, http.client.HTTPException) as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise PBPriorError(
            f"{title} is not in {root}, and the download failed ({reason}). Check the network, "
            "or point --data.root at a folder that holds the files. "
            "--data.source sample needs no network."
        ) from error
    finally:
        socket.setdefaulttimeout(previous)
