"""Confidence bounds for a rate: the inverted kl divergence, and Clopper and Pearson's (1934).

Everything is computed in float64, moved to the safe side of its rounding error and capped at 1.
An argument that is NaN or out of range raises.
"""

import math

from scipy.special import betainccinv

from pbprior.errors import require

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
    """The largest p with kl(q‖p) ≤ c."""
    return min(1.0, round_up(_bisect(q, c, outside=1.0)))


def kl_inverse_lower(q: float, c: float) -> float:
    """The smallest p with kl(q‖p) ≤ c."""
    return round_down(_bisect(q, c, outside=0.0))


def _bisect(q: float, c: float, outside: float) -> float:
    """The first float, going from q towards `outside`, that is not within kl-distance c of q."""
    check_rate(q)
    require(c >= 0, f"A kl budget must be at least 0, not {c}.")
    inside = q
    while (middle := (inside + outside) / 2) not in (inside, outside):
        if binary_kl(q, middle) <= c:
            inside = middle
        else:
            outside = middle
    return outside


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
