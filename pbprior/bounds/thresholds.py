"""The threshold that meets a target at the least cost, or else comes nearest to it."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from pbprior.bounds.claimer import most_misses
from pbprior.bounds.claims import Assessment, Wanted, shortfall
from pbprior.bounds.ledger import recall_delta
from pbprior.bounds.rates import UNCOVERED
from pbprior.bounds.rules import Rule, Score, Target
from pbprior.bounds.sample import Sample

# For a network's log-odds. It is fixed, so it needs no data.
LOG_ODDS_GRID = tuple(step / 4 for step in range(-40, 41))
LOWEST = -1e308
"""A threshold that every score reaches."""


def log_odds_grid(abstains: bool, classes: int) -> tuple[float, ...]:
    """An answer's log-odds are at least −ln(classes − 1), so all lower thresholds are one rule."""
    least = -math.log(max(1, classes - 1)) if abstains else -math.inf
    return (LOG_ODDS_GRID[0], *(t for t in LOG_ODDS_GRID[1:] if t > least))


@dataclass(frozen=True)
class Scale:
    """What is known of the scores without the examples that are counted.

    Rounding moves a score by at most `margin`, if it lies within ±`limit`.
    """

    grid: Sequence[float] = ()
    score: Score = "given"
    margin: float = 0.0
    limit: float = math.inf


def needs_grid(sample: Sample, target: Target) -> bool:
    return target.coverage is None and (target.recall is None or sample.groups is not None)


def aimed(
    sample: Sample, target: Target, wanted: Sequence[Wanted], delta: float, scale: Scale
) -> Assessment:
    """The claims under the target's rule, if there is a target."""
    return sample.assess(wanted, delta, _rule_for(sample, target, delta, scale) if target else None)


def _rule_for(sample: Sample, target: Target, delta: float, scale: Scale) -> Rule:
    """A recall or a coverage holds in every subgroup and reading, so the lowest is taken."""
    positive = target.positive_among(sample.classes)
    readings = [reading.populations(delta) for reading in sample.readings]
    populations = [population for reading in readings for population in reading]
    if target.coverage:
        return _covering(sample, target.coverage, populations, scale)
    if not needs_grid(sample, target):
        found = (_order_statistic(part, positive, target.aim, d, scale) for part, d in populations)
        return Rule(positive, target.aim, min(found), 0, scale.score, scale.margin)
    terms = len(scale.grid), scale.score, scale.margin, positive is not None
    rules = [Rule(positive, target.aim, threshold, *terms) for threshold in sorted(scale.grid)]

    @cache
    def gap(rule: Rule) -> float:
        aimed = [reading[0] for reading in readings] if rule.abstains else populations
        return max(shortfall(part.claimer(rule).claims((), rule, d)[0], rule) for part, d in aimed)

    if positive is None:
        return next((rule for rule in rules if gap(rule) <= 0), None) or min(rules, key=gap)
    # Recall falls as the threshold rises, so this finds the first test that fails.
    return rules[max(0, bisect_left(rules, True, key=lambda rule: gap(rule) > 0) - 1)]


def _order_statistic(
    sample: Sample, positive: int | None, recall: float, delta: float, scale: Scale
) -> float:
    assert sample.scores is not None
    scores = np.sort(sample.scores[sample.labels == positive])
    misses = max(0, most_misses(len(scores), recall, recall_delta(delta)))
    if len(scores) == 0 or scores[misses] < -scale.limit:
        return LOWEST
    # A little more than the margin, so that another machine counts the same rows as found.
    return min(float(scores[misses]), scale.limit) - 1.25 * scale.margin


def _covering(
    sample: Sample, coverage: float, populations: list[tuple[Sample, float]], scale: Scale
) -> Rule:
    """Wilks's tolerance limit (1941). Coverage only falls as the threshold rises, so testing every
    float from the bottom up costs nothing, with groups too."""

    def highest(part: Sample, delta: float) -> float:
        assert part.scores is not None
        scores = np.unique(part.scores[np.isfinite(part.scores)])

        def fails(threshold: float) -> bool:
            claimer = part.claimer(Rule(None, coverage, threshold, 0, covers="set"))
            tally = claimer.measure(UNCOVERED)
            return claimer.upper(UNCOVERED.name, tally, recall_delta(delta)) > 1 - coverage

        return scores[max(0, bisect_left(scores, True, key=fails) - 1)] if len(scores) else 0.0

    threshold = float(min(highest(*pair) for pair in populations)) - 1.25 * scale.margin
    terms = None, coverage, threshold, 0, scale.score, scale.margin
    if sample.risk["labels"] == "class":
        return Rule(*terms, covers="set")
    width = 1.0 if sample.widths is None else float(sample.widths.mean())
    return Rule(*terms, covers="interval", half_width=abs(threshold) * width)
