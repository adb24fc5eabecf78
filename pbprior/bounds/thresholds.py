"""The threshold that meets a target at the least cost, or else comes nearest to it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pbprior.bounds.claimer import most_misses
from pbprior.bounds.claims import Assessment, Wanted, shortfall
from pbprior.bounds.ledger import target_delta
from pbprior.bounds.rates import UNCOVERED
from pbprior.bounds.rules import Rule, Score, Target
from pbprior.bounds.sample import Sample

# For a network's log-odds. It is fixed, so it needs no data.
LOG_ODDS_GRID = tuple(step / 4 for step in range(-40, 41))
LOWEST = -1e308
"""A threshold that every score reaches."""
# A threshold keeps this many margins from the score that set it. A little more than one, so that
# another machine counts the same rows as found.
_CLEARANCE = 1.25

Populations = Sequence[tuple[Sample, float]]
"""The samples in which a target must hold, each with its part of δ."""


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


def aimed(
    sample: Sample, target: Target, wanted: Sequence[Wanted], delta: float, scale: Scale
) -> Assessment:
    """The claims about a fixed classifier, under the target's rule if there is a target."""
    rule = _rule_for(sample, target, delta, scale) if target else None
    return sample.assess(wanted, delta, rule)


def needs_grid(sample: Sample, target: Target) -> bool:
    """Whether the threshold must come from a grid that was fixed without the sample."""
    return target.coverage is None and (target.recall is None or sample.grouped)


def _rule_for(sample: Sample, target: Target, delta: float, scale: Scale) -> Rule:
    positive = target.positive_among(sample.classes)
    if target.answered_error:  # It is aimed at over all the examples, in each reading.
        wholes = [reading.populations(delta)[0] for reading in sample.readings]
        return _abstaining(wholes, target.answered_error, scale)
    # A recall or a coverage must hold in every subgroup too.
    populations = [each for reading in sample.readings for each in reading.populations(delta)]
    if target.coverage:
        return _covering(sample, populations, target.coverage, scale)
    if needs_grid(sample, target):
        return _recall_on_grid(populations, positive, target.aim, scale)
    return _recall_at_order_statistic(populations, positive, target.aim, scale)


def _abstaining(populations: Populations, error: float, scale: Scale) -> Rule:
    """The lowest threshold that proves the error, and so answers the most."""
    shortfalls = {}
    for rule in _rules_on_grid(None, error, scale):
        shortfalls[rule] = _shortfall(populations, rule)
        if shortfalls[rule] <= 0:
            return rule
    return min(shortfalls, key=shortfalls.__getitem__)


def _recall_on_grid(
    populations: Populations, positive: int | None, recall: float, scale: Scale
) -> Rule:
    """Recall falls as the threshold rises, so the grid is tested from the bottom up."""
    rules = _rules_on_grid(positive, recall, scale)
    return _last_to_pass(rules, fails=lambda rule: _shortfall(populations, rule) > 0)


def _rules_on_grid(positive: int | None, target: float, scale: Scale) -> list[Rule]:
    return [
        Rule(
            positive=positive,
            target=target,
            threshold=threshold,
            grid_size=len(scale.grid),
            score=scale.score,
            margin=scale.margin,
            ordered=positive is not None,
        )
        for threshold in sorted(scale.grid)
    ]


def _shortfall(populations: Populations, rule: Rule) -> float:
    """How far the rule is from its target, in the population where it is furthest."""
    aimed_claims = [
        sample.claimer(rule).claims(wanted=(), rule=rule, delta=delta)[0]
        for sample, delta in populations
    ]
    return max(shortfall(claim, rule) for claim in aimed_claims)


def _recall_at_order_statistic(
    populations: Populations, positive: int | None, recall: float, scale: Scale
) -> Rule:
    """The threshold lies just below a positive's score, with as many misses as δ allows."""

    def highest_threshold(sample: Sample, delta: float) -> float:
        assert sample.scores is not None
        scores = np.sort(sample.scores[sample.labels == positive])
        misses = max(0, most_misses(len(scores), recall, target_delta(delta)))
        if len(scores) == 0 or scores[misses] < -scale.limit:
            return LOWEST
        return min(float(scores[misses]), scale.limit) - _CLEARANCE * scale.margin

    return Rule(
        positive=positive,
        target=recall,
        threshold=min(highest_threshold(sample, delta) for sample, delta in populations),
        grid_size=0,
        score=scale.score,
        margin=scale.margin,
    )


def _covering(whole: Sample, populations: Populations, coverage: float, scale: Scale) -> Rule:
    """Wilks's tolerance limit (1941).

    Coverage only falls as the threshold rises, so testing every float from the bottom up costs no
    δ, with groups too.
    """
    exact = Rule(positive=None, target=coverage, threshold=0.0, grid_size=0, covers="set")

    def highest_threshold(sample: Sample, delta: float) -> float:
        def fails(threshold: float) -> bool:
            tally = sample.measure(replace(exact, threshold=threshold))(UNCOVERED)
            return tally.upper(target_delta(delta)) > 1 - coverage

        assert sample.scores is not None
        scores = np.unique(sample.scores[np.isfinite(sample.scores)])
        return float(_last_to_pass(scores, fails)) if len(scores) else 0.0

    threshold = min(highest_threshold(sample, delta) for sample, delta in populations)
    threshold -= _CLEARANCE * scale.margin
    rule = replace(exact, threshold=threshold, score=scale.score, margin=scale.margin)
    if whole.risk["labels"] == "class":
        return rule
    mean_width = 1.0 if whole.widths is None else float(whole.widths.mean())
    return replace(rule, covers="interval", half_width=abs(threshold) * mean_width)


def _last_to_pass(options: Any, fails: Callable[[Any], bool]) -> Any:
    """Once an option fails, all later ones do. If even the first fails, it is returned."""
    return options[max(0, bisect_left(options, True, key=fails) - 1)]
