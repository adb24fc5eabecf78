"""Faults that make `monitor` raise false alarms."""

from typing import Any

import numpy as np

from benchmarks.planted_faults.planting import Real, fault
from pbprior.bounds import monitoring

_TESTS = "monitoring/test_evidence.py::"


@fault(
    "A monitor starts afresh at each look",
    monitoring.evidence,
    f"{_TESTS}test_at_exactly_the_promise_at_most_delta_of_the_streams_raise_an_alarm",
)
def _(real: Real, losses: np.ndarray, bound: float) -> np.ndarray:
    """It looks every 100 rows, and spends all of δ on each look."""
    looks = np.split(losses, range(100, len(losses), 100))
    return np.concatenate([real(look, bound) for look in looks])


@fault(
    "Each watched claim spends all of δ",
    monitoring.deltas,
    f"{_TESTS}test_each_claim_is_watched_on_its_own_rows_with_its_part_of_delta",
)
def _(real: Real, claims: Any, delta: float) -> Any:
    return [delta] * len(claims)
