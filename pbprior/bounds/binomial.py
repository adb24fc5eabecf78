"""Confidence bounds for a rate: the inverted kl divergence, and Clopper and Pearson's (1934).

Everything is computed in float64, moved to the safe side of its rounding error and capped at 1.
An argument that is NaN or out of range raises.
"""

import math

from scipy.special import betainccinv

from pbprior.base.errors import PBPriorError, require

# Relative. Far above the rounding error of the formulas below, far below any printed digit.
_MARGIN = 1e-11


def round_up(value: float) -> float:
    return value * (1 + _MARGIN)


def round_down(value: float) -> float:
    return value * (1 - _MARGIN)


def binary_kl(q: float, p: float) -> float:
    """kl(q‖p) between two coins, for 0 < p < 1."""
    return _x_log_ratio(q, p, q - p) + _x_log_ratio(1 - q, 1 - p, p - q)


def _x_log_ratio(x: float, y: float, difference: float) -> float:
    if x == 0:
        return 0.0
    # The two terms of kl nearly cancel when q is close to p, so log1p is more precise.
    if abs(difference) < y / 2:
        return x * math.log1p(difference / y)
    return x * (math.log(x) - math.log(y))


def kl_inverse(q: float, c: float) -> float:
    """The largest p with kl(q‖p) ≤ c.

    kl is convex in p, so Newton's method from above stays above the answer at every step.
    """
    _check_budget(q, c)
    p = min(math.nextafter(1, 0), q + math.sqrt(2 * q * min(c, 1)) + 2 * c)
    while p > q and (excess := binary_kl(q, p) - c) > 0:
        lower = p - excess * (p / (p - q)) * (1 - p)
        if lower >= p:
            break
        p = lower
    return min(1.0, round_up(max(p, q)))


def kl_inverse_lower(q: float, c: float) -> float:
    """The smallest p with kl(q‖p) ≤ c."""
    _check_budget(q, c)
    inside, outside = q, 0.0
    while (middle := (inside + outside) / 2) not in (inside, outside):
        if binary_kl(q, middle) <= c:
            inside = middle
        else:
            outside = middle
    return round_down(outside)


def _check_budget(q: float, c: float) -> None:
    if not (0 <= q <= 1 and c >= 0):  # Formatting the messages would be slow.
        check_rate(q)
        raise PBPriorError(f"A kl budget must be at least 0, not {c}.")


def clopper_pearson(errors: int, n: int, delta: float) -> float:
    """The largest rate at which n trials give at most `errors` errors with probability δ."""
    check_sample(n, delta)
    require(0 <= errors <= n, f"The number of errors must be between 0 and {n}, not {errors}.")
    if errors == n:
        return 1.0
    # SciPy works with 1 − p, so a tiny p also has an absolute error.
    return min(1.0, round_up(float(betainccinv(errors + 1, n - errors, delta))) + math.ulp(1.0))


def check_rate(rate: float) -> None:
    require(0 <= rate <= 1, f"An error rate must be between 0 and 1, not {rate}.")


def check_sample(n: int, delta: float) -> None:
    require(n >= 1, f"A bound needs at least one example, not {n}.")
    require(0 < delta < 1, f"δ must be strictly between 0 and 1, not {delta}.")
