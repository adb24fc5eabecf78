"""Columns that tie a table's rows together: times, row numbers and identifiers of units.

Like the decimal mark, these are facts of the table's layout, so all its rows may show them.
"""

import re
from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pandas as pd

from pbprior.base.notes import note
from pbprior.data.groups import Layout, Times
from pbprior.data.readers.tables import cells, dates, values
from pbprior.data.readers.tables.shape import INDEX
from pbprior.errors import PBPriorError, require
from pbprior.settings.data import NO_TIME

_UNIT = (
    "patient|customer|client|speaker|subject|user|account|device|session|participant|household|"
    "person|author|member|student|employee|donor|respondent|animal|video"
)
_KEY = "id|uid|uuid|guid|mrn|pid|ssn|email"
_IDENTIFIER = re.compile(
    rf"(.* )?({_KEY}|({_UNIT})( ?(id|no|nr|nbr|num|number|code|name|key|ref|hash))?)|id .*"
)
_OF_A_UNIT = re.compile(rf"(.* )?({_UNIT}) ?(id|no|nr|nbr|number)")
_ROW_NUMBER = re.compile(r"(.* )?(index|idx|row|no|nr|number|key)|")
_TIME = re.compile(
    r"(.* )?(t|ts|time|timestamp|date|datetime|epoch|step|tick|period|second|minute|hour|day|week|"
    r"month|quarter|year|created|at)s?( .*)?"
)
_PROBED, _FEWEST_UNITS, _MANY_UNITS = 5000, 8, 20


def layout_of(
    frame: pd.DataFrame,
    time: str | None,
    groups: np.ndarray | None = None,
    ignored: Collection[str] = (),
    aside: Collection[str] = (),
    date_order: str | None = None,
) -> Layout:
    """`frame` has every column but the labels. `time` is the setting, under its column's name."""
    ordered = in_order_of_time(frame)
    names = [] if time == NO_TIME else [time] if time else ordered
    times = times_of(frame[names[0]], date_order, names[0] in ordered) if names else None
    later = [name for name in names if name == names[0] or _are_dates(frame[name])]
    inputs = [name for name in frame if name not in (*ignored, *aside, *later)]
    numbering = [name for name in inputs if _numbers_rows(name, frame[name])]
    for name in (name for name in inputs if time is None and name not in (*numbering, *ordered)):
        _refuse_if_rising(name, frame[name])
    if times and not time:
        note(
            f"The rows are in order of {times.column}, so the earliest train and the latest are "
            "counted. If their order does not matter, give data.time none."
        )
    assumed = []
    if ordered and not times:
        assumed.append(f"the rows do not drift, as declared, although {ordered[0]} orders them.")
    units = repeated_units(frame.drop(columns=later), groups)
    assumed += [
        f"rows with one value of {name} are independent, as declared by ignoring it."
        for name in units
        if name in ignored
    ]
    units = {name: count for name, count in units.items() if name not in ignored}
    return Layout(times, tuple(later), tuple(numbering), units, tuple(assumed))


def with_index(frame: pd.DataFrame, index: object) -> pd.DataFrame:
    """A DataFrame's index may be a time or an identifier too."""
    if isinstance(index, pd.RangeIndex) or not isinstance(index, pd.Index):
        return frame
    levels = {
        INDEX if name is None else str(name): index.get_level_values(level).array
        for level, name in enumerate(index.names)
    }
    known = set(map(cells.key, frame))
    return frame.assign(**{n: level for n, level in levels.items() if cells.key(n) not in known})


def is_suspect(name: str, top: pd.Series) -> bool:
    """Whether the first rows of an unused column are a reason to read the rest."""
    is_named = _IDENTIFIER.fullmatch(_words(name)) or _TIME.fullmatch(_words(name))
    return len(top) > 0 and bool(is_named or _are_dates(top) or _lie_together(_codes(top)))


def in_order_of_time(frame: pd.DataFrame) -> list[str]:
    """The dates and times by which the rows are in order, the closest order first."""
    closeness = {name: _closeness(name, column) for name, column in frame.items()}
    return sorted(filter(closeness.__getitem__, closeness), key=lambda name: -closeness[name])


