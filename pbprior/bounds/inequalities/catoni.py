"""R ≤ (1 − exp(−βR̂ − C))/(1 − exp(−β)), for a fixed β > 0: Catoni (2007)."""

import math
from collections.abc import Sequence

from pbprior.base.errors import require
from pbprior.bounds.binomial import round_up
from pbprior.bounds.grids import equally_weighted
from pbprior.bounds.inequalities.inequality import Inequality, complexity


class Catoni(Inequality):
    name = "catoni"
    parameter = "beta"

    def bound(self, risk: float, kl: float, n: int, delta: float, beta: float) -> float:
        require(0 < beta < math.inf, f"β must be finite and greater than 0, not {beta}.")
        exponent = beta * risk + complexity(risk, kl, n, delta)
        return min(1.0, round_up(math.expm1(-exponent) / math.expm1(-beta)))

    def grid(self, n: int) -> Sequence[tuple[float, float]]:
        """The best β is about √(2C/(R̂(1 − R̂))).

        Four values carry most of the weight. They suit a good prior (nC ≈ 5) at error rates from
        20% down to 0.25%. The others are for a large KL, which dwarfs their cost.
        """
        good_prior = equally_weighted([r * math.sqrt(10 / n) for r in (2.5, 5, 10, 20)], total=0.8)
        return good_prior + equally_weighted([2 ** (j / 2) for j in range(-8, 8)], total=0.2)

    def slope(self, risk: float, kl: float, n: int, delta: float, beta: float) -> float:
        return beta
