"""What an inequality must provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from pbprior.base.errors import require
from pbprior.bounds.binomial import check_rate, check_sample


class Inequality(ABC):
    """A bound on the true Gibbs error that holds for all posteriors at once.

    A subclass defines `bound`, and `grid` if it has a free parameter. pbprior divides δ between the
    ks, the values of λ and that grid, so `bound` is written for one fixed choice of each.
    """

    parameter: str | None = None
    """The key under `bound` whose values replace the grid."""

    @abstractmethod
    def bound(self, risk: float, kl: float, n: int, delta: float, trade_off: float) -> float:
        """With probability 1 − δ, at least the true error of each Q that errs `risk` on n examples.

        `trade_off` is a value from the grid, or NaN if the grid is empty.
        """

    def grid(self, n: int) -> Sequence[tuple[float, float]]:
        """The free parameter's positive values, each with a weight. These sum to at most 1."""
        return ()

    def slope(self, risk: float, kl: float, n: int, delta: float, trade_off: float) -> float:
        """The nats of KL that raise the bound as much as one more error. Only training uses it."""
        here, step = self.bound(risk, kl, n, delta, trade_off), 1e-3
        by_error = self.bound(risk + step / n, kl, n, delta, trade_off) - here
        by_nat = self.bound(risk, kl + step, n, delta, trade_off) - here
        return by_error / by_nat if by_nat > 0 else 1.0


def complexity(risk: float, kl: float, n: int, delta: float) -> float:
    """C = (KL + ln(1/δ))/n. It also checks the range of every argument."""
    check_rate(risk)
    require(kl >= 0, f"The KL divergence must be at least 0, not {kl}.")
    check_sample(n, delta)
    return (kl - math.log(delta)) / n
