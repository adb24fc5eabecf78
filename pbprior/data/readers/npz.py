"""NumPy's .npz archives."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pbprior.base.errors import PBPriorError, require
from pbprior.data.examples import Examples, Images, Source, Tensors
from pbprior.data.groups import group_numbers
from pbprior.data.readers.arrays import as_inputs, require_finite
from pbprior.data.readers.in_memory import layout_of_arrays, source_in_memory
from pbprior.data.reading import Reading

MOST_BYTES = 8 * 2**30
_PAIRS = [
    ("x", "y"),
    ("x_train", "y_train"),
    ("inputs", "labels"),
    ("images", "labels"),
    ("data", "target"),
    ("arr_0", "arr_1"),
]


def load(path: Path, reading: Reading) -> Source:
    arrays = _arrays(path)
    pair = next((pair for pair in _PAIRS if all(name in arrays for name in pair)), None)
    if pair is None:
        raise PBPriorError(
            f"{path} holds the arrays {', '.join(arrays)}. Save the inputs as x and the labels as "
            "y, and a test set, if there is one, as x_test and y_test."
        )
    parts = [pair, ("x_test", "y_test")] if "x_test" in arrays and "y_test" in arrays else [pair]
    inputs = [arrays[name] for name, _ in parts]
    require(
        all(x.shape[1:] == inputs[0].shape[1:] and x.dtype.kind in "biuf" for x in inputs),
        f"The inputs in {path} must be numbers, of one shape in training and test.",
    )
    preprocessing: dict[str, Any] = {"kind": "arrays", "pixels": _are_pixels(inputs[0])}
    set_aside, groups = 0, None

    def column(setting: str, name: str) -> np.ndarray:
        fault = f"{setting} is {name}, and {path} holds {', '.join(arrays)}. Name one."
        require(name.lower() in arrays, fault)
        return arrays[name.lower()]

    if reading.group:
        given, what = column("data.group", reading.group), f"The array {reading.group}"
        groups = group_numbers(given, len(inputs[0]), what, None, reading.spelling)
    used = [name for pair in parts for name in pair]
    beside = {n: a for n, a in arrays.items() if n not in used and a.shape == inputs[0].shape[:1]}
    layout, groups = layout_of_arrays(beside, groups, reading)
    preprocessing |= {"time": layout.times.column} if layout.times else {}
    reading = replace(reading, times=layout.times)
    if reading.standardise and inputs[0].ndim == 2:
        from pbprior.data.tables import columns

        leading = replace(reading.shuffle, groups=groups).leading_slice(len(inputs[0]))
        preprocessing["columns"] = columns.fit(_frame_of(inputs[0]), leading.numpy(), "point")
        preprocessing["width"], set_aside = inputs[0].shape[1], len(leading)

    # The labels alone go through the reader for arrays, which checks and numbers them.
    labelled = [(np.zeros(len(x)), arrays[y]) for x, (_, y) in zip(inputs, parts, strict=True)]
    tests = labelled[1] if labelled[1:] else None
    by = column("by", reading.by) if reading.by else None
    source = source_in_memory(labelled[0], tests, path.name, groups, None, reading, by, layout)
    examples = [prepare(x, preprocessing) for x in inputs]
    for part, original in zip(examples, (source.train, source.test), strict=False):
        part.labels = original.labels if original else part.labels
    test = examples[1] if len(examples) > 1 else None
    return replace(
        source,
        train=examples[0],
        test=test,
        preprocessing=source.preprocessing | preprocessing,
        set_aside=set_aside or source.set_aside,
    )


def read_inputs(path: Path) -> np.ndarray:
    """The array of inputs: the only one, or the one under a usual name. Labels are ignored."""
    arrays = _arrays(path)
    names = [name for name in (*dict(_PAIRS), "x_test") if name in arrays] or list(arrays)
    require(len(names) == 1, f"{path} holds the arrays {', '.join(arrays)}. Save the inputs as x.")
    return arrays[names[0]]


def prepare(array: np.ndarray, preprocessing: dict[str, Any]) -> Examples:
    """The network's inputs, with every label 0."""
    labels = torch.zeros(len(array), dtype=torch.long)
    if "columns" in preprocessing:
        from pbprior.data.tables import encoding

        require(
            array.ndim == 2 and array.shape[1] == preprocessing["width"],
            f"The array has the shape {array.shape}. Give {preprocessing['width']} columns.",
        )
        return encoding.encode(_frame_of(array), preprocessing["columns"], "point")
    values = as_inputs(array)
    if preprocessing["pixels"]:
        require(_are_pixels(array), "This network takes images as bytes (uint8). Convert them.")
        if values.dim() == 3:
            return Images(values.unsqueeze(1), labels)
        channels_last = values.size(3) <= 4 < values.size(1)
        return Images(values.permute(0, 3, 1, 2).contiguous() if channels_last else values, labels)
    require_finite(values, torch.arange(len(values)))
    return Tensors(values, labels)


def _frame_of(array: np.ndarray) -> Any:
    import pandas as pd

    return pd.DataFrame(array.astype(float), columns=list(map(str, range(array.shape[1]))))


def _are_pixels(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.ndim in (3, 4)


def _arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size <= MOST_BYTES:
            with np.load(path, allow_pickle=False) as arrays:
                found = {name.lower(): np.asarray(arrays[name]) for name in arrays}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise PBPriorError(
            f"Cannot read {path} ({error}). Save it again with numpy.savez, with arrays of numbers "
            "or strings and no Python objects."
        ) from error
    require(size <= MOST_BYTES, f"{path} unpacks to more than 8 GiB. Use a random part of it.")
    return {name: array for name, array in found.items() if array.ndim > 0}
