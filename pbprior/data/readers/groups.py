"""Rows that share a patient, customer or speaker. No torch."""

from typing import Any

import numpy as np

from pbprior.data.readers.labels import coded
from pbprior.errors import require

FEWEST_GROUPS = 20


def group_numbers(values: Any, rows: int, what: str) -> np.ndarray:
    """Each row's group, numbered from 0."""
    numbers, names = coded(values, what)
    require(
        len(numbers) == rows,
        f"{what} has {len(numbers):,} values for {rows:,} rows. Give one each.",
    )
    require_enough_groups(len(names))
    return numbers


def require_enough_groups(count: int) -> None:
    require(
        count >= FEWEST_GROUPS,
        f"There are {count} groups, too few groups for any bound: a group counts as one example, "
        f"however many rows it has. Give at least {FEWEST_GROUPS}, and better some hundreds.",
    )
