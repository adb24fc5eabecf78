"""How often is a claim false? Simulated classifiers, whose true rates are known in closed form.

python -m benchmarks.claims_coverage --runs 2000
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from benchmarks.coverage import Tally
from pbprior.bounds.claims import Assessment, Claim, Focus, Wanted
from pbprior.bounds.rules import Rule, Target
from pbprior.bounds.sample import Sample
from pbprior.bounds.thresholds import Scale, aimed
from pbprior.report.text import markdown_table

DELTA, _CLASSES, _POSITIVES, _SEPARATION = 0.3, ("no", "yes"), 0.3, 1.0
_ALL: tuple[Wanted, ...] = ("error", "recall", "precision")
_RECALL, _ABSTAIN = Target("yes", 0.8), Target(answered_error=0.1)
_RANKING: tuple[Wanted, ...] = (*_ALL, "f1", "auc", Focus(1))
_RARE: tuple[Wanted, ...] = (*_ALL, Focus(1, prevalence=0.1))
_ALARMS, _PRECISION = Target("yes", false_alarms=0.1), Target("yes", precision=0.6)
_OLD_ERROR = 0.2
_GRID = Scale(np.linspace(-3, 3, 25).tolist())
_FINE = Scale(np.linspace(-3, 3, 601).tolist())
_ROUNDED = replace(_GRID, margin=0.1)


def draw(random: np.random.Generator, groups: bool, confidence: bool = False) -> Sample:
    """A score is ±1 by the label, plus standard noise. The model answers yes above 0.

    A group's rows share their label and most of their noise, and groups differ in size.
    """
    units = np.repeat(np.arange(200), random.integers(1, 30, 200)) if groups else np.arange(400)
    labels = (random.random(400) < _POSITIVES).astype(int)[units]
    noise = 0.96 * random.normal(size=400)[units] + 0.28 * random.normal(size=len(units))
    scores = _SEPARATION * (2 * labels - 1) + noise
    answers = (scores > 0).astype(int)
    return Sample(
        _CLASSES, labels, answers, abs(scores) if confidence else scores, units if groups else None
    )


def _above(z: float) -> float:
    return float(ndtr(-z))


def truth(claim: Claim, rule: Rule | None) -> float:
    """When every score is moved by the rule's margin, in the way that is worst for this claim."""
    cut, margin = (rule.threshold, rule.margin) if rule else (0.0, 0.0)
    if rule and rule.positive is None:
        wrong_cut = cut + margin if claim["rate"] == "answered" else cut - margin
        right = _above(max(cut + margin, 0) - _SEPARATION)
        wrong = _above(max(wrong_cut, 0) + _SEPARATION)
        rates = {"answered": right + wrong, "answered_error": wrong / (right + wrong)}
        return float(rates.get(claim["rate"], 1 - right))
    yes = claim["class"] == "yes"
    found, alarms = _above(cut + margin - _SEPARATION), _above(cut - margin + _SEPARATION)
    hits, false_yes = _POSITIVES * found, (1 - _POSITIVES) * alarms
    misses, true_no = _POSITIVES - hits, 1 - _POSITIVES - false_yes
    if share := claim.get("prevalence"):
        return share * found / (share * found + (1 - share) * alarms)
    right = hits if yes else true_no
    rates = {
        "f1": 2 * right / (2 * right + misses + false_yes),
        "auc": _above(-_SEPARATION * 2**0.5),
        "difference": misses + false_yes - _OLD_ERROR,
        "error": misses + false_yes,
        "recall": found if yes else 1 - alarms,
        "precision": hits / (hits + false_yes) if yes else true_no / (true_no + misses),
        "false_alarms": alarms,
    }
    return float(rates[claim["rate"]])


def _compared(random: np.random.Generator, groups: bool) -> Assessment:
    """With a baseline that errs at random."""
    sample = draw(random, groups)
    old = random.random(len(sample.labels)) < _OLD_ERROR
    return replace(sample, baseline_losses=old).assess(["error"], DELTA)


def _alone(found: Assessment, rate: str) -> Assessment:
    """One claim, so that the others' unused δ cannot hide its failures."""
    return replace(found, claims=tuple(c for c in found.claims if c["rate"] == rate)[-1:])


def _unpaid(random: np.random.Generator) -> Assessment:
    """The best of 100 thresholds, each claimed as if it were the only one.

    The scores are noise below 0, so the true error on what is answered is the same at each.
    """
    sample = replace(draw(random, False), scores=-random.random(400))
    found = (sample.assess((), DELTA, Rule(None, 0.1, -step / 100, 1)) for step in range(1, 101))
    best = min(found, key=lambda assessment: assessment.claims[0]["at_most"])
    return replace(best, claims=best.claims[:1])


def _without_margin(random: np.random.Generator) -> Assessment:
    """The scores are counted as exact, and then move."""
    found = aimed(draw(random, False), _RECALL, _ALL, DELTA, Scale())
    assert found.rule is not None
    return replace(found, rule=replace(found.rule, margin=0.2))


