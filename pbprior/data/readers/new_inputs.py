"""Unlabelled inputs, put through the preprocessing that a run stored."""

import math
import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from pbprior.base.errors import require
from pbprior.base.tensors import each, example_like, spec_of
from pbprior.data.examples import Conformed, Examples, Images
from pbprior.data.readers import arrays, datasets, images, published
from pbprior.data.readers.backbone import Backbone, load_backbone
from pbprior.data.reading import Reading

Places = Sequence[str | int]
"""For each input its file, its line in a table, or its row in an array."""
IMAGES, NUMBERS = 4000, 2_000_000
"""The size of a part. Both a network's batches and a backbone's divide that many images."""


def read(
    given: Any,
    preprocessing: dict[str, Any],
    reading: Reading,
    collate: datasets.Collate | None = None,
) -> tuple[Examples, Places]:
    """`given` is a path, or data in any form that `certify` takes, without the labels."""
    if isinstance(given, str | os.PathLike):
        return _from_path(Path(given).expanduser(), preprocessing, reading)
    return _from_values(given, preprocessing, reading, collate)


def _from_values(
    given: Any,
    preprocessing: dict[str, Any],
    reading: Reading,
    collate: datasets.Collate | None = None,
    first_row: int = 0,
) -> tuple[Examples, Places]:
    require(
        preprocessing["kind"] != "images",
        "This network was trained on image files. Give the path of an image or of a folder.",
    )
    if preprocessing["kind"] == "table" and not arrays.is_frame(given):
        given = _as_frame(given, preprocessing.get("names"))
    if arrays.is_frame(given) and _has_names(preprocessing):
        return _from_table(given, preprocessing, reading, first_row)
    examples = _from_memory(given, preprocessing, collate, first_row)
    return examples, range(first_row, first_row + len(examples))


def _has_names(preprocessing: dict[str, Any]) -> bool:
    return preprocessing["kind"] == "table" or "names" in preprocessing


