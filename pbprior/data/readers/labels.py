"""From the names of labels to classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np

from pbprior.base.errors import PBPriorError, note, require
from pbprior.data.readers.names import NUMBER, Spelling, loosely, multi_label, require_one_spelling

MOST_CLASSES = 10_000
_REGRESSION = (
    'give --risk.kind absolute_error or outside_tolerance (in Python, risk="absolute_error")'
)
DECLARED_BY_THE_DATA = "the list of classes is known in advance, as the one that the data shows."


def classes_to_learn(counts: Counter[str], what: str, spelling: Spelling) -> tuple[str, ...]:
    examples = ", ".join(islice(counts, 4))
    require(
        len(counts) > 1,
        f"{what} has a single class ({examples}), so there is nothing to classify. "
        "Check that it is the label.",
    )
    sparse = len(counts) > 20 and len(counts) > counts.total() / 5
    are_numbers = all(map(NUMBER.fullmatch, counts))
    if are_numbers and (sparse or len(counts) > (1000 if _are_whole(counts) else 10)):
        raise continuous(counts, what)
    if are_numbers and len(counts) > 10:
        note(
            f"{what} has {len(counts):,} different numbers, which are trained as so many classes. "
            f"If they are amounts, {_REGRESSION}."
        )
    require(
        not sparse and len(counts) <= MOST_CLASSES,
        f"{what} has {len(counts):,} different values in {counts.total():,} examples, such as "
        f"{examples}. That is too many classes to learn. Check that it is the label.",
    )
    return classes_of(counts, what, spelling)


def classes_of(counts: Counter[str], what: str, spelling: Spelling) -> tuple[str, ...]:
    """Sorted, so that their order in the data leaves no trace."""
    _require_single_label(counts, what)
    require_one_spelling(list(counts), list(map(loosely, counts)), what, "class", spelling)
    if once := [label for label, count in counts.items() if count == 1]:
        note(f"{what} has classes with one example, too few to learn or to claim much: {once[:5]}.")
    return tuple(sorted(counts, key=int) if _are_whole(counts) else sorted(counts))


def _are_whole(labels: Collection[str]) -> bool:
    return all(label.removeprefix("-").isdecimal() for label in labels)


def continuous(labels: Collection[str], what: str) -> PBPriorError:
    return PBPriorError(
        f"{what} looks continuous: it has {len(labels):,} different numbers, such as "
        f"{', '.join(islice(labels, 4))}. For a regression, {_REGRESSION}. Otherwise name the "
        "column of classes."
    )


def _require_single_label(labels: Collection[str], what: str) -> None:
    parts = {x: {part.strip("[]{}()'\" ") for part in re.split(r"[;|,]", x)} for x in labels}
    alone = {part for found in parts.values() if len(found) == 1 for part in found}
    if any(
        len(found) > 1 and found <= alone and not NUMBER.fullmatch(x) for x, found in parts.items()
    ):
        raise multi_label(what)


def numbered(labels: Sequence[str], classes: Sequence[str], what: str) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    unknown = sorted(set(labels) - set(numbers))
    require(
        not unknown,
        f"{what} has classes that the training data lacks: {', '.join(unknown[:5])}. "
        "Use two parts of one data set.",
    )
    return np.fromiter(map(numbers.__getitem__, labels), np.int64, len(labels))
