"""The ranges of the numbers in a certificate, and the small records that its parts share."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge, Gt, Interval
from pydantic import StringConstraints
from typing_extensions import NotRequired, TypedDict

Count = Annotated[int, Ge(0)]
Size = Annotated[int, Ge(1)]
NonNegative = Annotated[float, Ge(0)]
Positive = Annotated[float, Gt(0)]
Share = Annotated[float, Interval(ge=0, le=1)]
Probability = Annotated[float, Interval(gt=0, lt=1)]
Weight = Annotated[float, Interval(gt=0, le=1)]
K = Annotated[float, Interval(ge=0, lt=1)]
Sha256 = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]


LabelKind = Literal["class", "number", "flags"]


class RiskFacts(TypedDict):
    """A regression's prediction is `centre` + `spread` × the network's first output."""

    kind: str
    labels: LabelKind
    limit: Positive
    binary: bool
    unit: str
    parameters: dict[str, Any]
    centre: float
    spread: Positive


ERROR_FACTS: RiskFacts = {
    "kind": "error",
    "labels": "class",
    "limit": 1.0,
    "binary": True,
    "unit": "",
    "parameters": {},
    "centre": 0.0,
    "spread": 1.0,
}


class Summary(TypedDict):
    """Measured on the counted rows, and not promised. Losses are shares of the limit.

    `baseline` is the best constant answer's. Each of `points` is a label, its prediction, and the
    relative width of its interval.
    """

    rows: Size
    mean: Share
    baseline: Share
    at_limit: Count
    points: list[list[float]]
    set_size: NotRequired[NonNegative]


@dataclass(frozen=True)
class Subgroups:
    """Each row's place in `names`, by its value in a column. With −1, it has none."""

    column: str
    names: tuple[str, ...]
    codes: np.ndarray

    def of_rows(self, rows: Any) -> "Subgroups":
        return Subgroups(self.column, self.names, self.codes[rows])


@dataclass(frozen=True)
class LedgerEntry:
    """An event that can fail, and its share of δ."""

    what: str
    delta: Probability
