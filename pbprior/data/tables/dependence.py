"""What a table's columns say about its rows: their order in time, their numbers and their units.

Like the decimal mark, these are facts of the table's layout, so all its rows may show them.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd

from pbprior.base.errors import note, require
from pbprior.data.groups import Layout
from pbprior.data.tables import cells, identifiers, probes, times
from pbprior.data.tables.shape import INDEX
from pbprior.settings import NO_TIME


def layout_of(
    frame: pd.DataFrame,
    time: str | None,
    groups: np.ndarray | None = None,
    ignored: Collection[str] = (),
    aside: Collection[str] = (),
    date_order: str | None = None,
) -> Layout:
    """`frame` has every column but the labels. `time` is the setting, under its column's name."""
    ordered = times.in_order(frame)
    names = [] if time == NO_TIME else [time] if time else ordered
    inputs = [name for name in frame if name not in (*ignored, *aside, *names)]
    numbering = [
        n for n in inputs if not times.is_named(n) and identifiers.numbers_rows(n, frame[n])
    ]
    if names and not time:
        note(
            f"The column {names[0]} orders the rows, so the earliest train and the latest are "
            "counted. If their order does not matter, give data.time none."
        )
    assumed = [] if names else _without_time(frame.drop(columns=numbering), time, ordered, inputs)
    unused = (*ignored, *aside, *numbering)
    declared = [name for name in frame if time and (name in ordered or times.is_named(name))]
    moments = times.read(frame[names[0]], date_order) if names else None
    frame = frame.assign(**{moments.column: times.days_of(moments)}) if moments else frame
    units = identifiers.units(frame, groups, (*unused, *names), set(declared) - set(names))
    found = tuple(names), tuple(numbering), tuple(units), tuple(assumed)
    return Layout(moments, *found, is_declared=bool(time and assumed))


def _without_time(
    frame: pd.DataFrame, time: str | None, ordered: list[str], inputs: list[str]
) -> list[str]:
    """What a shuffle of these rows assumes."""
    doubtful = ordered or [n for n in frame if times.may_be_time(n, frame[n], n in inputs)]
    for name in doubtful:
        require(
            time == NO_TIME,
            f"The column {name} may put the rows in order of time, and a shuffle would hide any "
            f"drift. If it does, give --data.time {name}, or for a date in several parts, join "
            "them in one column. If the order does not matter, give --data.time none.",
        )
        return [f"the rows do not drift, as declared, although {name} may order them in time."]
    return whole_period(frame)


def whole_period(frame: pd.DataFrame) -> list[str]:
    """The assumption for rows that have a time, and are not split by it."""
    named = (name for name in frame if times.is_named(name))
    dated = [
        n for n in named if probes.are_dates(frame[n]) or times.may_be_time(n, frame[n], False)
    ]
    return [
        f"new examples are like those of the whole period that the column {name} covers."
        for name in (times.in_order(frame) or dated)[:1]
    ]


def with_index(frame: pd.DataFrame, index: object) -> pd.DataFrame:
    """A DataFrame's index may be a time or an identifier too."""
    if isinstance(index, pd.RangeIndex) or not isinstance(index, pd.Index):
        return frame
    levels = {
        f"{INDEX}{level or ''}" if name is None else str(name): index.get_level_values(level).array
        for level, name in enumerate(index.names)
    }
    known = set(map(cells.key, frame))
    return frame.assign(**{n: level for n, level in levels.items() if cells.key(n) not in known})


def is_suspect(name: str, top: pd.Series) -> bool:
    """Whether the first rows of an unused column are a reason to read the rest."""
    if len(top) == 0 or identifiers.is_named(name) or times.is_named(name):
        return len(top) > 0
    if probes.are_dates(top) or identifiers.lie_together(probes.codes(top)):
        return True
    if top.dtype.kind == "f":  # Fine values that recur may be those of copies.
        return 20 <= top.nunique() < 0.98 * top.count()
    return identifiers.names_splits(top)
