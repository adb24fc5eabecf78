"""What a certificate says where "no setting was tuned on the bound set" would be untrue."""

import re

import numpy as np

_SIZE, _SAMPLE = 60_000, "MNIST sample"
_TITLES = {"mnist": "MNIST", "fashion-mnist": "Fashion-MNIST"}
# These tell a data set in any format, and under any name.
_FIRST_LABELS = {
    "MNIST": "504192131435361728694091",
    "Fashion-MNIST": "900302725509557910643148",
    _SAMPLE: "558118083314753504974129",
}
TUNED_INSIDE = re.compile(r"(mnist|fashion-mnist):(\d+)")
"""A preset's `tuning`: it saw so many examples of the legacy order, with split seed 0."""
RECORD_FAMILIES = (2**128, 2**164)
RECORD_TUNED = (
    "This preset was tuned on all of MNIST and Fashion-MNIST, in a family that was widened during "
    "the search and written down after it, so the bound pays for that only approximately. It pays "
    "for no further tuning."
)


def recorded_tuning(
    stated: str | None, family_size: int, name: str, labels: np.ndarray, counted: np.ndarray
) -> str | None:
    """The note to store. `counted` are the places of the largest bound set in `labels`."""
    inside = TUNED_INSIDE.fullmatch(stated or "")
    if stated and not inside:
        return stated
    for title, first in _FIRST_LABELS.items():
        if labels[: len(first)].tolist() == list(map(int, first)):
            name = title
    if family_size in RECORD_FAMILIES and name in _FIRST_LABELS:
        return RECORD_TUNED
    if not inside or name.removesuffix(" sample") != _TITLES[inside[1]]:
        return None
    seen = np.random.RandomState(0).permutation(_SIZE)[: int(inside[2])]
    if name != _SAMPLE and not np.isin(counted, seen).any():
        return None
    return (
        f"These settings were tuned on {len(seen):,} examples of {_TITLES[inside[1]]}, and this "
        "bound set holds some of them. The bound pays neither for that nor for any further tuning."
    )
