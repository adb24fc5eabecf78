"""Data in memory: arrays, Datasets and DataFrames from Python, or the arrays of an npz file.

Only a table is preprocessed. Arrays and Datasets from Python reach the network as they are.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pbprior.base.errors import PBPriorError, require
from pbprior.data.cells import clean
from pbprior.data.examples import Examples, Form, Source, with_class_names
from pbprior.data.groups import Layout, group_numbers, subgroups_of
from pbprior.data.labels import DECLARED_BY_THE_DATA, columns_of, read_labels
from pbprior.data.names import aligned, as_array, one_each
from pbprior.data.readers import arrays, datasets, transforms
from pbprior.data.readers.datasets import Collate
from pbprior.data.reading import Reading
from pbprior.data.split import Shuffle
from pbprior.settings import NO_TIME


class _Part(NamedTuple):
    """A training or a test set: its inputs, and its labels as they were given."""

    examples: Examples
    labels: np.ndarray
    form: Form = Form()


def load(
    dataset: Any,
    reading: Reading,
    *,
    test: Any = None,
    validation: Any = None,
    groups: Any = None,
    by: Any = None,
    collate: Collate | None = None,
) -> Source:
    """`dataset` and `test` are DataFrames, pairs (inputs, labels), Datasets or DataLoaders.

    `validation` is a DataModule's DataLoader.
    `groups` and `by` have a value for each example. Without them, `reading` may name columns.
    """
    if _is_pair(dataset):
        *dataset, groups, by = aligned(
            inputs=dataset[0], labels=dataset[1], groups=groups, subgroups=by
        )
    else:
        dataset, _, groups, by = aligned(rows=dataset, labels=None, groups=groups, subgroups=by)
    if _is_pair(test):
        test = aligned(inputs=test[0], labels=test[1])
    if arrays.is_frame(dataset):
        return _table(dataset, reading, test, groups, by)

    frame = dataset[0] if _is_pair(dataset) and arrays.is_frame(dataset[0]) else None
    require(
        reading.label is None and (frame is not None or reading.group is None),
        "label and group name columns of a DataFrame. Give one, or leave out label and give group "
        "a value for each example.",
    )
    if frame is not None and not _is_numeric(frame):  # Texts and dates need preprocessing.
        joined, titles = _joined(dataset, reading)
        test = test and _joined(test, reading)[0]
        return _table(joined, replace(reading, label=titles), test, groups, by)
    if reading.by and by is None:
        require(
            frame is not None and reading.by in frame,
            f"by is {reading.by}, and the data has no such column. Give a value for each example.",
        )
        by = dataset[0][reading.by]

    preprocessing: dict[str, Any] = {"kind": "arrays", "pixels": False}
    views = transforms.Views(dataset)
    if not _is_pair(dataset):
        others = {"test": test, "validation": validation}
        views = transforms.views_of(
            dataset, {n: v for n, v in others.items() if v is not None}, collate
        )
        dataset = views.counted
    if frame is not None:
        frame, layout, groups = _numeric_inputs(frame, reading, groups)
        preprocessing["names"] = list(map(str, frame.columns))
        if _is_pair(test) and arrays.is_frame(test[0]) and set(test[0]) >= set(frame):
            test = test[0][frame.columns], test[1]
        train = _part((frame, dataset[1]), collate, reading.workers)
    else:
        train = _part(dataset, collate, reading.workers)
        if groups is not None:
            groups = group_numbers(groups, len(train.examples), reading.spelling)
        layout, groups = _layout_of_items(dataset, train.examples, reading, groups)
    train.examples.augmented = views.augmented
    if train.examples.lengths is not None:
        preprocessing["collated"] = True
    if test is not None:
        test = _part(test, collate or getattr(dataset, "collate_fn", None), reading.workers)

    source = _labelled("the data set", train, test, reading, preprocessing, layout, groups, by)
    source = replace(source, assumptions=(*source.assumptions, *views.assumptions))
    # Under other transforms, a copy of a training example could not be recognised.
    if validation is not None and transforms.are_prepared_alike(dataset, validation, collate):
        with suppress(Exception):  # The user's own code. A run can validate on a part of S_k.
            part = _part(validation, collate, reading.workers)
            source = replace(source, validation=_with_labels(part, reading, source.classes))
    if reading.labels == "flags" and _is_pair(dataset):
        return replace(source, classes=tuple(columns_of(dataset[1])))
    if reading.labels == "class" and "text_labels" not in source.preprocessing:
        return with_class_names(source, datasets.class_names(dataset))
    return source


def load_npz(path: Path, reading: Reading) -> Source:
    found = arrays.read_npz(path)
    listing = ", ".join(found)
    pair = next((pair for pair in arrays.NPZ_PAIRS if found.keys() >= set(pair)), None)
    if pair is None:
        raise PBPriorError(
            f"{path} holds the arrays {listing}. Save the inputs as x and the labels as "
            "y, and a test set, if there is one, as x_test and y_test."
        )
    pairs = [pair, ("x_test", "y_test")] if found.keys() >= {"x_test", "y_test"} else [pair]
    inputs = found[pair[0]]
    for x, y in pairs:
        require(
            found[x].shape[1:] == inputs.shape[1:] and found[x].dtype.kind in "biuf",
            f"The inputs in {path} must be numbers, of one shape in training and test.",
        )
        require(len(found[x]) > 0, f"The array {x} in {path} has 0 rows. Give at least one.")
        _require_same_length(len(found[x]), found[y])

    def array_for(setting: str, name: str) -> np.ndarray:
        require(
            name.lower() in found, f"{setting} is {name}, and {path} holds {listing}. Name one."
        )
        return found[name.lower()]

    groups = None
    if reading.group:
        given, what = array_for("data.group", reading.group), f"The array {reading.group}"
        groups = group_numbers(given, len(inputs), reading.spelling, what)
    by = array_for("by", reading.by) if reading.by else None
    used = {name for pair in pairs for name in pair}
    beside = {n: a for n, a in found.items() if n not in used and a.shape == (len(inputs),)}
    layout, groups = _layout_of_columns(beside, reading, groups)

    preprocessing: dict[str, Any] = {"kind": "arrays", "pixels": arrays.are_pixels(inputs)}
    if reading.standardise and inputs.ndim == 2:
        from pbprior.data.tables import columns  # It imports pandas.

        leading = Shuffle.of(reading, groups, layout.times).leading_slice(len(inputs))
        preprocessing["columns"] = columns.fit(arrays.as_table(inputs), leading.numpy(), "point")
        preprocessing["width"] = inputs.shape[1]
    parts = [_Part(arrays.prepared(found[x], preprocessing), as_array(found[y])) for x, y in pairs]
    test = parts[1] if len(parts) > 1 else None
    return _labelled(path.name, parts[0], test, reading, preprocessing, layout, groups, by)


def _labelled(
    name: str,
    train: _Part,
    test: _Part | None,
    reading: Reading,
    preprocessing: dict[str, Any],
    layout: Layout,
    groups: np.ndarray | None,
    by: Any,
) -> Source:
    """Gives the examples their labels, and puts the source together."""
    rows, kind, spelling = len(train.examples), reading.labels, reading.spelling
    labels, classes = read_labels(train.labels, kind, "The label", spelling)
    train.examples.labels = torch.from_numpy(labels)
    subgroups = None if by is None else subgroups_of(by, rows, spelling, reading.by or "subgroup")

    form, preprocessing = train.form, preprocessing | layout.record
    if kind == "number":
        form = replace(form, column=train.labels.ndim == 2)
    elif kind == "class" and train.labels.dtype.kind in "biuf":
        form = replace(form, labels=_as_given(train.labels, labels, len(classes)))
    elif kind == "class" and isinstance(train.labels.flat[0], str):
        preprocessing["text_labels"] = list(classes)
    set_aside = 0
    # A regression's scale and its limit come from the leading slice too.
    if "columns" in preprocessing or kind == "number":
        set_aside = len(Shuffle.of(reading, groups, layout.times).leading_slice(rows))
    return Source(
        name=name,
        train=train.examples,
        test=_with_labels(test, reading, classes) if test else None,
        classes=classes,
        preprocessing=preprocessing,
        set_aside=set_aside,
        assumptions=(DECLARED_BY_THE_DATA,) if kind == "class" else (),
        groups=groups,
        form=form,
        subgroups=subgroups,
        layout=layout,
    )


def _with_labels(part: _Part, reading: Reading, classes: tuple[str, ...]) -> Examples:
    """A test or validation set, with its classes numbered as the training set's are."""
    kind, spelling = reading.labels, reading.spelling
    labels, _ = read_labels(part.labels, kind, "The test set", spelling, classes=classes)
    part.examples.labels = torch.from_numpy(labels)
    return part.examples


