"""What a table's columns say about its rows: their order in time, and the groups that they form.

Like the decimal mark, these are facts of the table's layout, so all its rows may show them.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pbprior.base.errors import note, require
from pbprior.data.cells import words
from pbprior.data.groups import (
    FEWEST_GROUPS,
    Identifier,
    Layout,
    Times,
    group_numbers,
    require_enough,
)
from pbprior.data.reading import Reading
from pbprior.data.tables import dates, identifiers, values
from pbprior.data.tables.shape import INDEX, Table
from pbprior.data.tables.values import PROBED_ROWS
from pbprior.settings import NO_TIME

_TIME_NAME = re.compile(
    r"(?!.*\bper\b)(.* )?(t|ts|dt|time|stamp|timestamp|date|datetime|datum|elapsed|epoch|step|tick|"
    r"period|second|minute|hour|day|week|month|quarter|year|created)( .*)?|.* at|"
    r"(second|minute|hour|day|week|month|year)s"
)
_BIRTH = re.compile(r"birth|born|\bdob\b")
_FEWEST_ROWS = 20
_EARLIEST_STAMP, _LATEST_STAMP = 5e8, 4e9  # Unix times of 1985 and 2096.
_TICKS_PER_SECOND = (1, 10**3, 10**6, 10**9)


def layout_of(
    table: Table, reading: Reading, groups: np.ndarray | str | None, labels: Sequence[str] = ()
) -> tuple[Layout, np.ndarray | None]:
    """The layout, and each row's group.

    Args:
        groups: The user's: a column's name, or each row's group number.
        labels: The columns of labels, which are never examined.
    """
    frame = table.frame.drop(columns=list(labels))
    categorical = table.find("data.categorical", reading.categorical)
    ignored = [*labels, *table.find("data.ignore", reading.ignore)]
    if isinstance(groups, str):
        (name,) = table.find("data.group", [groups])
        require(name not in labels, "data.group is the label. Name the column of patients.")
        what = f"The column {name}"
        groups = group_numbers(frame[name], len(frame), reading.spelling, what, decimal="point")
        ignored.append(name)
    require_enough(len(frame), groups, reading.limit)
    time = reading.time_column
    if time and time != NO_TIME:
        (time,) = table.find("data.time", [time])
    require(time not in labels, "data.time is the label. Name the column of dates.")

    layout = _found(frame, time, reading.date_order, groups, ignored, table.aside)
    if reading.stored is not None:
        group = reading.stored.get("group")
    else:
        group = None if groups is not None or reading.independent else _evident_group(layout)
    if group:
        (group,) = table.find(None, [group])
        note(f"Rows with one value of {group} are alike, so they count as one group.")
        keys = frame[group]
        if layout.times and group == layout.times.column:
            keys = np.unique(_days(layout.times), return_inverse=True)[1]
        groups = group_numbers(keys, len(frame), reading.spelling, f"The column {group}")
        unused = (*ignored, *layout.dates[:1], *table.aside)
        remaining = identifiers.of_units(frame, groups, unused, exempt=layout.dates)
        layout = replace(layout, identifiers=tuple(remaining), group=group)
    return _with_declarations(layout, table.aside, categorical), groups


def _found(
    frame: pd.DataFrame,
    time: str | None,
    date_order: str | None,
    groups: np.ndarray | None,
    ignored: Sequence[str],
    aside: Sequence[str],
) -> Layout:
    """The times, the row numbers and the identifiers. `time` is the setting data.time."""
    ordered = in_order(frame)
    splitting = [time] if time else ordered
    if time == NO_TIME:
        splitting = []
    inputs = [name for name in frame if name not in (*ignored, *aside, *splitting)]
    row_numbers = [n for n in inputs if not names_time(n) and identifiers.numbers_rows(n, frame[n])]

    times, assumptions = None, []
    if splitting:
        if not time:
            note(
                f"The column {splitting[0]} orders the rows, so the earliest train and the latest "
                "are counted. If their order does not matter, give data.time none."
            )
        times = _times(frame[splitting[0]], date_order)
        frame = frame.assign(**{times.column: _days(times)})  # Rows of one day may be related.
    else:
        assumptions = _shuffle_assumptions(frame.drop(columns=row_numbers), time, ordered, inputs)

    # By setting data.time, the user has answered for the other columns that look like times.
    answered = {n for n in frame if n in ordered or names_time(n)} if time else set()
    unused = (*ignored, *aside, *row_numbers, *splitting)
    found = identifiers.of_units(frame, groups, unused, exempt=answered - set(splitting))
    return Layout(
        times=times,
        dates=tuple(splitting),
        ignored=tuple(ignored),
        row_numbers=tuple(row_numbers),
        identifiers=tuple(found),
        assumptions=tuple(assumptions),
        is_declared=bool(time and assumptions),
    )


def _shuffle_assumptions(
    frame: pd.DataFrame, time: str | None, ordered: list[str], inputs: list[str]
) -> list[str]:
    """What a shuffle of these rows assumes. It is refused while a column may be a time."""
    doubtful = ordered or [n for n in frame if _may_be_time(n, frame[n], is_input=n in inputs)]
    if not doubtful:
        return whole_period(frame)
    name = doubtful[0]
    require(
        time == NO_TIME,
        f"The column {name} may put the rows in order of time, and a shuffle would hide any "
        f"drift. If it does, give --data.time {name}, or for a date in several parts, join "
        "them in one column. If the order does not matter, give --data.time none.",
    )
    return [f"the rows do not drift, as declared, although {name} may order them in time."]


def whole_period(frame: pd.DataFrame) -> list[str]:
    """The assumption for rows that have a time, and are not split by it."""
    dated = in_order(frame) or [
        name
        for name, column in frame.items()
        if names_time(name)
        and (values.are_dates(column) or _may_be_time(name, column, is_input=False))
    ]
    if not dated:
        return []
    return [f"new examples are like those of the whole period that the column {dated[0]} covers."]


def _evident_group(layout: Layout) -> str | None:
    """A column that is no input, and whose rows are so much alike that they must stay together."""
    dropped = (*layout.ignored, *layout.dates[:1])
    alike = [
        each
        for each in layout.identifiers
        if each.are_alike
        and each.column in dropped
        and not each.example
        and each.count >= FEWEST_GROUPS
    ]
    if layout.times:  # As groups, all days weigh the same. That is a surprise if they are uneven.
        sizes = np.unique(_days(layout.times), return_counts=True)[1]
        if sizes.max() > 5 * np.median(sizes):
            alike = [each for each in alike if each.column not in layout.dates]
    return min(alike, key=lambda each: each.count).column if alike else None


def _with_declarations(layout: Layout, aside: Sequence[str], categorical: Sequence[str]) -> Layout:
    """Ignoring an identifier, or calling it a category, is a declaration about its units."""
    unanswered, declared = [], []
    for each in layout.identifiers:
        name = each.column
        if name in layout.dates and not each.are_alike:
            continue
        if each.example or name not in (*layout.ignored, *categorical):
            unanswered.append(replace(each, is_input=name not in (*aside, *layout.dates)))
        elif name in layout.ignored:
            declared.append(
                f"rows with one value of {name} are independent, as declared by ignoring it."
            )
        else:
            declared.append(f"new rows come from the same units of {name}, declared as categories.")
    return replace(
        layout,
        identifiers=tuple(unanswered),
        assumptions=(*layout.assumptions, *declared),
        is_declared=layout.is_declared or bool(declared),
    )


def is_suspect(name: str, top: pd.Series) -> bool:
    """Whether the first rows of an unused column are a reason to read the rest."""
    if len(top) == 0:
        return False
    if identifiers.names_identifier(name) or names_time(name):
        return True
    if values.are_dates(top) or identifiers.lie_together(values.codes(top)):
        return True
    if top.dtype.kind == "f":  # Fine values that recur may be those of copies.
        return 20 <= top.nunique() < 0.98 * top.count()
    return identifiers.marks_splits(top)


def days_that_share(losses: np.ndarray, frame: pd.DataFrame) -> list[Identifier]:
    """The columns of dates by which the losses vary far more than those of independent rows."""
    ranks = pd.Series(losses, dtype=float).rank().fillna(len(losses)).to_numpy()
    found = []
    for name, column in frame.items():
        if not values.are_dates(column):
            continue
        without_hours = column.astype(str).str.replace(r"[ T]\d\d?:.*", "", regex=True)
        days = values.codes(without_hours) + 1
        sizes, sums = np.bincount(days), np.bincount(days, ranks - ranks.mean())
        count = int(np.count_nonzero(sizes))
        between_days = (sums**2 / sizes.clip(1)).sum()
        if count >= 8 and between_days > ranks.var() * (2 * count + 10 * count**0.5):
            found.append(Identifier(name, count))
    return found


# Columns that put the rows in order of time.


def names_time(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(words(name)))


def in_order(frame: pd.DataFrame) -> list[str]:
    """The dates and Unix times by which the rows are in order, the closest order first."""
    if INDEX in frame and not values.are_texts(frame[INDEX]):
        # A numeric index shows the order that the rows had before a shuffle.
        before = values.any_numbers(frame[INDEX]).argsort(kind="stable")
        frame = frame.drop(columns=INDEX)
        return in_order(frame) or in_order(frame.iloc[before])
    closeness = {
        name: _closeness(column)
        for name, column in frame.items()
        if (values.are_dates(column) or _are_stamps(name, column))
        and not _BIRTH.search(words(name))
        and _has_few_gaps(column)
    }
    return sorted((name for name in closeness if closeness[name]), key=lambda n: -closeness[n])


def _may_be_time(name: str, column: pd.Series, is_input: bool) -> bool:
    """Whether it may order the rows in time, although it may as well be an amount."""
    if len(column) < _FEWEST_ROWS:
        return False
    top = column.iloc[:PROBED_ROWS]
    if name == INDEX:  # Whole numbers and other texts only name the rows.
        is_whole = not (_moments(top) % 1 > 0).any() and "days" not in str(top.iloc[0])
        return not is_whole and _closeness(column) > 0
    if values.are_dates(column):
        return _closeness(column) > 0
    if not names_time(name):
        return is_input and _is_monotonic(column.iloc[:_FEWEST_ROWS]) and _is_monotonic(column)
    if np.isnan(_moments(top)).all():  # Its order cannot be read.
        codes = values.codes(top)
        is_like_time = values.are_distinct(top) or identifiers.lie_together(codes)
        return is_like_time and codes.max() >= 7 and top.astype(str).str.contains(r"\d").all()
    return _closeness(column) > 0


def _has_few_gaps(column: pd.Series) -> bool:
    return (values.codes(values.spread(column)) < 0).mean() <= 0.02


def _is_monotonic(column: pd.Series) -> bool:
    steps = np.diff(values.any_numbers(column))
    return bool((steps > 0).all() or (steps < 0).all())


def _are_stamps(name: str, column: pd.Series) -> bool:
    """Unix times in seconds to nanoseconds, or dates such as 20240131."""
    found = values.any_numbers(column.iloc[:20])
    ranges = [(_EARLIEST_STAMP * ticks, _LATEST_STAMP * ticks) for ticks in _TICKS_PER_SECOND]
    if ((found % 1 == 0) & (found // 100 % 100 <= 12) & (found % 100 <= 31)).all():
        ranges.append((19_000_000, 21_000_000))
    is_within = any(((low <= found) & (found <= high)).all() for low, high in ranges)
    return is_within and not identifiers.names_identifier(name)


def _moments(column: pd.Series) -> np.ndarray:
    """Numbers, or the seconds of durations and times of day."""
    if not values.are_texts(column):
        return values.any_numbers(column)
    texts = column.astype(str).str.replace(r"^(\d\d?:\d\d)$", r"\1:00", regex=True)
    is_span = texts.str.fullmatch(r"(-?[\d.]+ days?)?,? ?(\d+:\d\d:[\d.]+)?")
    return pd.to_timedelta(texts.where(is_span), errors="coerce").dt.total_seconds().to_numpy(float)


def _closeness(column: pd.Series) -> float:
    """0 unless the column follows the rows, as a whole or within long stretches."""
    spread, top = values.cleaned(values.spread(column)), values.cleaned(column.iloc[:PROBED_ROWS])
    if not values.are_dates(column):
        return _trend(_moments(spread), _moments(top))
    return max(
        _trend(dates.days(spread, order)[0], dates.days(top, order)[0]) for order in ("dmy", "mdy")
    )


def _trend(spread: np.ndarray, top: np.ndarray) -> float:
    """The rank correlation of the rows with their times, if those are in order, and otherwise 0."""
    spread, top = spread[~np.isnan(spread)], top[~np.isnan(top)]
    if len(np.unique(spread)) <= 2:
        return 0.0
    trend = abs(np.corrcoef(pd.Series(spread).rank(), np.arange(len(spread)))[0, 1])
    moves = np.sign(np.diff(top))
    is_steady = abs(moves.sum()) >= max(20, 0.8 * abs(moves).sum())
    never_turns = len(set(np.sign(np.diff(spread))) - {0}) == 1
    return trend + 1e-9 if trend >= 0.9 or is_steady or never_turns else 0.0


def _times(column: pd.Series, date_order: str | None) -> Times:
    are_dates = values.are_dates(column)
    column = values.cleaned(column)
    if are_dates:
        found = dates.days(column, dates.order_of(column, declared=date_order))[0]
    else:
        found = _moments(column)
    if _closeness(column) and _has_few_gaps(column):
        # A row with no time lies between its neighbours.
        found = pd.Series(found).ffill().bfill().to_numpy()
    lacking = column.index[~np.isfinite(found)]
    require(
        len(lacking) == 0,
        f"The column {column.name} orders the rows, and has no date or number in {len(lacking):,} "
        f"of them, first in row {min(lacking, default=0)}. Write each like 2024-01-31 18:00, or "
        "give --data.time another column.",
    )
    return Times(str(column.name), found, are_dates)


def _days(times: Times) -> np.ndarray:
    """Each row's day, or its time if that is in unknown units."""
    if times.are_dates:
        return np.floor(times.values)
    for ticks in _TICKS_PER_SECOND:
        if _EARLIEST_STAMP <= times.values.min() / ticks <= _LATEST_STAMP:
            return times.values // (86400 * ticks)
    return times.values
