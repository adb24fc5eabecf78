"""Families of options, weighted before the bound set is seen.

An option chosen afterwards multiplies δ by its weight, so each family's weights sum to at most 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from annotated_types import MinLen

from pbprior.base.errors import require
from pbprior.bounds.binomial import round_down
from pbprior.bounds.fields import Positive, Weight


def equally_weighted(values: Sequence[float], total: float = 1.0) -> list[tuple[float, float]]:
    distinct = sorted(set(values))
    return [(value, round_down(total / len(distinct))) for value in distinct]


@dataclass(frozen=True)
class Option:
    """A choice, and the factor by which it multiplies δ."""

    value: Positive
    weight: Weight


@dataclass(frozen=True)
class ListGrid:
    options: Annotated[tuple[Option, ...], MinLen(1)]

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]]) -> "ListGrid":
        require(
            all(0 < value < math.inf and weight > 0 for value, weight in pairs)
            and math.fsum(weight for _, weight in pairs) <= 1,
            f"A grid needs positive values, and positive weights that sum to at most 1: {pairs}.",
        )
        return cls(tuple(Option(float(value), float(weight)) for value, weight in pairs))

    @classmethod
    def uniform(cls, values: Sequence[float]) -> "ListGrid":
        return cls.of(equally_weighted(values))

    @property
    def limits(self) -> tuple[float, float]:
        values = [option.value for option in self.options]
        return min(values), max(values)

    def nearest(self, value: float) -> Option:
        return min(self.options, key=lambda option: abs(math.log(option.value) - math.log(value)))


@dataclass(frozen=True)
class GeometricGrid:
    """λ_j = c·exp(−j/b) with weight 6/(π²j²), for j = 1, 2, …: the paper's scale mixture."""

    c: Positive
    b: Positive

    def option(self, j: int) -> Option:
        return Option(self.c * math.exp(-j / self.b), round_down(6 / (math.pi * j) ** 2))

    @property
    def limits(self) -> tuple[float, float]:
        """The range of λ that training searches. Below it, the noise changes no prediction."""
        return self.nearest(self.c * 1e-8).value, self.option(1).value

    def nearest(self, value: float) -> Option:
        return self.option(max(1, round(self.b * (math.log(self.c) - math.log(value)))))


VarianceGrid = ListGrid | GeometricGrid

PAPER_GRID = GeometricGrid(c=0.1, b=100.0)
MULTIPLIER_GRID = GeometricGrid(c=10_000.0, b=3.0)
SHORT_GRID = ListGrid.uniform([10 ** (-j / 2) for j in range(16)])
NAMED_GRIDS: dict[str, VarianceGrid] = {"paper": PAPER_GRID, "short": SHORT_GRID}


def combined(options: Sequence[Option], sizes: Sequence[int]) -> Option:
    """The mean of the tensors' λs, weighted by size, and the product of their grid weights."""
    mean = math.fsum(option.value * size for option, size in zip(options, sizes, strict=True))
    weight = round_down(math.prod(option.weight for option in options))
    require(
        weight > 1e-150,
        f"A λ for each of {len(options)} tensors costs too much. Use prior.grid short, name fewer "
        "in posterior.parameters, or turn prior.per_tensor off.",
    )
    return Option(mean / sum(sizes), weight)
