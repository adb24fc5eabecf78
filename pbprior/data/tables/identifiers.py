"""Columns that name a table's rows, or units with several rows, and rows that are copies."""

import re
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd

from pbprior.data.groups import Unit, stem_of
from pbprior.data.tables import probes
from pbprior.data.tables.shape import INDEX

_UNIT = (
    "patient|customer|client|speaker|subject|user|account|device|session|participant|household|"
    "person|author|member|student|employee|donor|respondent|animal|video"
)
_NAME = re.compile(
    rf"(.* )?(id|uid|uuid|guid|mrn|pid|ssn|email|({_UNIT})( ?(id|no|nr|nbr|num|number|code|name|"
    r"key|ref|hash))?)|id .*"
)
_OF_A_UNIT = re.compile(rf"(.* )?({_UNIT}) ?(id|no|nr|nbr|number)")
_OF_A_ROW = re.compile(r"(.* )?(index|idx|row|no|nr|number|key)|")
_FEWEST_UNITS, _MANY_UNITS = 8, 20


def is_named(name: str) -> bool:
    return bool(_NAME.fullmatch(probes.words(name)))


def numbers_rows(name: str, column: pd.Series) -> bool:
    """A counter, or an identifier of single rows. New rows never share its values."""
    top = column.iloc[: probes.ROWS]
    if (probes.numbers(top.iloc[:20]) % 1 > 0).any() or not probes.are_distinct(top):
        return False
    if is_named(name) or probes.are_texts(top):
        return is_named(name)
    # So many whole numbers from so small a range would often clash, if they were amounts.
    numbers = probes.numbers(top)
    is_dense = np.ptp(numbers) < len(top) ** 2 / 20 and top.is_unique
    steps = np.diff(numbers)
    if (steps > 0).all() or (steps < 0).all():  # Other steps than 1 may be those of a clock.
        is_dense = (abs(steps) == 1).mean() > 0.5
    return bool(is_dense or _OF_A_ROW.fullmatch(probes.words(name)))


def units(
    frame: pd.DataFrame,
    groups: np.ndarray | None,
    unused: Collection[str] = (),
    exempt: Collection[str] = (),
) -> list[Unit]:
    """The columns that seem to name units whose rows lie in several groups.

    Rows that differ only in `unused` columns are repeats, which are dealt with elsewhere.
    """
    # The first rows show small units, and rows from all over show large ones.
    parts = [frame.iloc[: probes.ROWS], *[probes.spread(frame)] * (len(frame) > probes.ROWS)]
    suspects = {n: s for part in parts[::-1] for n, s in _suspects(part, unused, exempt)}
    owners, found = np.arange(len(frame)) if groups is None else groups, []
    for name, (are_alike, example) in suspects.items():
        codes = probes.codes(frame[name].map(stem_of) if example else frame[name])
        pairs = len(np.unique((codes * len(codes) + owners)[codes >= 0]))
        # A few clashes of random identifiers move no bound.
        if pairs - (count := int(codes.max()) + 1) > 0.02 * (owners.max() + 1):
            found.append(Unit(name, count, are_alike, example))
    # The units of a wide table show in every column, so the named ones come first.
    found.sort(key=lambda unit: not is_named(unit.column))
    return [
        u
        for place, u in enumerate(found)
        if is_named(u.column) or u.count not in [v.count for v in found[:place]]
    ]


def _suspects(
    top: pd.DataFrame, unused: Collection[str], exempt: Collection[str]
) -> Iterator[tuple[str, tuple[bool, str | None]]]:
    serial = [n for n, c in top.items() if probes.are_texts(c) and probes.are_distinct(c)]
    places = pd.DataFrame({name: _places(column) for name, column in top.items()})
    inputs = [name for name in top if name not in (*unused, *serial, INDEX)]
    is_first = ~places[inputs].duplicated().to_numpy() if inputs else np.ones(len(top), bool)
    distinct = {name: places[name].to_numpy()[is_first] for name in inputs}
    for name, column in top.drop(columns=list(exempt)).items():
        mine, example = places[name].to_numpy(), None
        if name in serial and not probes.are_dates(column):
            mine, example = probes.codes(top[name].map(stem_of)), str(column.iloc[0])
        fewest = _FEWEST_UNITS if name in unused or lie_together(mine) else _MANY_UNITS
        others = [each for other, each in distinct.items() if other != name]
        are_alike = _are_alike(mine[is_first], others, fewest)
        if are_alike or (example is None and _looks_like_units(name, column)):
            yield name, (are_alike, example)


