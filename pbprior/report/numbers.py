"""Printed figures, rounded to their safe side."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal, localcontext


def ceiling(bound: float, digits: int = 4) -> Decimal:
    """A bound is rounded up when it is printed, so that the printed figure holds too."""
    return Decimal(bound).quantize(Decimal(10) ** -digits, ROUND_CEILING)


def percent(bound: float) -> str:
    return f"{ceiling(bound).scaleb(2)}%"


def confidence(delta: float) -> str:
    with localcontext(Context(rounding=ROUND_FLOOR)):
        return f"{(100 - 100 * Decimal(str(delta))).normalize():f}%"


def chance(delta: float) -> str:
    return f"{100 * delta:.4g}%"