def _as_given(given: np.ndarray, numbers: np.ndarray, classes: int) -> Tensor:
    """Each class's label as the user wrote it: a number or a one-hot row."""
    examples = np.zeros(classes, dtype=int)
    examples[numbers] = np.arange(len(numbers))
    return arrays.as_inputs(given[examples])


def _part(dataset: Any, collate: Collate | None, workers: int) -> _Part:
    if not _is_pair(dataset):
        return _Part(*datasets.read(dataset, collate, workers=workers))
    labels = as_array(dataset[1])
    if collate:
        _require_same_length(len(dataset[0]), labels)
        return _Part(*datasets.read(list(zip(*dataset, strict=True)), collate))
    examples = arrays.unlabelled(dataset[0])
    _require_same_length(len(examples), labels)
    return _Part(examples, labels)


def _is_pair(dataset: Any) -> bool:
    return isinstance(dataset, tuple | list) and len(dataset) == 2


def _require_same_length(rows: int, labels: np.ndarray) -> None:
    require(
        labels.ndim > 0 and len(labels) == rows,
        f"The inputs have {rows} rows and the labels the shape {labels.shape}. "
        "Give one label for each row.",
    )


# What says that examples belong together. The modules for tables import pandas, which is slow.


def _layout_of_items(
    dataset: Any, examples: Examples, reading: Reading, groups: np.ndarray | None
) -> tuple[Layout, np.ndarray | None]:
    """A dict's keys with one value for each example are like columns, and so is a Series' index."""
    first, columns = examples.inputs(torch.tensor([0])), {}
    if isinstance(first, dict):
        keys = [key for key, part in first.items() if isinstance(part, Tensor) and part.dim() == 1]
        if keys:
            batches = [{key: batch.inputs[key] for key in keys} for batch in examples.in_order()]
            columns = {key: torch.cat([batch[key] for batch in batches]).numpy() for key in keys}
    if not _is_pair(dataset):
        return _layout_of_columns(datasets.identifiers(dataset) | columns, reading, groups)
    index = dataset[1].index if hasattr(dataset[1], "iloc") else None
    return _layout_of_columns(columns, reading, groups, index)


