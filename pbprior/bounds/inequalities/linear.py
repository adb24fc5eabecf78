"""R ≤ (R̂ + τC)/(1 − 1/(2τ)), for a fixed τ > 1/2: equation (1) of Dziugaite, Arpino and Roy."""

import math
from collections.abc import Sequence

from pbprior.base.errors import require
from pbprior.bounds.binomial import round_up
from pbprior.bounds.inequalities.catoni import Catoni
from pbprior.bounds.inequalities.inequality import Inequality, complexity


class Linear(Inequality):
    name = "linear"
    parameter = "tau"

    def bound(self, risk: float, kl: float, n: int, delta: float, tau: float) -> float:
        require(0.5 < tau < math.inf, f"τ must be finite and greater than 1/2, not {tau}.")
        return min(1.0, round_up((risk + tau * complexity(risk, kl, n, delta)) * tau / (tau - 0.5)))

    def grid(self, n: int) -> Sequence[tuple[float, float]]:
        """This inequality is a relaxation of Catoni's, with τ = 1/β."""
        return [(1 / beta, weight) for beta, weight in Catoni().grid(n) if 1 / beta > 0.5]

    def slope(self, risk: float, kl: float, n: int, delta: float, tau: float) -> float:
        return 1 / tau