def _closeness(name: str, column: pd.Series) -> float:
    """0 unless the column is a time that follows the rows, as a whole or within long stretches."""
    spread, top = _spread(column), column.iloc[:_PROBED]
    if _are_dates(spread):
        pairs = [[dates.days(_cells(part), o)[0] for part in (spread, top)] for o in ("dmy", "mdy")]
    elif _TIME.fullmatch(_words(name)) or _are_stamps(name, _numbers(spread.iloc[:20])):
        pairs = [[_numbers(spread), _numbers(top)]]
    else:
        return 0
    best = 0.0
    for whole, first in ([part[~np.isnan(part)] for part in pair] for pair in pairs):
        if len(np.unique(whole)) > 2:
            trend = abs(np.corrcoef(pd.Series(whole).rank(), np.arange(len(whole)))[0, 1])
            moves = np.sign(np.diff(first))
            is_steady = abs(moves.sum()) >= max(20, 0.8 * abs(moves).sum())
            if trend >= 0.9 or is_steady or len(set(np.sign(np.diff(whole))) - {0}) == 1:
                best = max(best, trend + 1e-9)
    return best


def _are_stamps(name: str, numbers: np.ndarray) -> bool:
    """Unix times, from seconds to nanoseconds, or dates such as 20240131."""
    ranges = [(19000101, 21001231), *((5e8 * 1000**j, 4e9 * 1000**j) for j in range(4))]
    is_within = any(((low <= numbers) & (numbers <= high)).all() for low, high in ranges)
    return is_within and not _IDENTIFIER.fullmatch(_words(name))


def times_of(column: pd.Series, date_order: str | None, is_in_order: bool) -> Times:
    column, is_date = _cells(column), _are_dates(_spread(column))
    if is_date:
        found = dates.days(column, dates.order_of(column, None, False, date_order))[0]
    else:
        found = _numbers(column)
    if is_in_order:  # A row with no time lies between its neighbours.
        found = pd.Series(found).ffill().bfill().to_numpy()
    lacking = column.index[~np.isfinite(found)]
    require(
        len(lacking) == 0,
        f"data.time is {column.name}, which has no date or number in {len(lacking):,} rows, first "
        f"in row {min(lacking, default=0)}. Fill them in, or name another column.",
    )
    return Times(str(column.name), found, is_date)


def _numbers_rows(name: str, column: pd.Series) -> bool:
    """A counter, or an identifier of single rows. New rows never share its values."""
    spread, words = _spread(column), _words(name)
    numbers = _numbers(spread.iloc[:20])
    if (numbers % 1 > 0).any() or len(np.unique(_codes(spread))) < 0.98 * len(spread):
        return False
    if _IDENTIFIER.fullmatch(words):
        return True
    steps = np.diff(_numbers(column.iloc[:_PROBED]))
    counts = any((steps == step).mean() > 0.9 for step in (1, -1))
    return counts or bool(_ROW_NUMBER.fullmatch(words) and _rises(_numbers(spread)))


def _rises(numbers: np.ndarray) -> bool:
    return bool((np.diff(numbers) > 0).all() or (np.diff(numbers) < 0).all())


def _refuse_if_rising(name: str, column: pd.Series) -> None:
    if (
        len(column) >= 20
        and _rises(_numbers(column.iloc[:20]))
        and _rises(_numbers(_cells(column)))
    ):
        raise PBPriorError(
            f"The column {name} rises or falls with every row, as a time or a row number does. If "
            f"it is a time, give --data.time {name}. If it numbers the rows, give --data.ignore "
            f"{name}. If the table is merely sorted by it, give --data.time none."
        )


def repeated_units(
    frame: pd.DataFrame, groups: np.ndarray | None, exempt: Collection[str] = ()
) -> dict[str, int]:
    """The columns that seem to name units whose rows lie in several groups, and how many."""
    top, found = frame.iloc[:_PROBED], {}
    places = {name: _places(column) for name, column in top.items()}
    for name, column in top.drop(columns=list(exempt)).items():
        count = len(np.unique(places[name]))
        if count < 2 or (_numbers(column.iloc[:50]) % 1 > 0).any() or _are_dates(column):
            continue
        if _OF_A_UNIT.fullmatch(_words(name)):
            fewest = 2
        elif (
            _IDENTIFIER.fullmatch(_words(name))
            or _has_runs(column, count)
            or (count >= _MANY_UNITS and _links_rows(name, places))
        ):
            fewest = _FEWEST_UNITS
        else:
            continue
        codes = _codes(frame[name])
        known = codes >= 0
        owners = np.arange(len(codes)) if groups is None else groups
        pairs = len(np.unique(codes[known] * len(codes) + owners[known]))
        # A few clashes of random identifiers move no bound.
        if (count := int(codes.max()) + 1) >= fewest and pairs - count > 0.02 * (owners.max() + 1):
            found[name] = count
    return found


