"""Data that is handed over in Python. Arrays and Datasets reach the network as they are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbprior.base.errors import PBPriorError, require
from pbprior.data import labels as labelling
from pbprior.data.examples import Examples, Form, Source, with_class_names
from pbprior.data.groups import Layout, group_numbers, subgroups_of
from pbprior.data.labels import columns_of, labels_of
from pbprior.data.names import aligned, as_array, named, one_each
from pbprior.data.readers import arrays, datasets
from pbprior.data.reading import Reading
from pbprior.data.tables.cells import clean
from pbprior.settings import NO_TIME


def source_in_memory(
    dataset: Any,
    test: Any = None,
    name: str = "the data set",
    group: Any = None,
    collate: datasets.Collate | None = None,
    reading: Reading | None = None,
    by: Any = None,
    layout: Layout | None = None,
) -> Source:
    """`by` has each example's subgroup. With None, `reading.by` may name a column."""
    reading = reading or Reading()
    if _is_pair(dataset):
        *dataset, group, by = aligned(
            inputs=dataset[0], labels=dataset[1], groups=group, subgroups=by
        )
    else:
        dataset, _, group, by = aligned(rows=dataset, labels=None, groups=group, subgroups=by)
    test = aligned(inputs=test[0], labels=test[1]) if _is_pair(test) else test
    if arrays.is_frame(dataset):
        return _table(dataset, test, group, by, reading)
    frame = dataset[0] if _is_pair(dataset) and arrays.is_frame(dataset[0]) else None
    require(
        reading.label is None and (frame is not None or not isinstance(group, str)),
        "label and group name columns of a DataFrame. Give one, or leave out label and give group "
        "a value for each example.",
    )
    if frame is not None and not _is_numeric(frame):
        joined, titles = _joined(dataset, reading)
        tests = test and _joined(test, reading)[0]
        return _table(joined, tests, group, by, replace(reading, label=titles))
    if reading.by and by is None:
        require(
            frame is not None and reading.by in frame,
            f"by is {reading.by}, and the data has no such column. Give a value for each example.",
        )
        by = dataset[0][reading.by]
    if frame is not None:
        frame, group, layout = _inputs_of(frame, group, reading)
        dataset = frame, dataset[1]
    # One gap in the bound set must not change how the prior's inputs are made.
    require(
        frame is None or not frame.isna().any(axis=None),
        "The DataFrame has missing values. For a table's preprocessing, which fills them in, give "
        "one DataFrame that holds the labels too, and name their column with label=.",
    )

    train, given, form = _read(dataset, collate, reading.workers)
    train.labels, classes = _encode(given, None, reading)
    if reading.labels == "flags" and _is_pair(dataset):
        classes = tuple(columns_of(dataset[1]))
    preprocessing: dict[str, Any] = {"kind": "arrays", "pixels": False}
    if frame is not None:
        preprocessing["names"] = list(map(str, frame.columns))
        if _is_pair(test) and arrays.is_frame(test[0]) and set(test[0]) >= set(frame):
            test = test[0][frame.columns], test[1]
    tests = None
    if test is not None:
        collate = collate or getattr(dataset, "collate_fn", None)
        tests, test_labels, _ = _read(test, collate, reading.workers)
        tests.labels, _ = _encode(test_labels, classes, reading)
    if train.lengths is not None:
        preprocessing["collated"] = True
    if group is not None:
        group = group_numbers(group, len(train), "The group", None, reading.spelling)
    subgroups = None
    if by is not None:
        subgroups = subgroups_of(by, len(train), reading.by or "subgroup", None, reading.spelling)
    layout, group = (layout, group) if layout else _layout_of_keys(dataset, train, group, reading)
    preprocessing |= {"time": layout.times.column} if layout.times else {}
    source = Source(name, train, tests, classes, preprocessing, groups=group, subgroups=subgroups)
    source = replace(source, layout=layout)
    if reading.labels == "flags":
        return replace(source, form=form)
    if reading.labels == "number":  # Its scale and its limit come from the leading slice.
        shuffle = replace(reading.shuffle, groups=group, times=source.layout.times)
        leading = shuffle.leading_slice(len(train))
        return replace(source, set_aside=len(leading), form=replace(form, column=given.ndim == 2))
    form = replace(form, labels=_as_given(given, train.labels, len(classes)))
    source = replace(source, assumptions=(labelling.DECLARED_BY_THE_DATA,), form=form)
    if given.dtype.kind not in "biuf" and isinstance(given.flat[0], str):
        return replace(source, preprocessing=preprocessing | {"text_labels": list(classes)})
    return with_class_names(source, datasets.class_names(dataset))


def _inputs_of(frame: Any, group: Any, reading: Reading) -> tuple[Any, Any, Layout]:
    """A DataFrame of numbers without its group and its ignored columns, the groups, the layout."""
    from pbprior.data.tables import source as tables

    table, levels = tables.with_index(tables.opened(frame, (), reading), frame)
    ignored = table.find("data.ignore", reading.ignore)
    if isinstance(group, str):
        ignored += table.find("data.group", [group])
        group = table.frame[ignored[-1]]
    groups = (
        None
        if group is None
        else group_numbers(group, len(frame), "The group", None, reading.spelling)
    )
    layout, groups = tables.layout_of(table, reading, groups, (), ignored, levels)
    # The user's network expects its columns, so none is dropped.
    for name in [*layout.row_numbers, *(n for n in map(str, frame) if n.startswith("Unnamed: "))]:
        raise PBPriorError(
            f"The column {name} only numbers the rows, so new rows will not be like these. Remove "
            "it."
        )
    return frame.loc[:, [clean(str(name)) not in ignored for name in frame]], groups, layout


