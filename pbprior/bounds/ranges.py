"""The ranges of the numbers in a record. They are enforced when a stored certificate is read."""

from typing import Annotated

from annotated_types import Ge, Gt, Interval
from pydantic import StringConstraints

Count = Annotated[int, Ge(0)]
Size = Annotated[int, Ge(1)]
NonNegative = Annotated[float, Ge(0)]
Positive = Annotated[float, Gt(0)]
Share = Annotated[float, Interval(ge=0, le=1)]
Probability = Annotated[float, Interval(gt=0, lt=1)]
Weight = Annotated[float, Interval(gt=0, le=1)]
K = Annotated[float, Interval(ge=0, lt=1)]
Sha256 = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]
