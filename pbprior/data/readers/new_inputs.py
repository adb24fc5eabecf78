"""Unlabelled inputs, put through the preprocessing that a run stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from pbprior.compute.inputs import count, each, spec_of
from pbprior.data.examples import Examples, Images, Tensors
from pbprior.data.readers import idx, image_folder, npz
from pbprior.data.readers.image_files import SUFFIXES, ImageFiles, decode, find_images
from pbprior.data.readers.in_memory import as_inputs, inputs_of, require_finite
from pbprior.data.reading import Reading
from pbprior.errors import require


def read(
    path: Path, preprocessing: dict[str, Any], reading: Reading
) -> tuple[Examples, Sequence[str | int]]:
    """The inputs, and for each its file, its line in a table, or its row in an array."""
    require(path.exists(), f"There is no file or folder {path}. Check the path.")
    kind = preprocessing["kind"]
    if path.is_dir() or path.suffix.lower() in SUFFIXES:
        require(
            kind == "images" or preprocessing.get("pixels", False),
            f"{path} is a folder or an image, and this network takes {kind} data. Give a file.",
        )
        paths = find_images(path)[0] if path.is_dir() else [path]
        require(len(paths) > 0, f"{path} holds no images. Check the path.")
        names = [p.relative_to(path).as_posix() if path.is_dir() else p.name for p in paths]
        return _images(paths, preprocessing, reading), names
    if kind == "table":
        from pbprior.data.readers.tables import source as tables

        return tables.read_unlabelled(path, preprocessing, reading)
    require(kind == "arrays", f"This network takes images. {path} is no image or folder.")
    array = idx.read_images(path) if "idx3" in path.name else npz.read_inputs(path)
    return from_memory(array, preprocessing), range(len(array))


def from_memory(values: Any, preprocessing: dict[str, Any]) -> Examples:
    require(
        preprocessing["kind"] == "arrays",
        f"This network was trained on {preprocessing['kind']}. Give the path of its new inputs.",
    )
    if preprocessing["pixels"] or "columns" in preprocessing:
        array = np.asarray(values)
        require(array.ndim > 0 and len(array) > 0, "There are no inputs. Give at least one.")
        examples = npz.prepare(array, preprocessing)
    else:
        inputs = inputs_of(values) if isinstance(values, Dataset) else as_inputs(values)
        require(count(inputs) > 0, "There are no inputs. Give at least one.")
        if preprocessing["inputs"].get("dtype") == "float32":
            inputs = each(torch.Tensor.float, inputs)
        require_finite(inputs, torch.arange(count(inputs)))
        examples = Tensors(inputs, torch.zeros(count(inputs), dtype=torch.long))
    found = spec_of(examples.inputs(torch.tensor([0])))
    require(
        found == preprocessing["inputs"],
        f"The network takes inputs like {preprocessing['inputs']}, and these are {found}. "
        "Give them in the form of the training data.",
    )
    return examples


def _images(paths: list[Path], preprocessing: dict[str, Any], reading: Reading) -> Examples:
    labels = torch.zeros(len(paths), dtype=torch.long)
    if preprocessing["kind"] == "arrays":  # Such as MNIST: small, and perhaps grey.
        channels, height, width = preprocessing["inputs"]["shape"]
        require(channels in (1, 3), f"This network takes {channels} channels. Give an npz file.")
        pixels = [decode(path, (width, height), grey=channels == 1) for path in paths]
        return Images(torch.stack(pixels), labels)
    files = ImageFiles(paths, labels, preprocessing["size"])
    if "backbone" not in preprocessing:
        return files
    features = image_folder.features_of(files, image_folder.load_backbone(preprocessing), reading)
    return image_folder.standardised(files, features, preprocessing)
