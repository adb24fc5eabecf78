"""An inequality from outside pbprior: PAC-Bayes-λ, of Thiemann et al. (2017).

R ≤ (R̂ + (KL + ln(2√n/δ))/(λn))/(1 − λ/2), for λ in (0, 2). Their λ is the trade-off here.
"""

import math

import pbprior


class Thiemann(pbprior.Inequality):
    def __init__(self, values: int = 8) -> None:
        self.values = values

    def bound(self, risk: float, kl: float, n: int, delta: float, trade_off: float) -> float:
        nats = kl + math.log(2 * math.sqrt(n) / delta)
        return (risk + nats / (trade_off * n)) / (1 - trade_off / 2)

    def grid(self, n: int) -> list[tuple[float, float]]:
        return [(1.5 / 2**j, 1 / self.values) for j in range(self.values)]
