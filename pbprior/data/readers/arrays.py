"""Arrays of any usual kind, and NumPy's .npz archives, as tensors."""

import shutil
import sys
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbprior.base.errors import PBPriorError, require
from pbprior.base.tensors import Inputs, count, tensors
from pbprior.data.examples import Examples, Images, Tensors

MOST_BYTES = 8 * 2**30
NPZ_PAIRS = (
    ("x", "y"),
    ("x_train", "y_train"),
    ("inputs", "labels"),
    ("images", "labels"),
    ("data", "target"),
    ("arr_0", "arr_1"),
)
"""The usual names of the inputs and of the labels."""


def is_frame(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "columns")


def as_inputs(values: Any) -> Inputs:
    """Tensors on the CPU, with floats as float32 and signed integers as int64."""
    if isinstance(values, Mapping):
        return {key: as_inputs(value) for key, value in sorted(values.items())}
    if isinstance(values, tuple):
        return tuple(as_inputs(value) for value in values)
    if type(values).__module__.startswith("PIL."):
        from torchvision.transforms.functional import to_tensor

        values = to_tensor(values)
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(_native(values))
    except (TypeError, ValueError) as error:
        raise PBPriorError(
            f"The inputs must be arrays of numbers, of one shape ({error}). For texts, or for "
            "sequences of several lengths, give a collate_fn."
        ) from error
    tensor = tensor.detach().cpu().to_dense().as_subclass(Tensor)
    if tensor.is_floating_point():
        return tensor.float()
    return tensor if tensor.dtype in (torch.bool, torch.uint8) else tensor.long()


def _native(values: Any) -> np.ndarray:
    array = np.asarray(values.toarray() if _is_sparse(values) else values)
    if array.dtype == object:  # From a DataFrame with columns of several types.
        array = array.astype(float)
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def _is_sparse(values: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(values)


def unlabelled(values: Any, first_row: int = 0) -> Examples:
    """Examples with these inputs, and 0 for every label."""
    if _is_sparse(values):
        return _Sparse(values)
    inputs = as_inputs(values)
    sizes = {len(tensor) if tensor.dim() else 0 for tensor in tensors(inputs)}
    require(
        len(sizes) == 1 and 0 not in sizes,
        f"The inputs have {sorted(sizes)} rows. Give at least one, and as many in each array.",
    )
    require_finite(inputs, first_row + torch.arange(count(inputs)))
    return Tensors(inputs, torch.zeros(count(inputs), dtype=torch.long))


class _Sparse(Examples):
    """Made dense a batch at a time."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix.tocsr().astype(np.float32)
        self.labels = torch.zeros(matrix.shape[0], dtype=torch.long)
        require(
            bool(np.isfinite(self.matrix.data).all()),
            "The sparse matrix has infinite or NaN values. Replace them with finite constants.",
        )

    def inputs(self, positions: Tensor) -> Tensor:
        return torch.from_numpy(self.matrix[positions.numpy()].toarray())


def require_finite(inputs: Inputs, positions: Tensor) -> None:
    for tensor in tensors(inputs):
        bad = positions[~tensor.isfinite().reshape(len(tensor), -1).all(1)]
        require(
            len(bad) == 0,
            f"Example {bad[:1].tolist()} has an infinite or NaN input, and so do {len(bad) - 1} "
            "others. Replace those values with finite constants.",
        )


def prepared(array: np.ndarray, preprocessing: dict[str, Any], first_row: int = 0) -> Examples:
    """An array of an npz file as the network takes it, with 0 for every label."""
    if "columns" in preprocessing:
        from pbprior.data.readers import table as tables  # It imports pandas.

        require(
            array.ndim == 2 and array.shape[1] == preprocessing["width"],
            f"The array has the shape {array.shape}. Give {preprocessing['width']} columns.",
        )
        frame = as_table(array).set_axis(range(first_row, first_row + len(array)))
        return tables.encode(frame, preprocessing["columns"], "point")
    if not preprocessing["pixels"]:
        return unlabelled(array, first_row)
    require(are_pixels(array), "This network takes images as bytes (uint8). Convert them.")
    pixels = torch.from_numpy(_native(array))
    if pixels.dim() == 3:
        pixels = pixels.unsqueeze(1)
    elif pixels.size(3) <= 4 < pixels.size(1):  # The channels come last.
        pixels = pixels.permute(0, 3, 1, 2).contiguous()
    return Images(pixels, torch.zeros(len(array), dtype=torch.long))


def as_table(array: np.ndarray) -> Any:
    """A DataFrame whose columns are named 0, 1 and so on."""
    import pandas as pd

    return pd.DataFrame(array.astype(float), columns=list(map(str, range(array.shape[1]))))


def are_pixels(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.ndim in (3, 4)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """The arrays by their names in lower case."""
    with _archive(path) as (_, size):
        require(size <= MOST_BYTES, f"{path} unpacks to more than 8 GiB. Use a random part of it.")
        with np.load(path, allow_pickle=False) as arrays:
            found = {name.lower(): np.asarray(arrays[name]) for name in arrays}
    return {name: array for name, array in found.items() if array.ndim > 0}


def npz_inputs(path: Path) -> np.ndarray:
    arrays = read_npz(path)
    return arrays[_name_of_inputs(path, list(arrays))]


@contextmanager
def unpacked_inputs(path: Path) -> Iterator[Path]:
    """The inputs as a temporary .npy file. Unlike an archive, that can be read in any order."""
    with TemporaryDirectory() as folder:
        with _archive(path) as (archive, size):
            require(
                size < shutil.disk_usage(folder).free,
                f"{path} unpacks to more than {folder} has room for. Set TMPDIR to a larger disk.",
            )
            found = {
                name.removesuffix(".npy").lower(): Path(archive.extract(name, folder))
                for name in archive.namelist()
                if name.endswith(".npy")
            }
            names = [name for name, file in found.items() if np.load(file, mmap_mode="r").ndim]
        yield found[_name_of_inputs(path, names)]


@contextmanager
def _archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, int]]:
    """With its size when it is unpacked."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive, sum(entry.file_size for entry in archive.infolist())
    except PBPriorError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise PBPriorError(
            f"Cannot read {path} ({error}). Save it again with numpy.savez, with arrays of numbers "
            "or strings and no Python objects."
        ) from error


def _name_of_inputs(path: Path, names: list[str]) -> str:
    """The only array, or the one under a usual name. Labels are ignored."""
    fitting = [name for name in (*dict(NPZ_PAIRS), "x_test") if name in names] or names
    require(len(fitting) == 1, f"{path} holds the arrays {', '.join(names)}. Save the inputs as x.")
    return fitting[0]
