"""The IDX files in which MNIST and its look-alikes come."""

import gzip
import hashlib
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch

from pbprior.base.errors import PBPriorError, require
from pbprior.data.examples import Images

TRAIN = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte")
TEST = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
CLASSES = 10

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
        int(labels.max()) < CLASSES,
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
