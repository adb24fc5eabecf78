"""R ≤ kl⁻¹(R̂, C + ln(2√n)/n): Seeger (2002), with the constant of Maurer (2004)."""

import math

from pbprior.bounds.binomial import kl_inverse
from pbprior.bounds.inequalities.inequality import Inequality, complexity


class KL(Inequality):
    name = "kl"

    def bound(
        self, risk: float, kl: float, n: int, delta: float, trade_off: float = math.nan
    ) -> float:
        return kl_inverse(risk, complexity(risk, kl, n, delta) + math.log(2 * math.sqrt(n)) / n)

    def slope(self, risk: float, kl: float, n: int, delta: float, trade_off: float) -> float:
        bound = self.bound(risk, kl, n, delta)
        return math.log(bound * (1 - risk) / (risk * (1 - bound)))