def _has_runs(column: pd.Series, count: int) -> bool:
    """The rows of each value lie together, and not because the table is sorted by an amount."""
    if not _lie_together(_codes(column)):
        return False
    numbers = _numbers(column)
    if np.isnan(numbers).any():  # A few words are a category.
        return count >= _MANY_UNITS or column.astype(str).str.contains(r"\d").all()
    steps = set(np.diff(numbers))
    is_counter = steps <= {0, 1} and (numbers[0] in (0, 1) or count > 120)
    return is_counter or min(steps) < 0 < max(steps)


def _links_rows(name: str, places: dict[str, np.ndarray]) -> bool:
    """Whether two rows with one value are much more alike than rows with neighbouring values.

    The neighbours set an identifier apart from an amount, such as an age.
    """
    order = np.argsort(places[name], kind="stable")
    _, starts, sizes = np.unique(places[name][order], return_index=True, return_counts=True)
    repeated = np.flatnonzero(sizes[:-1] > 1)
    others = [other for other in places if other not in (name, INDEX)]
    if len(repeated) < _MANY_UNITS or len(others) < 2:
        return False
    # One pair of rows for each value, so that a common value does not decide.
    rows = order[np.stack([starts[repeated], starts[repeated] + 1, starts[repeated + 1]])]
    first, same, other = np.stack([places[n][rows] for n in others[:: 1 + len(others) // 30]], 1)
    within, across = abs(first - same), abs(first - other)
    gains = (2 * (across - within) / (across + within).mean(1, keepdims=True).clip(1e-9)).mean(0)
    return bool(gains.mean() > max(0.3, 5 * gains.std() / len(gains) ** 0.5))


def copies(frame: pd.DataFrame, answers: Collection[str]) -> np.ndarray | None:
    """The rows that repeat an earlier one in every column, where chance cannot explain that."""
    others = [name for name in frame if name not in answers]
    if len(others) < 3:
        return None
    codes = frame.iloc[:_PROBED].apply(_codes)
    generator = np.random.default_rng(0)
    by_chance = codes.assign(**{name: generator.permutation(codes[name]) for name in others})
    if codes.duplicated().sum() <= 10 * by_chance.duplicated().sum():
        return None
    return frame.apply(_codes).duplicated().to_numpy()


def _words(name: str) -> str:
    """patientID and Patient_id are both "patient id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def _spread(column: pd.Series) -> pd.Series:
    return column.iloc[:: 1 + len(column) // _PROBED]


def _cells(column: pd.Series) -> pd.Series:
    """A column that is no input has not been cleaned."""
    if column.dtype == values.TEXT or (
        isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"
    ):
        return column
    return column.astype(object).map(cells.from_value).astype(object)


def _numbers(column: pd.Series) -> np.ndarray:
    found, is_text = values.numbers(column := _cells(column), "point")
    return values.numbers(column, "comma")[0] if is_text.any() else found


def _are_dates(column: pd.Series) -> bool:
    present = [cell for cell in _cells(column.iloc[:50]) if not cells.is_missing(cell)]
    return sum(map(dates.is_date, present)) > 0.75 * len(present)


def _codes(column: pd.Series) -> np.ndarray:
    """Each row's value by its number, in order of appearance. A missing one is −1."""
    with suppress(TypeError, NotImplementedError):  # Lists and dicts have no hash.
        codes, distinct = pd.factorize(column)
        if column.dtype.kind in "iuf":
            return codes
        is_known = ~pd.Series(distinct).astype(str).str.strip().str.casefold().isin(cells.MISSING)
        return np.append(np.where(is_known, is_known.cumsum() - 1, -1), -1)[codes]
    return _codes(column.map(str))


def _places(column: pd.Series) -> np.ndarray:
    """The rank of each number, or the code of each text."""
    numbers = _numbers(column.iloc[:20])
    if np.isnan(numbers).all():
        return _codes(column)
    numbers = _numbers(column)
    return (
        _codes(column)
        if np.isnan(numbers).mean() > 0.5
        else pd.Series(numbers).rank().fillna(0).to_numpy()
    )


def _lie_together(codes: np.ndarray) -> bool:
    distinct = len(np.unique(codes))
    return distinct < len(codes) and np.count_nonzero(np.diff(codes)) == distinct - 1