def in_parts(
    path: Path, preprocessing: dict[str, Any], reading: Reading
) -> Generator[tuple[Examples, Places, int], None, None]:
    """What `read` gives, a part at a time, and the number of inputs in all the parts."""
    form = _form(path, preprocessing)
    if form == "images":
        paths, names = _image_files(path)
        backbone = _backbone(preprocessing)
        for start in range(0, len(paths), IMAGES):
            part = slice(start, start + IMAGES)
            yield _images(paths[part], preprocessing, reading, backbone), names[part], len(paths)
    elif form == "table":
        from pbprior.data.readers import table as tables  # It imports pandas.

        for (found, lines), total in tables.read_new_in_parts(path, preprocessing, reading):
            yield _of_rows(found, preprocessing), lines, total
    elif form == "npz":
        with arrays.unpacked_inputs(path) as file:
            total, *shape = np.load(file, mmap_mode="r").shape
            size = 500 * max(NUMBERS // max(math.prod(shape), 10) // 500, 1)  # In whole batches.
            for start in range(0, max(total, 1), size):
                # Mapped anew, since a map keeps in memory all that was read through it.
                array = np.array(np.load(file, mmap_mode="r")[start : start + size])
                yield *_from_values(array, preprocessing, reading, first_row=start), total
    else:
        examples, places = read(path, preprocessing, reading)
        yield examples, places, len(examples)


def _form(path: Path, preprocessing: dict[str, Any]) -> Literal["images", "table", "npz", "idx"]:
    require(path.exists(), f"There is no file or folder {path}. Check the path.")
    kind = preprocessing["kind"]
    if path.is_dir() or path.suffix.lower() in images.SUFFIXES:
        require(
            kind == "images" or preprocessing.get("pixels", False),
            f"{path} is a folder or an image, and this network takes {kind} data. Give a file.",
        )
        return "images"
    if _has_names(preprocessing) and path.suffix.lower() != ".npz":
        return "table"
    require(kind != "images", f"This network takes images. {path} is no image or folder.")
    return "idx" if "idx3" in path.name else "npz"


def _from_path(
    path: Path, preprocessing: dict[str, Any], reading: Reading
) -> tuple[Examples, Places]:
    form = _form(path, preprocessing)
    if form == "images":
        paths, names = _image_files(path)
        return _images(paths, preprocessing, reading, _backbone(preprocessing)), names
    if form == "table":
        return _from_table(path, preprocessing, reading)
    array = published.read_images(path) if form == "idx" else arrays.npz_inputs(path)
    return _from_values(array, preprocessing, reading)


def _as_frame(rows: Any, names: list[str] | None) -> Any:
    import pandas as pd

    if isinstance(rows, dict | pd.Series):  # Columns, or a single row.
        rows = rows if all(np.ndim(value) for _, value in rows.items()) else [dict(rows)]
    if isinstance(rows, dict) or (isinstance(rows, list) and rows and isinstance(rows[0], dict)):
        return pd.DataFrame(rows)
    array = np.asarray(rows, dtype=object)
    rows_too = f", or rows of {names}" if names else ""
    require(
        names is not None and array.shape[1:] == (len(names),),
        f"This network was trained on a table, and these inputs have the shape {array.shape}. Give "
        f"a DataFrame or a file{rows_too}.",
    )
    return pd.DataFrame(array, columns=names)


def _from_table(
    given: Any, preprocessing: dict[str, Any], reading: Reading, first_row: int = 0
) -> tuple[Examples, Places]:
    from pbprior.data.readers import table as tables  # It imports pandas.

    found, lines = tables.read_new(given, preprocessing, reading, first_row)
    return _of_rows(found, preprocessing), lines


def _of_rows(found: Examples | np.ndarray, preprocessing: dict[str, Any]) -> Examples:
    if isinstance(found, Examples):
        return found
    dtype = preprocessing["inputs"]["dtype"]
    if dtype != "float32" and (found % 1 == 0).all():
        found = found.astype(dtype)
    return _from_memory(found, preprocessing)


def _from_memory(
    values: Any,
    preprocessing: dict[str, Any],
    collate: datasets.Collate | None = None,
    first_row: int = 0,
) -> Examples:
    spec = preprocessing["inputs"]
    if preprocessing["pixels"] or "columns" in preprocessing:
        array = np.asarray(values)
        require(array.ndim > 0 and len(array) > 0, "There are no inputs. Give at least one.")
        examples = arrays.prepared(array, preprocessing, first_row)
    elif collate or isinstance(values, Dataset | DataLoader):
        examples = Conformed(datasets.read(values, collate, unlabelled=spec)[0], spec)
    else:
        examples = Conformed(arrays.unlabelled(values, first_row), spec)
    found = spec_of(examples.inputs(torch.tensor([0])))
    require(
        found == spec or ("collated" in preprocessing and _outline(found) == _outline(spec)),
        f"The network takes inputs like {spec}, and these are {found}. "
        "Give them in the form of the training data.",
    )
    return examples


def _outline(spec: dict[str, Any]) -> Any:
    """The inputs' dimensions and types, without the lengths, which padding changes."""
    return each(lambda tensor: (tensor.dim(), tensor.dtype), example_like(spec, rows=1))


def _image_files(path: Path) -> tuple[list[Path], list[str]]:
    paths = images.find_images(path)[0] if path.is_dir() else [path]
    require(len(paths) > 0, f"{path} holds no images. Check the path.")
    return paths, [p.relative_to(path).as_posix() if path.is_dir() else p.name for p in paths]


def _backbone(preprocessing: dict[str, Any]) -> Backbone | None:
    return load_backbone(preprocessing) if "backbone" in preprocessing else None


def _images(
    paths: list[Path], preprocessing: dict[str, Any], reading: Reading, backbone: Backbone | None
) -> Examples:
    labels = torch.zeros(len(paths), dtype=torch.long)
    if preprocessing["kind"] == "arrays":  # Such as MNIST: small, and perhaps grey.
        channels, height, width = preprocessing["inputs"]["shape"]
        require(channels in (1, 3), f"This network takes {channels} channels. Give an npz file.")
        pixels = [images.decode(path, (width, height), grey=channels == 1) for path in paths]
        return Images(torch.stack(pixels), labels)
    files = images.ImageFiles(paths, labels, preprocessing["size"])
    if backbone is None:
        return files
    features = images.features_of(files, backbone, reading)
    return images.standardised(files, features, preprocessing["backbone"])
