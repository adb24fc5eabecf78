"""How often is a claim about a risk, an interval, a set or a subgroup false?

The models are simulated, so their true risks are known in closed form.

python -m benchmarks.risk_coverage --runs 300
"""

import argparse
import math
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from scipy.special import ndtr
from torch import nn

import pbprior
from benchmarks.claims_coverage import verdict
from benchmarks.coverage import Tally
from pbprior.bounds import claimer
from pbprior.bounds import tally as tallies
from pbprior.bounds.binomial import clopper_pearson
from pbprior.evaluation import evaluate

DELTA, _UNITS = 0.1, 400
_SCALES = {"a": 0.6, "b": 0.9, "c": 1.2, "d": 1.5}
_COSTS = [[0, 1, 9], [9, 0, 4], [2, 9, 0]]

Gaps = list[float]
"""For each claim, how far it is from being false."""


def clipped_miss(mean: Any, scale: Any, limit: float) -> Any:
    """E min(|X|, limit) for a normal X."""

    def excess(over: float, centre: Any) -> Any:
        z = (centre - over) / scale
        return scale * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))

    return sum(excess(0, centre) - excess(limit, centre) for centre in (mean, -mean))


def _beyond(size: float, scale: float) -> float:
    return float(2 * ndtr(-size / scale))


@dataclass(frozen=True)
class Model:
    """Its miss is normal, on a scale that depends on the subgroup. Beyond ±1 a class is wrong.

    A group's rows share their subgroup and most of their miss, and groups differ in size.
    """

    kind: str
    grouped: bool = False
    by: bool = False
    coverage: bool = False

    def arguments(self, random: np.random.Generator) -> dict[str, Any]:
        units = np.repeat(np.arange(_UNITS), random.integers(1, 9, _UNITS) if self.grouped else 1)
        places, rows = random.integers(len(_SCALES), size=_UNITS)[units], len(units)
        flags = (10,) * (self.kind == "hamming")
        noise = 0.96 * random.normal(size=_UNITS)[units] + 0.28 * random.normal(size=(*flags, rows))
        misses = (np.array(list(_SCALES.values()))[places] * noise).T
        labels, wrong = random.integers(2 if flags else 3, size=misses.shape), abs(misses) > 1
        given: dict[str, Any] = {"predictions": (labels + wrong) % (2 if flags else 3)}
        if self.kind in ("absolute_error", "outside_tolerance"):
            labels = 3 * random.normal(size=rows)
            given = {"predictions": labels + misses}
        elif self.kind == "top_k" or self.coverage:  # The other two classes score −1.
            given = {"scores": np.where(np.eye(3)[labels], -abs(misses)[:, None], -1.0)}
        options: dict[str, Any] = {"top_k": {"k": 2}, "cost": {"costs": _COSTS}}
        options |= {"outside_tolerance": {"tolerance": 1.0}}
        return given | {
            "labels": labels,
            "risk": {"kind": self.kind, **options.get(self.kind, {})},
            "group": units if self.grouped else None,
            "by": np.array(list(_SCALES))[places] if self.by else None,
            "target": {"coverage": 0.8} if self.coverage else None,
        }

    def truth(self, claim: Any, rule: Any) -> float:
        where = claim["where"] and claim["where"]["subgroup"]
        scales = [_SCALES[where]] if where else list(_SCALES.values())
        if claim["rate"] == "coverage":
            return 1 - float(np.mean([_beyond(-rule.threshold, scale) for scale in scales]))
        if self.kind == "absolute_error":  # Its limit comes from the rows that are set aside.
            return float(np.mean(clipped_miss(0, np.array(scales), claim["limit"])))
        wrong = float(np.mean([_beyond(1, scale) for scale in scales]))
        return wrong * (1 + 4 + 2) / 3 if self.kind == "cost" else wrong

    def __call__(self, random: np.random.Generator) -> Gaps:
        found = evaluate(**self.arguments(random), claims=["error"], delta=DELTA)
        truths = [self.truth(claim, found.rule) for claim in found.claims]
        return [
            claim["at_most"] - truth if "at_most" in claim else truth - claim["at_least"]
            for claim, truth in zip(found.claims, truths, strict=True)
        ]