def _layout_of_keys(
    dataset: Any, examples: Examples, groups: np.ndarray | None, reading: Reading
) -> tuple[Layout, Any]:
    """A dict's keys with one value for each example are like columns, and so is a Series' index."""
    first = examples.inputs(torch.tensor([0]))
    parts = first.items() if isinstance(first, dict) else ()
    keys = [key for key, part in parts if isinstance(part, Tensor) and part.dim() == 1]
    batches = [[batch.inputs[key] for key in keys] for batch in examples.in_order()] if keys else []
    columns = (torch.cat(column).numpy() for column in zip(*batches, strict=True))
    found = dict(zip(keys, columns, strict=True))
    if not _is_pair(dataset):
        return layout_of_arrays(datasets.identifiers(dataset) | found, groups, reading)
    index = dataset[1].index if hasattr(dataset[1], "iloc") else None
    return layout_of_arrays(found, groups, reading, index)


def layout_of_arrays(
    columns: dict[str, Any], groups: np.ndarray | None, reading: Reading, index: Any = None
) -> tuple[Layout, Any]:
    """And the groups. Each array has a value for each example."""
    if not columns and index is None and reading.time_column in (None, NO_TIME):
        return Layout(), groups
    import pandas as pd

    from pbprior.data.tables import source as tables

    frame = pd.DataFrame(columns, index)
    table = tables.with_index(tables.opened(frame, (), reading), frame)[0]
    ignored = table.find("data.ignore", reading.ignore)
    return tables.layout_of(table, reading, groups, (), ignored, list(table.frame))


def _table(frame: Any, test: Any, group: Any, by: Any, reading: Reading) -> Source:
    from pbprior.data.tables import source as tables

    require(test is None or arrays.is_frame(test), "Give test as a DataFrame too.")
    source = tables.load(frame, reading, test, None if isinstance(group, str) else group, by)
    if reading.labels != "class":
        return source
    label = next((frame[c] for c in frame.columns if str(c) == source.label), None)
    if label is not None and isinstance(label.iloc[0], str):
        firsts = np.unique(source.train.labels.numpy(), return_index=True)[1]
        source.preprocessing["text_labels"] = list(map(str, label.iloc[firsts]))
    elif label is not None and label.dtype.kind == "f" and source.classes == ("0", "1"):
        return replace(source, form=Form(labels=torch.tensor([0.0, 1.0])))
    return source


def _is_pair(dataset: Any) -> bool:
    return isinstance(dataset, tuple | list) and len(dataset) == 2


def _is_numeric(frame: Any) -> bool:
    """Whether all columns are numbers. Text and dates need a table's preprocessing."""
    return all(dtype.kind in "biuf" for dtype in frame.infer_objects().dtypes)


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


def _require_same_length(rows: int, labels: np.ndarray) -> None:
    require(
        labels.ndim > 0 and len(labels) == rows,
        f"The inputs have {rows} rows and the labels the shape {labels.shape}. "
        "Give one label for each row.",
    )


def _read(
    dataset: Any, collate: datasets.Collate | None, workers: int
) -> tuple[Examples, np.ndarray, Form]:
    if not _is_pair(dataset):
        return datasets.read(dataset, collate, workers=workers)
    labels = as_array(dataset[1])
    if collate:
        _require_same_length(len(dataset[0]), labels)
        return datasets.read(list(zip(*dataset, strict=True)), collate)
    examples = arrays.unlabelled(dataset[0])
    _require_same_length(len(examples), labels)
    return examples, labels, Form()


def _encode(
    labels: np.ndarray, classes: Sequence[str] | None, reading: Reading
) -> tuple[Tensor, tuple[str, ...]]:
    """Whole numbers from 0 up are the model's own class numbers. Other labels are sorted."""
    what = "The label" if classes is None else "The test set"
    if reading.labels != "class":
        values, names = labels_of(reading.labels, labels, what, None)
        require(
            classes is None or len(classes) == len(names),
            f"{what} has other labels. Use two parts of one data set.",
        )
        return torch.from_numpy(values), names
    found = named(labels, what, None, reading.spelling)
    if classes is None:
        classes = labelling.classes_to_learn(found.counts(), what, reading.spelling)
        numbered = labels.dtype.kind in "biuf" and all(name.isdigit() for name in classes)
        if numbered and int(classes[-1]) < labelling.MOST_CLASSES:
            classes = [str(number) for number in range(int(classes[-1]) + 1)]
    numbers = labelling.numbered(found.names, classes, what)[found.codes]
    return torch.from_numpy(numbers), tuple(classes)


def _as_given(given: np.ndarray, numbers: Tensor, classes: int) -> Tensor | None:
    """Each class's label as the user wrote it, if that is a number or a one-hot row."""
    if given.dtype.kind not in "biuf":
        return None
    examples = np.zeros(classes, dtype=int)
    examples[numbers.numpy()] = np.arange(len(numbers))
    return arrays.as_inputs(given[examples])
