"""The exact bound's slack and coverage, beside betting, the bootstrap and DeLong's interval.

python -m benchmarks.exact --runs 1000
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import ndtri
from scipy.stats import binom, lognorm

from pbprior.bounds.betting import betting_upper
from pbprior.bounds.ranking import misordered
from pbprior.bounds.tally import Tally
from pbprior.report.text import markdown_table

DELTA, _RESAMPLES = 0.05, 400
Random = np.random.Generator
Draw = Callable[[Random, int], np.ndarray]

_PRICES = lognorm(1.2, scale=0.02)
LOSSES: dict[str, tuple[Draw, float]] = {
    "Errors, 2%": (lambda random, n: 1.0 * (random.random(n) < 0.02), 0.02),
    "Uniform": (lambda random, n: random.random(n), 0.5),
    "Log-normal, clipped": (
        lambda random, n: random.lognormal(np.log(0.02), 1.2, n).clip(max=1),
        _PRICES.expect(ub=1) + _PRICES.sf(1),
    ),
    "Small, and 1% at 0.9": (
        lambda random, n: np.where(random.random(n) < 0.01, 0.9, 0.02 * random.random(n)),
        0.01 * 0.9 + 0.99 * 0.01,
    ),
}
"""How to draw each kind, and its true mean."""


def of_losses(random: Random, draw: Draw, n: int) -> list[float]:
    """The sample's mean, and then the exact, betting, bootstrap and normal upper bounds."""
    losses = draw(random, n)
    resampled = random.choice(losses, (_RESAMPLES, n)).mean(1)
    tally = Tally.of(losses, None, binary=False)
    return _bounds(tally, losses.mean(), resampled, losses.var(ddof=1) / n)


def of_scores(random: Random, auc: float, positives: int, negatives: int) -> list[float]:
    """The same for 1 − AUC. The normal bound has DeLong's variance."""
    high = random.normal(2**0.5 * ndtri(auc), size=positives)
    low = random.normal(size=negatives)
    wrong = 1.0 * (high[:, None] < low)
    left, right = (random.multinomial(n, [1 / n] * n, _RESAMPLES) / n for n in wrong.shape)
    variance = wrong.mean(1).var(ddof=1) / positives + wrong.mean(0).var(ddof=1) / negatives
    tally = misordered(np.r_[high, low], np.arange(positives + negatives) < positives, None)
    return _bounds(tally, wrong.mean(), (left @ wrong * right).sum(1), variance)


def _bounds(tally: Tally, mean: float, resampled: np.ndarray, variance: float) -> list[float]:
    assert tally.losses is not None
    bootstrap = float(np.quantile(resampled, 1 - DELTA))
    normal = mean + ndtri(1 - DELTA) * variance**0.5
    return [mean, tally.upper(DELTA), betting_upper(tally.losses, DELTA), bootstrap, normal]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    cases: dict[str, tuple[Callable[[Random], list[float]], float]] = {
        f"{name}, n = {n:,}": (partial(of_losses, draw=draw, n=n), mean)
        for name, (draw, mean) in LOSSES.items()
        for n in (100, 1000)
    }
    for auc, high, low in ((0.8, 200, 200), (0.95, 30, 600), (0.99, 30, 600)):
        case = partial(of_scores, auc=auc, positives=high, negatives=low)
        cases[f"AUC {auc}, {high} against {low}"] = case, 1 - auc

    rows, covered = [], True
    for name, (simulate, truth) in cases.items():
        random = np.random.default_rng(0)
        mean, *bounds = np.array([simulate(random) for _ in range(runs)]).T
        rows.append([name, *(f"{(b - mean).mean():.4f}, {(b < truth).mean():.1%}" for b in bounds)])
        covered &= (bounds[0] < truth).sum() <= binom.ppf(0.999, runs, DELTA)
    print(f"The slack above the sample's mean, and how often the bound was false. δ is {DELTA}.")
    print(markdown_table(["case", "exact", "betting", "bootstrap", "normal, or DeLong"], rows))
    return 0 if covered else 1


if __name__ == "__main__":
    sys.exit(main())