def gibbs_regression(random: np.random.Generator) -> Gaps:
    """A linear model with Gaussian weights, on 2,000 inputs, misses by a normal amount."""
    points = np.random.default_rng(0).normal(size=(2000, 60))
    rows, limit = random.integers(len(points), size=300), 2.0
    labels = points[rows, 0] + 0.5 * random.normal(size=len(rows))
    config: dict[str, Any] = {
        "prior": {"epochs": 5, "min_steps": 0, "variances": [1e-3]},
        "posterior": {"steps": 10},
        "bound": {"beta": 0.5},
        "sgd": {"learning_rate": 0.05},
        "monte_carlo": {"max_trials": 6000},
        "trainer": {"max_epochs": 1, "accelerator": "cpu"},
    }
    data = pbprior.SplitDataModule.from_dataset((points[rows], labels), risk="absolute_error")
    risk = {"kind": "absolute_error", "limit": limit}
    module = pbprior.SGDModule(nn.Linear(60, 1, bias=False), risk=risk, config=config)
    snapshots = pbprior.callbacks.SnapshotCallback([0.5])
    _trainer(max_epochs=1, callbacks=[snapshots]).fit(module, data)
    given = config | {
        "delta": DELTA,
        "risk": risk,
        "prior": config["prior"] | {"kind": "continued"},
    }
    posterior = pbprior.PosteriorModule.from_snapshot(snapshots, data, 0.5, config=given)
    _trainer(max_steps=10).fit(posterior, data)
    (found,) = _trainer().validate(posterior, data, verbose=False)
    assert posterior.posterior is not None
    q = posterior.posterior.gaussian
    mean, scale = (
        points @ q.mean.numpy() - points[:, 0],
        np.sqrt(points**2 @ q.std.numpy() ** 2 + 0.25),
    )
    return [found["bound"] - float(clipped_miss(mean, scale, limit).mean())]


def _trainer(**options: Any) -> Any:
    from lightning import Trainer

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options)  # type: ignore[arg-type]


def _labels_as_trials(random: np.random.Generator) -> Gaps:
    model = Model("hamming")
    given = model.arguments(random)
    flat = given["labels"].ravel(), given["predictions"].ravel()
    (claim,) = evaluate(*flat, claims=["error"], delta=DELTA).claims
    return [claim["at_most"] - model.truth(claim, None)]


def rare_large_misses(random: np.random.Generator) -> Gaps:
    """One miss in 160 is 0.95 of the limit, and the others are 0."""
    labels = random.normal(size=_UNITS)
    misses = 0.95 * (random.random(_UNITS) < 1 / 160)
    risk = {"kind": "absolute_error", "limit": 1}
    return [evaluate(labels, labels + misses, delta=DELTA, risk=risk).bound - 0.95 / 160]


def _clopper_pearson_on_fractions(random: np.random.Generator) -> Gaps:
    def counting(units: Any, delta: float) -> float:
        errors = int(sum(loss * count for loss, _, count in units))
        return clopper_pearson(errors, sum(count for *_, count in units), delta)

    with patch.object(tallies, "_ratio_upper", counting):
        return rare_large_misses(random)


def _subgroups_with_all_of_delta(random: np.random.Generator) -> Gaps:
    with patch.object(claimer, "population_deltas", lambda delta, more: [delta] * (1 + more)):
        return Model("outside_tolerance", by=True)(random)


Case = Callable[[np.random.Generator], Gaps]
_KINDS = ("absolute_error", "outside_tolerance", "cost", "top_k", "hamming")
HONEST: dict[str, Case] = {"Rare large misses": rare_large_misses}
for _grouped, _prefix in ((False, ""), (True, "Groups: ")):
    HONEST |= {_prefix + kind: Model(kind, _grouped) for kind in _KINDS}
    HONEST |= {
        f"{_prefix}error by subgroup": Model("error", _grouped, by=True),
        f"{_prefix}intervals": Model("absolute_error", _grouped, coverage=True),
        f"{_prefix}intervals by subgroup": Model("absolute_error", _grouped, True, coverage=True),
        f"{_prefix}sets": Model("error", _grouped, coverage=True),
    }
PLANTED: dict[str, Case] = {
    "Planted: labels counted as trials": _labels_as_trials,
    "Planted: Clopper–Pearson on a fractional loss": _clopper_pearson_on_fractions,
    "Planted: subgroups that do not share δ": _subgroups_with_all_of_delta,
}


def tally(name: str, case: Case, runs: int) -> Tally:
    """A run is a violation if any of its claims is false. The gap is that of the first."""
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [case(random) for _ in range(runs)]
    violations = sum(min(gaps) < 0 for gaps in found)
    return Tally(name, runs, DELTA, violations, float(np.mean([gaps[0] for gaps in found])))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    torch.set_num_threads(1)
    honest, planted = (
        [tally(*case, runs) for case in cases.items()] for cases in (HONEST, PLANTED)
    )
    honest.append(tally("A Gibbs row of a regression", gibbs_regression, max(1, runs // 4)))
    return verdict(honest, planted)


if __name__ == "__main__":
    sys.exit(main())
