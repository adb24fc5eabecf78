"""Groups, whose rows share a patient or customer, and subgroups, such as regions. No torch."""

import re
from typing import Any
from unicodedata import normalize

import numpy as np

from pbprior.base.notes import caveat, note
from pbprior.bounds.losses import Subgroups
from pbprior.data.readers.names import named, twins
from pbprior.errors import require

FEWEST_GROUPS, _MOST_SUBGROUPS = 20, 1000
DECLARED_SUBGROUPS = "the list of subgroups is known in advance, as the one that the data shows."
_PADDING = (
    r"[.,]0+(?=\0)",  # A float's ending.
    r"[\s'_/#:-](?:(?<!\d.)(?<!\0-)|(?!\d))",  # Spaces and signs, unless they part two digits.
    r"0(?<![\d.]0)0*(?=\d)",  # Leading zeros.
)


def group_numbers(
    values: Any, rows: int, what: str, decimal: str | None = None, trusted: bool = False
) -> np.ndarray:
    """Each row's group, numbered from 0."""
    numbers, names, _ = named(values, what, decimal, trusted, are_classes=False)
    require(
        len(numbers) == rows,
        f"{what} has {len(numbers):,} values for {rows:,} rows. Give one each.",
    )
    require_enough_groups(len(names))
    joined = normalize("NFKC", "\0".join(["", *names, ""])).casefold()  # Quicker than one by one.
    for pattern in _PADDING:
        joined = re.sub(pattern, "", joined)
    if pair := twins(names, joined.split("\0")[1:]):
        caveat(
            f"{what} has {pair}, which are counted as two groups. If they are one, the bound is "
            "false: spell each group one way."
        )
    return numbers


def require_enough_groups(count: int) -> None:
    require(
        count >= FEWEST_GROUPS,
        f"There are {count} groups, too few groups for any bound: a group counts as one example, "
        f"however many rows it has. Give at least {FEWEST_GROUPS}, and better some hundreds.",
    )


def subgroups_of(values: Any, rows: int, column: str, decimal: str | None = None) -> Subgroups:
    what = f"by names {column}, which"
    codes, names, _ = named(values, what, decimal, trusted=True)
    require(
        len(codes) == rows, f"{what} has {len(codes):,} values for {rows:,} rows. Give one each."
    )
    shown = sorted(
        filter(None, names),
        key=lambda name: (not name.isdecimal(), name.isdecimal() and int(name), name),
    )
    require(len(shown) > 0, f"{what} is empty. Name another column.")
    require(
        len(shown) <= min(_MOST_SUBGROUPS, max(rows / 5, min(20, rows / 2))),
        f"{what} has {len(shown):,} different values in {rows:,} rows, such as "
        f"{', '.join(shown[:3])}. Those are identifiers or amounts, and not subgroups. Put them "
        "into a few bands. If they name patients or customers, give the column as the group.",
    )
    places = {name: place for place, name in enumerate(shown)}
    codes = np.array([places.get(name, -1) for name in names])[codes]
    if missing := int((codes < 0).sum()):
        note(f"{missing:,} rows have no value of {column}. They count only in the overall claims.")
    return Subgroups(column, tuple(shown), codes)


def name_of_subgroups(by: Any) -> str | None:
    """`by` is a column's name, or has a value for each example."""
    if by is None or isinstance(by, str):
        return by
    return str(getattr(by, "name", None) or "subgroup")
