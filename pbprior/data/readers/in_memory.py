"""Arrays and Datasets that are handed over in Python. Their inputs are used as they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from pbprior.compute.generators import seeded
from pbprior.compute.inputs import Inputs, count, each, tensors
from pbprior.data.examples import Examples, Source, Tensors
from pbprior.data.readers import labels as labelling
from pbprior.data.readers.groups import group_numbers
from pbprior.errors import PBPriorError, require

# A Dataset up to this size is read once and kept. A larger one is read for each batch.
KEPT_BYTES = 2**30
_LABEL_KEYS = ("label", "labels", "target", "y")


def source_in_memory(
    dataset: Any, test: Any = None, name: str = "the data set", group: Any = None
) -> Source:
    train, raw_labels = _read(dataset)
    train.labels, classes = _encode(raw_labels, None)
    tests = None
    if test is not None:
        tests, test_labels = _read(test)
        tests.labels, _ = _encode(test_labels, classes)
    preprocessing = {"kind": "arrays", "pixels": False}
    assumptions = (labelling.DECLARED_BY_THE_DATA,)
    groups = None if group is None else group_numbers(group, len(train), "The group")
    return Source(
        name, train, tests, classes, preprocessing, assumptions=assumptions, groups=groups
    )


def as_inputs(values: Any) -> Inputs:
    """Tensors on the CPU, with floats as float32 and signed integers as int64."""
    if isinstance(values, Mapping):
        return {key: as_inputs(value) for key, value in sorted(values.items())}
    if isinstance(values, tuple):
        return tuple(as_inputs(value) for value in values)
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(_native(values))
    except (TypeError, ValueError) as error:
        raise PBPriorError(f"The inputs must be arrays of numbers ({error})") from error
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        return tensor.float()
    return tensor if tensor.dtype in (torch.bool, torch.uint8) else tensor.long()


def inputs_of(dataset: Any) -> Inputs:
    """All the inputs of a Dataset, whose labels are ignored."""
    examples, labels = _read(dataset)
    return examples.inputs(torch.arange(len(labels)))


def _native(values: Any) -> np.ndarray:
    array = np.asarray(values)
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def require_finite(inputs: Inputs, positions: Tensor) -> None:
    for tensor in tensors(inputs):
        bad = positions[~tensor.isfinite().reshape(len(tensor), -1).all(1)]
        require(
            len(bad) == 0,
            f"Example {bad[:1].tolist()} has an infinite or NaN input, and so do {len(bad) - 1} "
            "others. Replace those values with finite constants.",
        )


class _DatasetExamples(Examples):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def read(self, positions: Tensor) -> tuple[Inputs, list[Any]]:
        items = [_split_item(self.dataset[position]) for position in positions.tolist()]
        try:
            inputs = default_collate([as_inputs(item[0]) for item in items])
        except (RuntimeError, TypeError, KeyError) as error:
            raise PBPriorError(
                f"The Dataset's inputs cannot be stacked into a batch ({error}). "
                "Return tensors of one shape."
            ) from error
        inputs = as_inputs(tuple(inputs) if isinstance(inputs, list) else inputs)
        require_finite(inputs, positions)
        return inputs, [np.asarray(item[1]) for item in items]

    def inputs(self, positions: Tensor) -> Inputs:
        return self.read(positions)[0]


def _split_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and (key := next((k for k in _LABEL_KEYS if k in item), None)):
        return {name: value for name, value in item.items() if name != key}, item[key]
    require(
        isinstance(item, tuple | list) and len(item) >= 2,
        "Each item of the Dataset must be (input, label), or a dict with one of the keys "
        f"{', '.join(_LABEL_KEYS)}.",
    )
    return (item[0] if len(item) == 2 else tuple(item[:-1])), item[-1]


def _read(dataset: Any) -> tuple[Examples, np.ndarray]:
    no_labels_yet = torch.empty(0)
    if isinstance(dataset, tuple | list) and len(dataset) == 2:
        inputs, labels = as_inputs(dataset[0]), dataset[1]
        labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        sizes = [len(tensor) if tensor.dim() else 0 for tensor in tensors(inputs)]
        require(
            labels.ndim > 0 and set(sizes) == {len(labels)} and len(labels) > 0,
            f"The inputs have {sizes} rows and the labels the shape {labels.shape}. "
            "Give one label for each row.",
        )
        require_finite(inputs, torch.arange(count(inputs)))
        return Tensors(inputs, no_labels_yet), labels

    require(
        hasattr(dataset, "__getitem__")
        and hasattr(dataset, "__len__")
        and not isinstance(dataset, IterableDataset | str | np.ndarray | Tensor)
        and not hasattr(dataset, "iloc")
        and len(dataset) > 0,
        f"The data is a {type(dataset).__name__}, or is empty. Give a map-style Dataset "
        "(for a DataLoader, its .dataset), or a pair (inputs, labels) of arrays.",
    )
    lazy = _DatasetExamples(dataset)
    _require_repeatable(lazy)
    size = len(dataset) * sum(tensor.nbytes for tensor in tensors(lazy.inputs(torch.tensor([0]))))
    kept, found = [], []
    for positions in torch.arange(len(dataset)).split(256):
        inputs, labels_here = lazy.read(positions)
        found += labels_here
        if size <= KEPT_BYTES:
            kept.append(inputs)
    if not kept:
        return lazy, np.array(found)
    joined = (torch.cat(parts) for parts in zip(*map(tensors, kept), strict=True))
    return Tensors(each(lambda _: next(joined), kept[0]), no_labels_yet), np.array(found)


def _require_repeatable(examples: _DatasetExamples) -> None:
    positions = torch.arange(min(64, len(examples.dataset)))
    readings = []
    for seed in (0, 1):
        with seeded(seed):
            readings.append(tensors(examples.inputs(positions)))
    require(
        all(torch.equal(first, second) for first, second in zip(*readings, strict=True)),
        "The Dataset returns different inputs each time, so the bound would be for augmented data. "
        "Remove its random transforms. The setting sgd.augment augments training alone.",
    )


def _encode(labels: np.ndarray, classes: Sequence[str] | None) -> tuple[Tensor, tuple[str, ...]]:
    """Whole numbers from 0 up are the model's own class numbers. Other labels are sorted."""
    what = "The label" if classes is None else "The test set"
    labelling.require_one_each(labels, what)
    names = [labelling.name_of(value) for value in labels.reshape(-1).tolist()]
    empty = [number for number, name in enumerate(names) if not name]
    require(not empty, f"Example {empty[:1]} has an empty label. Remove such examples.")
    if classes is None:
        classes = labelling.classes_of(names, what)
        if labels.dtype.kind in "biuf" and all(name.isdigit() for name in classes):
            require(
                int(classes[-1]) < labelling.MOST_CLASSES,
                f"The label {classes[-1]} is too large. Number the classes from 0.",
            )
            classes = [str(number) for number in range(int(classes[-1]) + 1)]
    return torch.from_numpy(labelling.numbered(names, classes, what)), tuple(classes)
