"""Every sign that a data set's rows are not independent, in one refusal."""

import numpy as np
import torch
from torch import Tensor

from pbprior.data import neighbours, oversampling
from pbprior.data.examples import Examples, Source
from pbprior.data.groups import require_no_doubt

_DECLARE = '--data.independent true (in Python, config={"data": {"independent": True}})'
_MOST_CELLS = 2_000_000


def require(
    source: Source, shuffled: Examples, hashes: np.ndarray, repeats: np.ndarray, has_classes: bool
) -> None:
    """`hashes` and `repeats` are those of the `shuffled` examples."""
    layout, labels = source.layout, shuffled.labels.numpy()
    classes = list(source.classes) if has_classes else []
    doubts = oversampling.copied(hashes, repeats, labels, classes, layout.told_apart)
    if classes and (rows := _first(source, shuffled)) is not None and rows.ndim == 2:
        doubts += oversampling.interpolated(rows, labels[: len(rows)], classes)
    doubts += [unit.doubt("--data.group") for unit in layout.units]
    if not (doubts or layout.times or layout.is_declared or source.built_in):
        doubts = _in_the_order_given(source, has_classes)
    require_no_doubt(doubts, _DECLARE)


def _first(source: Source, examples: Examples, most: int = _MOST_CELLS) -> np.ndarray | None:
    """The first inputs, or a table's cells, if they are one array."""
    read = examples.identity if "columns" in source.preprocessing else examples.inputs
    if examples.lengths is not None or not isinstance(one := read(torch.tensor([0])), Tensor):
        return None
    rows = min(len(examples), most, max(_MOST_CELLS // max(one.numel(), 1), 200))
    return read(torch.arange(rows)).double().clamp(max=1e30).numpy()


def _in_the_order_given(source: Source, has_classes: bool) -> list[str]:
    if (inputs := _first(source, source.train, neighbours.MOST_ROWS)) is None:
        return []
    count, rows = len(inputs), inputs.reshape(len(inputs), -1)
    groups = np.arange(count) if source.groups is None else source.groups[:count]
    labels = source.train.labels[:count].numpy() if has_classes else np.zeros(count)
    some = rows[:, :: 1 + rows.shape[1] // neighbours.MOST_COLUMNS]
    doubts = neighbours.overlap(inputs, groups) or neighbours.alike(some, labels, groups)
    has_names = source.preprocessing["kind"] == "table" or "names" in source.preprocessing
    if doubts or has_names or inputs.ndim != 2 or rows.shape[1] >= neighbours.MOST_COLUMNS:
        return doubts
    import pandas as pd

    from pbprior.data.readers.tables import identifiers

    return [
        f"The column {unit.column} of the array looks like the identifier of {unit.count:,} units "
        "with several rows each. Give its values as the group."
        for unit in identifiers.units(pd.DataFrame(rows).rename(columns=str), groups)
        if unit.are_alike
    ]
