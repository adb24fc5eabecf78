"""Columns that name a table's rows, or units with several rows, and rows that are copies."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from pbprior.data.cells import words
from pbprior.data.groups import Identifier, stem_of
from pbprior.data.tables import values
from pbprior.data.tables.shape import INDEX
from pbprior.data.tables.values import PROBED_ROWS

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


def names_identifier(name: str) -> bool:
    return bool(_NAME.fullmatch(words(name)))


def numbers_rows(name: str, column: pd.Series) -> bool:
    """Whether it is a counter, or an identifier of single rows. New rows never share its values."""
    top = column.iloc[:PROBED_ROWS]
    if values.has_fractions(top.iloc[:20]) or not values.are_distinct(top):
        return False
    if names_identifier(name):
        return True
    if values.are_texts(top):
        return False
    # So many whole numbers from so small a range would often clash, if they were amounts.
    numbers = values.any_numbers(top)
    is_dense = np.ptp(numbers) < len(top) ** 2 / 20 and top.is_unique
    steps = np.diff(numbers)
    if (steps > 0).all() or (steps < 0).all():  # Other steps than 1 may be those of a clock.
        is_dense = (abs(steps) == 1).mean() > 0.5
    return bool(is_dense or _OF_A_ROW.fullmatch(words(name)))


def of_units(
    frame: pd.DataFrame,
    groups: np.ndarray | None,
    unused: Collection[str] = (),
    exempt: Collection[str] = (),
) -> list[Identifier]:
    """The columns that seem to name units whose rows lie in several groups.

    Args:
        unused: Columns that are no inputs. Rows that differ only in those are repeats, which are
            dealt with elsewhere.
        exempt: Columns that are never taken for an identifier.
    """
    # Rows from all over show large units, and the first rows show small ones.
    suspects = _suspects(values.spread(frame), unused, exempt) if len(frame) > PROBED_ROWS else {}
    suspects |= _suspects(frame.iloc[:PROBED_ROWS], unused, exempt)
    owners = np.arange(len(frame)) if groups is None else groups
    found = []
    for name, suspect in suspects.items():
        codes = values.codes(frame[name].map(stem_of) if suspect.example else frame[name])
        count = int(codes.max()) + 1
        pairs = len(np.unique((codes * len(codes) + owners)[codes >= 0]))  # Of a unit and a group.
        # A few clashes of random identifiers move no bound.
        if pairs - count > 0.02 * (owners.max() + 1):
            found.append(replace(suspect, count=count))
    # The units of a wide table show in every column, so an unnamed one is reported only once.
    reported = [each for each in found if names_identifier(each.column)]
    for each in found:
        if each.count not in [other.count for other in reported]:
            reported.append(each)
    return reported


def _suspects(
    rows: pd.DataFrame, unused: Collection[str], exempt: Collection[str]
) -> dict[str, Identifier]:
    """The columns that look like identifiers in these rows. Their units are not yet counted."""
    serial = [n for n, c in rows.items() if values.are_texts(c) and values.are_distinct(c)]
    ranks = pd.DataFrame({name: _ranks(column) for name, column in rows.items()})
    inputs = [name for name in rows if name not in (*unused, *serial, INDEX)]
    is_first = ~ranks[inputs].duplicated().to_numpy() if inputs else np.ones(len(rows), bool)
    distinct = {name: ranks[name].to_numpy()[is_first] for name in inputs}
    suspects = {}
    for name, column in rows.drop(columns=list(exempt)).items():
        units, example = ranks[name].to_numpy(), None
        if name in serial and not values.are_dates(column):
            units, example = values.codes(column.map(stem_of)), str(column.iloc[0])
        fewest = _FEWEST_UNITS if name in unused or lie_together(units) else _MANY_UNITS
        others = [each for other, each in distinct.items() if other != name]
        are_alike = _are_alike(units[is_first], others, fewest)
        if are_alike or (example is None and _looks_like_units(name, column)):
            suspects[name] = Identifier(name, count=0, are_alike=are_alike, example=example)
    return suspects


def _looks_like_units(name: str, column: pd.Series) -> bool:
    """By its name, or because the rows of each value lie together and it is no sorted amount."""
    if values.has_fractions(column.iloc[:50]) or values.are_dates(column):
        return False
    codes = values.codes(column)
    count = int(codes.max()) + 1
    if count < _FEWEST_UNITS:
        return count > 1 and bool(_OF_A_UNIT.fullmatch(words(name)))
    if names_identifier(name):
        return True
    if not lie_together(codes):
        return False
    if values.are_texts(column):  # A few words are a category.
        return count >= _MANY_UNITS or column.astype(str).str.contains(r"\d").all()
    numbers = values.any_numbers(column)
    steps = np.diff(numbers[~np.isnan(numbers)])
    is_planned = np.ptp(np.bincount(codes[codes >= 0])[:-1]) == 0  # No sample has equal counts.
    return bool(is_planned or steps.min() < 0 < steps.max())


def lie_together(codes: np.ndarray) -> bool:
    """Whether some values repeat, and the rows of each value follow one another."""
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
    draw = np.random.default_rng(0).integers
    size = sizes[repeated]
    first = draw(size)
    second = (first + draw(1, size)) % size
    neighbour = draw(sizes[repeated + 1])
    # Each of these has a row for each of up to 30 other columns, and a column for each pair.
    columns = others[:: 1 + len(others) // 30]
    one, same, near = (
        np.stack([column[order[rows]] for column in columns])
        for rows in (
            starts[repeated] + first,
            starts[repeated] + second,
            starts[repeated + 1] + neighbour,
        )
    )
    strangers = abs(one - np.roll(near, len(repeated) // 3, 1)).mean(1, keepdims=True)
    gains = ((abs(one - near) - abs(one - same)) / strangers.clip(0.1)).mean(0)
    return bool(gains.mean() > max(0.3, 5 * gains.std() / len(gains) ** 0.5))


def _ranks(column: pd.Series) -> np.ndarray:
    """The rank of each number, or the code of each text."""
    if values.are_texts(column) or np.isnan(numbers := values.any_numbers(column)).mean() > 0.1:
        return values.codes(column)
    return pd.Series(numbers).rank().fillna(0).to_numpy()


def marks_splits(column: pd.Series) -> bool:
    """Whether it says which rows are for training and which for testing."""
    if not values.are_texts(column):
        return False
    found = set(values.spread(column).astype(str).str.casefold())
    return bool(found & {"train", "training"} and found & {"test", "val", "valid", "validation"})


def hashes_if_copied(
    frame: pd.DataFrame, answers: Collection[str], labels: np.ndarray, classes: int
) -> np.ndarray | None:
    """For a table of predictions: a hash of each row, if equal rows may be copies.

    They may be where a name repeats, or where rows are equal more often than chance explains.
    `answers` are the columns of labels, predictions, scores and groups.
    """
    for name, column in frame.drop(columns=list(answers)).items():
        may_name = name == INDEX or values.are_texts(column)
        if may_name and _names_examples(column, labels, classes) and not column.is_unique:
            return _hashes(frame)
    others = [name for name in frame if name not in (*answers, INDEX)]
    if len(others) < 3:
        return None
    others = [name for name in others if not numbers_rows(name, frame[name])]
    frame = frame[[*answers, *others]]
    codes = frame.iloc[:PROBED_ROWS].apply(values.codes)
    generator = np.random.default_rng(0)
    by_chance = codes.assign(**{name: generator.permutation(codes[name]) for name in others})
    if codes.duplicated().sum() <= 10 * by_chance.duplicated().sum():
        return None
    return _hashes(frame)


def _names_examples(column: pd.Series, labels: np.ndarray, classes: int) -> bool:
    """Resampling repeats an index or a file's name, each time with the same label."""
    codes, labels = values.codes(column.iloc[:PROBED_ROWS]), labels[:PROBED_ROWS]
    _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
    return len(firsts) >= max(20, 2 * classes) and bool((labels[firsts][places] == labels).all())


def _hashes(frame: pd.DataFrame) -> np.ndarray:
    return pd.util.hash_pandas_object(frame.apply(values.codes), index=False).to_numpy()