def _layout_of_columns(
    columns: dict[str, Any], reading: Reading, groups: np.ndarray | None, index: Any = None
) -> tuple[Layout, np.ndarray | None]:
    """The layout and the groups, from arrays that have a value for each example."""
    if not columns and index is None and reading.time_column in (None, NO_TIME):
        return Layout(), groups
    import pandas as pd

    from pbprior.data.readers import table as source
    from pbprior.data.tables import dependence

    table = source.opened(pd.DataFrame(columns, index), reading)
    return dependence.layout_of(replace(table, aside=list(table.frame)), reading, groups)


# DataFrames.


def _is_numeric(frame: Any) -> bool:
    return all(dtype.kind in "biuf" for dtype in frame.infer_objects().dtypes)


def _numeric_inputs(
    frame: Any, reading: Reading, groups: Any
) -> tuple[Any, Layout, np.ndarray | None]:
    """A DataFrame of numbers without its group and ignored columns, its layout and its groups."""
    from pbprior.data.readers import table as source
    from pbprior.data.tables import dependence

    if groups is not None:
        groups = group_numbers(groups, len(frame), reading.spelling)
    table = source.opened(frame, reading)
    layout, groups = dependence.layout_of(table, reading, reading.group or groups)
    # The user's network expects these columns, so they cannot be dropped as a table's are.
    counters = [*layout.row_numbers, *(n for n in map(str, frame) if n.startswith("Unnamed: "))]
    if counters:
        raise PBPriorError(
            f"The column {counters[0]} only numbers the rows, so new rows will not be like these. "
            "Remove it."
        )
    inputs = frame.loc[:, [clean(str(name)) not in layout.ignored for name in frame]]
    # One gap in the bound set must not change how the prior's inputs are made.
    require(
        not inputs.isna().any(axis=None),
        "The DataFrame has missing values. For a table's preprocessing, which fills them in, give "
        "one DataFrame that holds the labels too, and name their column with label=.",
    )
    return inputs, layout, groups


def _joined(pair: Any, reading: Reading) -> tuple[Any, list[str]]:
    """One DataFrame, and the names of its columns of labels."""
    labels = as_array(pair[1])
    _require_same_length(len(pair[0]), labels)
    if reading.labels == "flags":
        columns = {name: as_array(column) for name, column in columns_of(pair[1]).items()}
        require(columns.keys().isdisjoint(pair[0]), "A label is an input too. Remove its column.")
    else:
        columns = {"(label)": one_each(labels, "The label")}
    return pair[0].assign(**columns), list(columns)


def _table(frame: Any, reading: Reading, test: Any, groups: Any, by: Any) -> Source:
    """A table, which also remembers how Python spelled its classes."""
    from pbprior.data.readers import table as tables

    require(test is None or arrays.is_frame(test), "Give test as a DataFrame too.")
    source = tables.load(frame, reading, test, groups, by)
    label = next((frame[name] for name in frame.columns if str(name) == source.label), None)
    if reading.labels != "class" or label is None:
        return source
    if isinstance(label.iloc[0], str):
        firsts = np.unique(source.train.labels.numpy(), return_index=True)[1]
        spelled = {"text_labels": list(map(str, label.iloc[firsts]))}
        return replace(source, preprocessing=source.preprocessing | spelled)
    if label.dtype.kind == "f" and source.classes == ("0", "1"):
        return replace(source, form=Form(labels=torch.tensor([0.0, 1.0])))
    return source
