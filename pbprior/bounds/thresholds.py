"""The threshold that meets a target at the least cost, or else comes nearest to it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pbprior.bounds.claimer import most_failures
from pbprior.bounds.claims import Assessment, Wanted, focus_of, shortfall
from pbprior.bounds.ledger import target_delta
from pbprior.bounds.rates import UNCOVERED
from pbprior.bounds.rules import Rule, Score, Target
from pbprior.bounds.sample import Sample

# For a network's log-odds. It is fixed, so it needs no data.
LOG_ODDS_GRID = tuple(step / 4 for step in range(-40, 41))
LOWEST = -1e308
"""A threshold that every score reaches. Its negative is one that none does."""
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
    rule = _rule_for(sample, target, wanted, delta, scale) if target else None
    return sample.assess(wanted, delta, rule)


def needs_grid(sample: Sample, target: Target) -> bool:
    """Whether the threshold must come from a grid that was fixed without the sample."""
    return bool(target.answered_error or target.precision or (target.flags and sample.grouped))


def _rule_for(
    sample: Sample, target: Target, wanted: Sequence[Wanted], delta: float, scale: Scale
) -> Rule:
    populations = [each for reading in sample.readings for each in reading.populations(delta)]
    if target.coverage:
        return _covering(sample, populations, target.coverage, scale)
    aims_at: Any = target.rate if target.precision or target.false_alarms else None
    rule = Rule(
        positive=target.positive_among(sample.classes),
        target=target.aim,
        threshold=LOWEST,
        grid_size=0,
        score=scale.score,
        margin=scale.margin,
        aims_at=aims_at,
    )
    if not needs_grid(sample, target):
        return _at_order_statistic(populations, rule, scale)
    rules = [
        replace(rule, threshold=threshold, grid_size=len(scale.grid), ordered=rule.is_monotone)
        for threshold in sorted(scale.grid, reverse=bool(target.false_alarms))
    ]
    if rule.is_monotone:  # The grid is tested from its safe end, in every subgroup too.
        return _last_to_pass(rules, fails=lambda rule: _shortfall(populations, rule) > 0)
    wholes = [reading.populations(delta)[0] for reading in sample.readings]
    focus = focus_of(wanted)
    return _lowest_to_pass(wholes, rules, wanted=[focus] if focus else [])


def _lowest_to_pass(populations: Populations, rules: list[Rule], wanted: Sequence[Wanted]) -> Rule:
    """It answers, or flags, the most."""
    shortfalls = {}
    for rule in rules:
        shortfalls[rule] = _shortfall(populations, rule, wanted)
        if shortfalls[rule] <= 0:
            return rule
    return min(shortfalls, key=shortfalls.__getitem__)


def _shortfall(populations: Populations, rule: Rule, wanted: Sequence[Wanted] = ()) -> float:
    """How far the rule is from its target, in the population where it is furthest."""
    aimed_claims = [
        sample.claimer(rule).claims(wanted, rule, delta)[0] for sample, delta in populations
    ]
    return max(shortfall(claim, rule) for claim in aimed_claims)


def _at_order_statistic(populations: Populations, rule: Rule, scale: Scale) -> Rule:
    """With as many failures as δ allows, in every population.

    For a recall, the threshold lies at a positive's score. For false alarms it is the same with
    the scores negated, and then it lies just above a negative's score.
    """
    is_recall = rule.rate == "recall"
    sign, allowed = (1, 1 - rule.target) if is_recall else (-1, rule.target)

    def last_safe_score(sample: Sample, delta: float) -> float:
        assert sample.scores is not None
        scores = np.sort(sign * sample.scores[(sample.labels == rule.positive) == is_recall])
        failures = max(0, most_failures(len(scores), allowed, target_delta(delta)))
        if len(scores) == 0 or scores[failures] < -scale.limit:
            return LOWEST
        return min(float(scores[failures]), scale.limit) - _CLEARANCE * scale.margin

    threshold = sign * min(last_safe_score(sample, delta) for sample, delta in populations)
    return replace(rule, threshold=threshold if is_recall else _just_above(threshold))


def _just_above(score: float) -> float:
    """If the score may be a float32, it is above it in that precision too."""
    if abs(score) < 1e38 and float(np.float32(score)) == score:
        return float(np.nextafter(np.float32(score), np.float32(np.inf)))
    return math.nextafter(score, math.inf)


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