def _looks_like_units(name: str, column: pd.Series) -> bool:
    """By its name, or because the rows of each value lie together and it is no sorted amount."""
    if (probes.numbers(column.iloc[:50]) % 1 > 0).any() or probes.are_dates(column):
        return False
    count = int((codes := probes.codes(column)).max()) + 1
    if count < _FEWEST_UNITS or is_named(name):
        return count >= _FEWEST_UNITS or (
            count > 1 and bool(_OF_A_UNIT.fullmatch(probes.words(name)))
        )
    if not lie_together(codes):
        return False
    if probes.are_texts(column):  # A few words are a category.
        return count >= _MANY_UNITS or column.astype(str).str.contains(r"\d").all()
    numbers = probes.numbers(column)
    steps = np.diff(numbers[~np.isnan(numbers)])
    is_planned = np.ptp(np.bincount(codes[codes >= 0])[:-1]) == 0  # No sample has equal counts.
    return bool(is_planned or steps.min() < 0 < steps.max())


def lie_together(codes: np.ndarray) -> bool:
    count = len(np.unique(codes))
    return count < len(codes) and np.count_nonzero(np.diff(codes)) == count - 1


def _are_alike(places: np.ndarray, others: list[np.ndarray], fewest: int) -> bool:
    """Whether two rows with one value are much more alike than rows with neighbouring values.

    The neighbours set an identifier apart from an amount, such as an age.
    """
    order = np.argsort(places, kind="stable")
    _, starts, sizes = np.unique(places[order], return_index=True, return_counts=True)
    repeated = np.flatnonzero(sizes[:-1] > 1)
    if len(repeated) < fewest or len(others) < 2:
        return False
    # As many pairs of rows for each value, so that a common value does not decide.
    repeated = repeated.repeat(min(1 + 100 // len(repeated), int(np.median(sizes[repeated])) - 1))
    draw, size = np.random.default_rng(0).integers, sizes[repeated]
    first = draw(size)
    same, other = (first + draw(1, size)) % size, draw(sizes[repeated + 1])
    rows = order[starts[np.stack([repeated, repeated, repeated + 1])] + [first, same, other]]
    first, same, other = np.stack([each[rows] for each in others[:: 1 + len(others) // 30]], 1)
    strangers = abs(first - np.roll(other, len(repeated) // 3, 1)).mean(1, keepdims=True)
    gains = ((abs(first - other) - abs(first - same)) / strangers.clip(0.1)).mean(0)
    return bool(gains.mean() > max(0.3, 5 * gains.std() / len(gains) ** 0.5))


def _places(column: pd.Series) -> np.ndarray:
    """The rank of each number, or the code of each text."""
    if probes.are_texts(column) or np.isnan(numbers := probes.numbers(column)).mean() > 0.1:
        return probes.codes(column)
    return pd.Series(numbers).rank().fillna(0).to_numpy()


def names_splits(column: pd.Series) -> bool:
    found = (
        set(probes.spread(column).astype(str).str.casefold()) if probes.are_texts(column) else set()
    )
    return bool(found & {"train", "training"} and found & {"test", "val", "valid", "validation"})


def copies(frame: pd.DataFrame, answers: Collection[str]) -> np.ndarray | None:
    """A number for each distinct row, if rows are equal more often than chance explains."""
    others = [name for name in frame if name not in (*answers, INDEX)]
    if len(others) < 3:
        return None
    others = [name for name in others if not numbers_rows(name, frame[name])]
    frame = frame[[*answers, *others]]
    codes, generator = frame.iloc[: probes.ROWS].apply(probes.codes), np.random.default_rng(0)
    by_chance = codes.assign(**{name: generator.permutation(codes[name]) for name in others})
    if codes.duplicated().sum() <= 10 * by_chance.duplicated().sum():
        return None
    return hashes_of(frame)


def hashes_of(frame: pd.DataFrame) -> np.ndarray:
    return pd.util.hash_pandas_object(frame.apply(probes.codes), index=False).to_numpy()
