"""A table with a label column, as examples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pbprior.base.errors import PBPriorError, note, require
from pbprior.data.examples import Examples, Source
from pbprior.data.groups import FEWEST_GROUPS, Layout, group_numbers, subgroups_of
from pbprior.data.labels import (
    DECLARED_BY_THE_DATA,
    classes_to_learn,
    flags_of,
    numbered,
    numbers_of,
)
from pbprior.data.names import named
from pbprior.data.reading import Reading
from pbprior.data.tables import columns, dependence, encoding, files, identifiers, times, values
from pbprior.data.tables.shape import INDEX, Request
from pbprior.settings import NO_TIME

READER = 2
_TRUTHS = {"false": "0", "False": "0", "FALSE": "0", "true": "1", "True": "1", "TRUE": "1"}


def opened(
    given: Path | pd.DataFrame, expected: Sequence[str], reading: Reading, only: bool = False
) -> files.Table:
    stored = reading.stored or {}
    is_first = stored.get("kind") == "table" and "reader" not in stored
    request = Request(
        expected, reading.encoding, reading.sheet, is_first, only, reading.ignore, reading.earlier
    )
    request = replace(request, keeps_gaps=only)
    if isinstance(given, pd.DataFrame):
        return files.of_frame(given, request)
    return files.read(given, request)


def load(
    given: Path | pd.DataFrame,
    reading: Reading,
    test: Any = None,
    groups: Any = None,
    by: Any = None,
) -> Source:
    """`groups` and `by` are given row by row, in place of a column's name."""
    wanted = [reading.label] if isinstance(reading.label, str) else reading.label or []
    table = opened(given, list(filter(None, (*wanted, reading.group))), reading)
    table, levels = with_index(table, given)
    frame, spelling = table.frame, reading.spelling
    require(
        len(wanted) > 0,
        "Name the column that holds the label, with --data.label (in Python, label=). "
        + table.listing,
    )
    titles = list(dict.fromkeys(table.find("data.label", wanted)))
    require(
        len(titles) == 1 or reading.labels == "flags",
        "data.label names several columns. If each is a yes-or-no label, add --risk.kind hamming "
        '(in Python, risk="hamming"). Otherwise name one.',
    )
    label, subgroups = ", ".join(titles), None
    if reading.by:
        (column,) = [reading.by] if by is not None else table.find("by", [reading.by])
        terms = (frame[column], "point") if by is None else (by, None)
        subgroups = subgroups_of(terms[0], len(frame), column, terms[1], spelling)
    typed = given.select_dtypes("category") if isinstance(given, pd.DataFrame) else ()
    categorical = table.find("data.categorical", [*reading.categorical, *map(str, typed)])
    ignored = [*titles, *table.find("data.ignore", reading.ignore)]
    if reading.group:
        (group,) = table.find("data.group", [reading.group])
        require(group not in titles, "data.group is the label. Name the column of patients.")
        groups = group_numbers(frame[group], len(frame), f"The column {group}", "point", spelling)
        ignored.append(group)
    elif groups is not None:
        groups = group_numbers(groups, len(frame), "The group", None, spelling)
    layout, groups = layout_of(table, reading, groups, titles, ignored, levels)
    shuffle = replace(reading.shuffle, groups=groups, times=layout.times)
    leading, preprocessing = shuffle.leading_slice(len(frame)).numpy(), reading.stored

    if preprocessing is None:
        if numbering := [name for name in layout.row_numbers if name not in categorical]:
            note(f"Left out, because they only number the rows: {', '.join(numbering)}.")
        features = frame.drop(columns=[*ignored, *levels, *layout.dates, *numbering])
        others = features.drop(columns=categorical, errors="ignore")
        others = others.join(frame[titles]) if reading.labels == "number" else others
        decimal = reading.decimal or values.decimal_mark(others, table.separator)
        fitted = columns.fit(features, leading, decimal, categorical, reading.date_order)
        names = features.columns.intersection([column["name"] for column in fitted], sort=False)
        preprocessing = {"kind": "table", "reader": READER, "decimal": decimal}
        preprocessing |= {"columns": fitted, "names": list(names)}
        preprocessing |= {"time": layout.times.column} if layout.times else {}
        preprocessing |= {"group": layout.group} if layout.group else {}
        lost = features.drop(columns=names)
        layout = replace(layout, told_apart=any(lost[n].nunique() > 0.9 * len(lost) for n in lost))
    fitted, decimal = preprocessing["columns"], preprocessing["decimal"]
    labels, classes = _labels(frame[titles], reading, decimal)
    examples = encoding.encode(
        table.select([c["name"] for c in fitted]), fitted, decimal, checked=True
    )
    examples.labels = torch.from_numpy(labels)
    tests = None
    if test is not None:
        other = opened(test, titles, reading)
        tests = new_rows(other, preprocessing, reading)
        tests.labels = torch.from_numpy(_labels(other.select(titles), reading, decimal, classes)[0])
    return Source(
        table.name,
        examples,
        tests,
        classes,
        preprocessing,
        len(leading),
        (DECLARED_BY_THE_DATA,) * (reading.labels == "class"),
        groups=groups,
        label=label,
        subgroups=subgroups,
        layout=layout,
    )