def _split_by_rows(random: np.random.Generator) -> Assessment:
    """The model has memorised the groups of half the rows, and is checked on the other rows."""
    sample = draw(random, True)
    assert sample.groups is not None
    held = random.random(len(sample.labels)) < 0.5
    answers = np.where(np.isin(sample.groups, sample.groups[~held]), sample.labels, sample.answers)
    return Sample(_CLASSES, sample.labels[held], answers[held]).assess(_ALL, DELTA)


Case = Callable[[np.random.Generator], Assessment]
HONEST: dict[str, Case] = {
    "Error alone": lambda r: draw(r, False).assess(["error"], DELTA),
    "Each class": lambda r: draw(r, False).assess(_ALL, DELTA),
    "Target recall": lambda r: aimed(draw(r, False), _RECALL, _ALL, DELTA, Scale()),
    "Abstaining": lambda r: aimed(draw(r, False, True), _ABSTAIN, _ALL, DELTA, _GRID),
    "Target recall, with rounding": lambda r: aimed(draw(r, False), _RECALL, _ALL, DELTA, _ROUNDED),
    "Abstaining, with rounding": lambda r: aimed(
        draw(r, False, True), _ABSTAIN, _ALL, DELTA, _ROUNDED
    ),
    "Groups: error alone": lambda r: draw(r, True).assess(["error"], DELTA),
    "Groups: each class": lambda r: draw(r, True).assess(_ALL, DELTA),
    "Groups: target recall": lambda r: aimed(draw(r, True), _RECALL, _ALL, DELTA, _GRID),
    "Groups: recall, 601 thresholds": lambda r: aimed(draw(r, True), _RECALL, _ALL, DELTA, _FINE),
    "Groups: abstaining": lambda r: aimed(draw(r, True, True), _ABSTAIN, _ALL, DELTA, _GRID),
    "F1": lambda r: _alone(draw(r, False).assess(["f1"], DELTA), "f1"),
    "AUC": lambda r: _alone(draw(r, False).assess(["auc", Focus(1)], DELTA), "auc"),
    "A stated prevalence": lambda r: draw(r, False).assess(_RARE, DELTA),
    "Difference": lambda r: _alone(_compared(r, False), "difference"),
    "Target false alarms": lambda r: aimed(draw(r, False), _ALARMS, _RANKING, DELTA, _ROUNDED),
    "Target precision": lambda r: aimed(draw(r, False), _PRECISION, _RANKING, DELTA, _ROUNDED),
    "Target precision, at a prevalence": lambda r: aimed(
        draw(r, False), _PRECISION, _RARE, DELTA, _GRID
    ),
    "Groups: precision": lambda r: _alone(draw(r, True).assess(["precision"], DELTA), "precision"),
    "Groups: F1": lambda r: _alone(draw(r, True).assess(["f1"], DELTA), "f1"),
    "Groups: AUC": lambda r: _alone(draw(r, True).assess(["auc", Focus(1)], DELTA), "auc"),
    "Groups: difference": lambda r: _alone(_compared(r, True), "difference"),
    "Groups: target false alarms": lambda r: aimed(draw(r, True), _ALARMS, _RARE, DELTA, _GRID),
    "Groups: target precision": lambda r: aimed(draw(r, True), _PRECISION, _ALL, DELTA, _GRID),
}
PLANTED: dict[str, Case] = {
    "Planted: a threshold that is not paid for": _unpaid,
    "Planted: rounding that is not counted": _without_margin,
    "Planted: a split by rows": _split_by_rows,
    "Planted: pooled rows": lambda r: replace(draw(r, True), groups=None).assess(_ALL, DELTA),
}


def tally(name: str, case: Case, runs: int) -> Tally:
    """A run is a violation if any of its claims is false. The gap is that of the first."""
    random, violations, gaps = np.random.default_rng(0), 0, []
    for _ in range(runs):
        found = case(random)
        room = [
            c["at_most"] - truth(c, found.rule)
            if "at_most" in c
            else truth(c, found.rule) - c["at_least"]
            for c in found.claims
        ]
        violations += min(room) < 0
        gaps.append(room[0])
    delta = sum(claim["delta"] for claim in found.claims)
    return Tally(name, runs, delta, violations, float(np.mean(gaps)))


def verdict(honest: list[Tally], planted: list[Tally]) -> int:
    """Prints the table, and returns the exit status."""
    headers = ("case", "δ", "runs", "violations", "99.9% quantile", "claim's slack")
    print(markdown_table(headers, [found.cells() for found in honest + planted]))
    covered = all(found.violations <= found.allowed for found in honest)
    return 0 if covered and all(found.violations > found.allowed for found in planted) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    runs = parser.parse_args().runs
    honest, planted = (
        [tally(*case, runs) for case in cases.items()] for cases in (HONEST, PLANTED)
    )
    return verdict(honest, planted)


if __name__ == "__main__":
    sys.exit(main())
