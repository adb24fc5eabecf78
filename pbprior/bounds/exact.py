"""The exact bound on a mean loss, or on a ratio of two means, for a classifier fixed in advance.

Add one example of the largest loss, weight all the examples by a flat Dirichlet draw, and take the
1 − δ quantile of the weighted mean (Gaffke 2005). On losses of 0 and 1, that is Clopper and
Pearson's bound. The proof is a preprint: Vlassis and Thomas, https://arxiv.org/abs/2607.08415.
It needs independent losses with one mean, so it serves neither the Monte Carlo nor a drawn network.
"""

import math
from collections.abc import Sequence
from itertools import count

import numpy as np
from scipy.special import log1p  # NumPy's loses digits on small complex numbers.

from pbprior.base.errors import require
from pbprior.bounds.binomial import check_sample, clopper_pearson, round_up

# With this step, the trapezoidal rule errs by about 1e-12 of the tail. The margin is in nats.
_STEP, _MARGIN = 0.25, 1e-9
_LEAST_FOR_SCIPY = 1e-200
_NEARLY_1 = 1 - 1e-12


def ratio_upper(units: Sequence[tuple[float, float, int]], delta: float) -> float:
    """Bounds E[bad]/E[bad + good]. Each of `units` is a bad share, a good one, and how often.

    For a mean, they are a loss and 1 minus it. δ may be a Fraction, if it is too small for a float.
    """
    n = sum(times for *_, times in units)
    check_sample(n, delta)
    if delta >= _LEAST_FOR_SCIPY and all(unit[:2] in ((0, 1), (1, 0)) for unit in units):
        return clopper_pearson(sum(times for bad, _, times in units if bad), n, float(delta))
    bad, good, counts = np.array([(1, 0, 1), *units], dtype=float).T  # With the extra example.
    require(
        bool(((bad >= 0) & (good >= 0) & (bad <= 1) & (good <= 1)).all()),
        "A loss lies outside [0, 1].",
    )
    numerator, denominator = delta.as_integer_ratio()
    return _quantile(bad, bad + good, counts, math.log(numerator) - math.log(denominator) - _MARGIN)


def _quantile(bad: np.ndarray, both: np.ndarray, counts: np.ndarray, log_delta: float) -> float:
    """The t whose tail is δ, by Newton's method in ln(1 − t), with bisection where that strays."""
    occurs = (counts > 0) & (both > 0)
    bad, both, counts = bad[occurs], both[occurs], counts[occurs]
    low, high = float((bad / both).min()), 1.0
    mean = counts @ bad / (counts @ both)
    spread = math.sqrt(counts @ (bad - mean * both) ** 2) / (counts @ both)
    t = mean + spread * math.sqrt(-log_delta)
    while round_up(low) < high:
        t = t if low < t < high else (low + high) / 2
        log_tail, slope = _log_tail(bad - t * both, both, counts)
        excess = log_tail - log_delta
        low, high = (t, high) if excess > 0 else (low, t)
        if slope < 0:
            t -= (1 - t) * math.expm1(min(excess / slope / (1 - t), 50))
            if abs(excess) < 1e-6 * min(1, -log_delta):  # What is left is its square.
                return min(1.0, round_up(float(t)))
        t = min(t, _NEARLY_1)
    return min(1.0, round_up(float(high)))


def _log_tail(weights: np.ndarray, both: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """ln Pr[Σ weights·Gamma(counts) > 0], and its slope in t, where weights = bad − t·both.

    The tail is the integral of M(s)/(2πi·s) up a line, with M(s) = Π (1 − s·weights)^−counts.
    The line is bent into the path of steepest descent from the saddle point. There the integrand
    is its peak times exp(−u²/2), so nothing cancels, whatever the counts and however small δ is.
    """
    saddle = _saddle(weights, counts)
    log_peak = -counts @ np.log1p(-saddle * weights)
    pull = counts * both / (1 - saddle * weights)
    # At s = saddle·(1 + z), the integrand is its peak times Π (1 − z·poles)^−orders.
    poles = np.append(saddle * weights / (1 - saddle * weights), -1.0)
    orders = np.append(counts, 1.0)

    z = 0j
    velocity = before = 1j / math.sqrt(orders @ poles**2)  # dz/du
    area, moment = velocity / 2, velocity / 2 * pull.sum()
    for u in count(_STEP, _STEP):
        z += _STEP * (3 * velocity - before) / 2
        z, gradient = _on_path(z, -u * u / 2, poles, orders)
        before, velocity = velocity, -u / gradient
        term = math.exp(-u * u / 2) * velocity
        area += term
        moment += term * (1 + z) * (pull / (1 - z * poles[:-1])).sum()
        if abs(term) < 1e-13 * area.imag:
            break
    return log_peak + math.log(_STEP * area.imag / math.pi), -saddle * moment.imag / area.imag


def _saddle(weights: np.ndarray, counts: np.ndarray) -> float:
    """Where M(s)/s is least. Its equation is convex, so Newton's method descends to it."""
    s = (1 - 0.5 / (counts.sum() + 2)) / weights.max()
    step = s
    while step > 1e-10 * s * (1 - s * weights.max()) and s - step != s:
        inverse = 1 / (1 - s * weights)
        terms = counts * weights * inverse
        step = (s * terms.sum() - 1) / (terms @ inverse)
        s -= step
    return float(s)


def _on_path(
    z: complex, level: float, poles: np.ndarray, orders: np.ndarray
) -> tuple[complex, complex]:
    """The point near z where −Σ orders·ln(1 − z·poles) is `level`, and the gradient there.

    Above the real line there is only one such point.
    """
    for _ in range(50):
        moved = -z * poles
        inverse = poles / (1 + moved)
        terms = orders * inverse
        gradient = complex(terms.sum())
        step = (level + complex((orders * log1p(moved)).sum())) / gradient
        z += step
        if abs(step) < min(1e-4, 1e-7 * math.exp(-level / 2)) * z.imag:
            return z, gradient + step * complex(terms @ inverse)
        z = complex(z.real, abs(z.imag))
    raise ArithmeticError("The exact bound did not converge.")