def with_index(table: files.Table, given: Path | pd.DataFrame) -> tuple[files.Table, list[str]]:
    """With a column for each level of a DataFrame's index, and the names of those."""
    frame = dependence.with_index(table.frame, getattr(given, "index", None))
    levels = [name for name in frame if name == INDEX or name not in table.frame]
    return replace(table, frame=frame), levels


def layout_of(
    table: files.Table,
    reading: Reading,
    groups: np.ndarray | None,
    labels: Sequence[str] = (),
    ignored: Sequence[str] = (),
    aside: Sequence[str] = (),
) -> tuple[Layout, np.ndarray | None]:
    """And the groups. The columns `aside` are no inputs, although the user does not ignore them."""
    replace(reading.shuffle, groups=groups).require_enough(len(table.frame))
    time = reading.time_column
    if time and time != NO_TIME:
        (time,) = table.find("data.time", [time])
    require(time not in labels, "data.time is the label. Name the column of dates.")
    frame = table.frame.drop(columns=list(labels))
    layout = dependence.layout_of(frame, time, groups, ignored, aside, reading.date_order)

    # Rows that are plainly alike stay together, although the column that shows it is no input.
    dropped = (*ignored, *layout.dates[:1])
    alike = [u for u in layout.units if u.are_alike and u.column in dropped and not u.example]
    alike = [unit for unit in alike if unit.count >= FEWEST_GROUPS]
    if layout.times:  # Days weigh the same as groups, which is no surprise only if they are even.
        sizes = np.unique(times.days_of(layout.times), return_counts=True)[1]
        is_even = sizes.max() <= 5 * np.median(sizes)
        alike = [unit for unit in alike if is_even or unit.column not in layout.dates]
    group = None
    if reading.stored is not None:
        group = reading.stored.get("group")
    elif alike and groups is None and not reading.independent:
        group = min(alike, key=lambda unit: unit.count).column
    if group:
        note(f"Rows with one value of {group} are alike, so they count as one group.")
        keys = frame[group]
        if layout.times and group == layout.times.column:
            keys = np.unique(times.days_of(layout.times), return_inverse=True)[1]
        groups = group_numbers(keys, len(frame), f"The column {group}", None, reading.spelling)
        units = identifiers.units(frame, groups, (*dropped, *aside), layout.dates)
        layout = replace(layout, units=tuple(units), group=group)
    return _answered(
        layout, ignored, aside, table.find("data.categorical", reading.categorical)
    ), groups


def _answered(
    layout: Layout, ignored: Sequence[str], aside: Sequence[str], categorical: Sequence[str]
) -> Layout:
    """Ignoring an identifier, or calling it a category, is a declaration about its units."""
    units, assumed = [], list(layout.assumptions)
    for unit in (
        unit for unit in layout.units if unit.are_alike or unit.column not in layout.dates
    ):
        if unit.example or unit.column not in (*ignored, *categorical):
            units.append(replace(unit, is_input=unit.column not in (*aside, *layout.dates)))
        elif unit.column in ignored:
            assumed.append(
                f"rows with one value of {unit.column} are independent, as declared by ignoring it."
            )
        else:
            assumed.append(
                f"new rows come from the same units of {unit.column}, declared as categories."
            )
    is_declared = layout.is_declared or len(assumed) > len(layout.assumptions)
    return replace(layout, units=tuple(units), assumptions=tuple(assumed), is_declared=is_declared)


def _labels(
    frame: pd.DataFrame, reading: Reading, decimal: str, classes: tuple[str, ...] | None = None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The test set is given the `classes` of the training data."""
    title, what = frame.columns[0], "The label" if classes is None else "The test set's label"
    if reading.labels == "flags":
        return flags_of(frame, what, decimal)
    if reading.labels == "number":
        return numbers_of(frame[title], f"{what} {title}", decimal), ()
    found = named(frame[title], f"{what} {title}", decimal, reading.spelling)
    classes = classes or classes_to_learn(found.counts(), f"The column {title}", reading.spelling)
    return numbered(found.names, classes, "The test set")[found.codes], classes


def new_rows(table: files.Table, preprocessing: dict[str, Any], reading: Reading) -> Examples:
    """Columns may come in any order, and others are ignored."""
    fitted, usual = preprocessing["columns"], preprocessing["decimal"]
    frame = table.select([column["name"] for column in fitted])
    require(len(frame) > 0, f"{table.name} has no rows below its header. Give at least one.")
    amounts = frame[[column["name"] for column in fitted if "scaling" in column]]
    decimal = reading.decimal or values.decimal_mark(amounts, table.separator, usual)
    return encoding.encode(frame, fitted, decimal, reading.date_order)


def new_numbers(table: files.Table, names: Sequence[str], reading: Reading) -> np.ndarray:
    """For a network that took the columns of a DataFrame as they were."""
    frame = table.select(names).apply(lambda series: series.replace(_TRUTHS))
    decimal = reading.decimal or values.decimal_mark(frame, table.separator, "point")
    found = np.stack([encoding.numbers(frame[name], {}, decimal) for name in names], axis=1)
    for row, place in np.argwhere(np.isnan(found))[:1]:
        raise PBPriorError(
            f"The column {names[place]} is empty in row {frame.index[row]}, and this network takes "
            "no missing values. Fill them in."
        )
    return found
