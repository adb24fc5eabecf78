"""Columns that put a table's rows in order of time."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from pbprior.base.errors import require
from pbprior.data.groups import Times, Unit
from pbprior.data.tables import dates, identifiers, probes
from pbprior.data.tables.shape import INDEX

_NAME = re.compile(
    r"(?!.*\bper\b)(.* )?(t|ts|dt|time|stamp|timestamp|date|datetime|datum|elapsed|epoch|step|tick|"
    r"period|second|minute|hour|day|week|month|quarter|year|created)( .*)?|.* at|"
    r"(second|minute|hour|day|week|month|year)s"
)
_BIRTH = re.compile(r"birth|born|\bdob\b")
_FEWEST_ROWS = 20


def is_named(name: str) -> bool:
    return bool(_NAME.fullmatch(probes.words(name)))


def in_order(frame: pd.DataFrame) -> list[str]:
    """The dates and Unix times by which the rows are in order, the closest order first."""
    if INDEX in frame and not probes.are_texts(
        frame[INDEX]
    ):  # It shows the order before a shuffle.
        earlier = frame.iloc[probes.numbers(frame[INDEX]).argsort(kind="stable")]
        return in_order(frame.drop(columns=INDEX)) or in_order(earlier.drop(columns=INDEX))
    closeness = {
        name: _closeness(column)
        for name, column in frame.items()
        if (probes.are_dates(column) or _are_stamps(name, column))
        and not _BIRTH.search(probes.words(name))
        and _has_few_gaps(column)
    }
    return sorted(filter(closeness.__getitem__, closeness), key=lambda name: -closeness[name])


def may_be_time(name: str, column: pd.Series, is_input: bool) -> bool:
    """Whether it may order the rows in time, although it may as well be an amount."""
    if len(column) < _FEWEST_ROWS:
        return False
    top = column.iloc[: probes.ROWS]
    if name == INDEX:  # Whole numbers and other texts only name the rows.
        is_whole = not (_moments(top) % 1 > 0).any() and "days" not in str(top.iloc[0])
        return not is_whole and _closeness(column) > 0
    if probes.are_dates(column):
        return _closeness(column) > 0
    if not is_named(name):
        return is_input and _rises(column.iloc[:_FEWEST_ROWS]) and _rises(column)
    if np.isnan(_moments(top)).all():  # Its order cannot be read.
        codes = probes.codes(top)
        is_like_time = probes.are_distinct(top) or identifiers.lie_together(codes)
        return is_like_time and codes.max() >= 7 and top.astype(str).str.contains(r"\d").all()
    return _closeness(column) > 0


def _has_few_gaps(column: pd.Series) -> bool:
    return (probes.codes(probes.spread(column)) < 0).mean() <= 0.02


def _rises(column: pd.Series) -> bool:
    steps = np.diff(probes.numbers(column))
    return bool((steps > 0).all() or (steps < 0).all())


def _are_stamps(name: str, column: pd.Series) -> bool:
    """Unix times from 1985 on, in seconds to nanoseconds, or dates such as 20240131."""
    found = probes.numbers(probes.spread(column.iloc[:20]))
    is_date = (found % 1 == 0) & (found // 100 % 100 <= 12) & (found % 100 <= 31)
    ranges = [(5e8 * 1000**j, 4e9 * 1000**j) for j in range(4)] + [(19e6, 21e6)] * bool(
        is_date.all()
    )
    is_within = any(((low <= found) & (found <= high)).all() for low, high in ranges)
    return is_within and not identifiers.is_named(name)


def _moments(column: pd.Series) -> np.ndarray:
    """Numbers, or the seconds of durations and times of day."""
    if not probes.are_texts(column):
        return probes.numbers(column)
    texts = column.astype(str).str.replace(r"^(\d\d?:\d\d)$", r"\1:00", regex=True)
    is_span = texts.str.fullmatch(r"(-?[\d.]+ days?)?,? ?(\d+:\d\d:[\d.]+)?")
    return pd.to_timedelta(texts.where(is_span), errors="coerce").dt.total_seconds().to_numpy(float)


def _closeness(column: pd.Series) -> float:
    """0 unless the column follows the rows, as a whole or within long stretches."""
    parts = [probes.cleaned(probes.spread(column)), probes.cleaned(column.iloc[: probes.ROWS])]
    if probes.are_dates(column):
        readings = [[dates.days(part, order)[0] for part in parts] for order in ("dmy", "mdy")]
    else:
        readings = [list(map(_moments, parts))]
    best = 0.0
    for whole, first in ([part[~np.isnan(part)] for part in found] for found in readings):
        if len(np.unique(whole)) > 2:
            trend = abs(np.corrcoef(pd.Series(whole).rank(), np.arange(len(whole)))[0, 1])
            moves = np.sign(np.diff(first))
            is_steady = abs(moves.sum()) >= max(20, 0.8 * abs(moves).sum())
            if trend >= 0.9 or is_steady or len(set(np.sign(np.diff(whole))) - {0}) == 1:
                best = max(best, trend + 1e-9)
    return best


def read(column: pd.Series, date_order: str | None) -> Times:
    column, are_dates = probes.cleaned(column), probes.are_dates(column)
    if are_dates:
        found = dates.days(column, dates.order_of(column, None, False, date_order))[0]
    else:
        found = _moments(column)
    if _closeness(column) and _has_few_gaps(
        column
    ):  # A row with no time lies between its neighbours.
        found = pd.Series(found).ffill().bfill().to_numpy()
    lacking = column.index[~np.isfinite(found)]
    require(
        len(lacking) == 0,
        f"The column {column.name} orders the rows, and has no date or number in {len(lacking):,} "
        f"of them, first in row {min(lacking, default=0)}. Write each like 2024-01-31 18:00, or "
        "give --data.time another column.",
    )
    return Times(str(column.name), found, are_dates)


def days_that_share(losses: np.ndarray, frame: pd.DataFrame) -> Iterator[Unit]:
    """The columns of dates by which the losses vary far more than those of independent rows."""
    ranks = pd.Series(losses, dtype=float).rank().fillna(len(losses)).to_numpy()
    for name in (name for name in frame if probes.are_dates(frame[name])):
        days = (
            probes.codes(frame[name].astype(str).str.replace(r"[ T]\d\d?:.*", "", regex=True)) + 1
        )
        sizes, sums = np.bincount(days), np.bincount(days, ranks - ranks.mean())
        count, spread = np.count_nonzero(sizes), (sums**2 / sizes.clip(1)).sum()
        if count >= 8 and spread > ranks.var() * (2 * count + 10 * count**0.5):
            yield Unit(name, int(count))


def days_of(times: Times) -> np.ndarray:
    """Each row's day, or its time if that is in unknown units."""
    if times.are_dates:
        return np.floor(times.values)
    units = [86400 * 1000**j for j in range(4) if 5e8 <= times.values.min() / 1000**j <= 4e9]
    return times.values // units[0] if units else times.values
