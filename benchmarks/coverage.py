"""How often is a certificate false? The real pipeline, on a problem whose true risks are known.

python -m benchmarks.coverage --runs 112
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from scipy.stats import binom
from torch import Tensor, nn

from pbprior.base.files import CERTIFICATE
from pbprior.certificates.records import Row
from pbprior.commands.export import certify_fixed
from pbprior.compute.generators import seeded
from pbprior.data.examples import Examples, Tensors
from pbprior.data.module import SplitDataModule
from pbprior.gaussian.distributions import DiagonalGaussian
from pbprior.report.text import markdown_table
from pbprior.settings.sections import settings_from
from pbprior.storage.run_folder import RunFolder
from pbprior.storage.stages import StoredStages
from pbprior.training.trainers import Trainers

INEQUALITIES, PRIORS = ("linear", "kl", "catoni"), ("snapshot", "continued", "ensemble")
DELTA, _MONTE_CARLO_SHARE = 0.5, 0.2
# Many features for few examples, so that a prior which saw the bound set would flatter itself.
_FEATURES, _EXAMPLES, _UNLABELLED, _NOISE = 150, 400, 400, 0.1


@dataclass(frozen=True)
class Problem:
    """Inputs are uniform on a finite set, so every risk is a finite sum.

    For Gaussian weights, a linear model's logit at x is Gaussian, and is positive with
    probability Φ(μ·x/√(σ²·x²)).
    """

    points: Tensor
    chance_of_one: Tensor

    @classmethod
    def made(cls) -> "Problem":
        with seeded(0):
            points = torch.randn(4000, _FEATURES)
        return cls(points, torch.where(points[:, 0] > 0, 1 - _NOISE, _NOISE).double())

    def sample(self, size: int) -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(self.points), (size,))
        return self.points[rows], self.chance_of_one[rows].bernoulli().long()

    def gibbs_risk(self, posterior: DiagonalGaussian) -> float:
        return _error(_says_one(posterior, self.points), self.chance_of_one)

    def risk(self, network: nn.Module) -> float:
        return _error((network(self.points).flatten() > 0).double(), self.chance_of_one)


def _says_one(posterior: DiagonalGaussian, inputs: Tensor) -> Tensor:
    x, mean, std = inputs.double(), posterior.mean.double(), posterior.std.double()
    return torch.special.ndtr(x @ mean / (x.square() @ std.square()).sqrt())


def _error(says_one: Tensor, is_one: Tensor) -> float:
    return (says_one * (1 - is_one) + (1 - says_one) * is_one).mean().item()


class _Leaky(SplitDataModule):
    """The planted fault: the prior's run goes on over all of S."""

    def prior_set(self, k: float) -> Examples:
        return self.examples


@dataclass(frozen=True)
class Claim:
    """`bound` is at least `truth`, except with probability `delta`."""

    kind: str
    delta: float
    bound: float
    truth: float


def claims(
    problem: Problem, inequality: str, prior: str, seed: int, leak: bool, delta: float
) -> list[Claim]:
    """One k, one λ and one τ or β, so that no union bound leaves room for a fault to hide."""
    settings = settings_from(
        {
            "ks": [0.5],
            "delta": delta,
            "seed_everything": seed,
            "sgd": {"target_error": None, "learning_rate": 0.1},
            "prior": {"kind": prior, "epochs": 10, "members": 2, "rank": 1}
            | {"variances": [0.05 if prior == "ensemble" else 1e-3]},
            "posterior": {"steps": 10, "learning_rate": 0.2},
            "bound": {"inequality": inequality, "tau": 5.0, "beta": 0.25},
            "monte_carlo": {"share": _MONTE_CARLO_SHARE, "slack": 0.01},
        }
    )
    with seeded(seed):
        network = nn.Linear(_FEATURES, 1, bias=False)
        data = (_Leaky if leak else SplitDataModule).from_dataset(problem.sample(_EXAMPLES))
        unlabelled = Tensors(*problem.sample(_UNLABELLED))
    trainers = Trainers({"accelerator": "cpu", "max_epochs": 3, "enable_progress_bar": False})
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        record = StoredStages(network, data, settings, trainers, folder=run).certify()
        run.write(CERTIFICATE, record.to_json().encode())
        return list(_read_claims(problem, run, network, data, unlabelled))


def _read_claims(
    problem: Problem,
    run: RunFolder,
    network: nn.Module,
    data: SplitDataModule,
    unlabelled: Examples,
) -> Iterator[Claim]:
    certificate = run.certificate()
    row: Row = certificate.best
    posterior = run.load_distributions(row, network)[1].gaussian
    yield Claim("Gibbs", certificate.delta, row.bound, problem.gibbs_risk(posterior))
    inputs, labels = data.bound_set(row.k).batch(torch.arange(row.n))
    exact = _error(_says_one(posterior, inputs), labels.double())
    yield Claim("Monte Carlo", row.budget.monte_carlo_delta, row.empirical_risk_upper, exact)
    singles = certificate.deployable
    for candidate in singles.candidates:
        truth = problem.risk(run.load_candidate(candidate, network))
        yield Claim(f"{candidate.origin} network", candidate.delta, candidate.bound, truth)
    solution = run.load_sgd(nn.Linear(_FEATURES, 1, bias=False))
    bound = certify_fixed(solution, network, unlabelled, run, progress=False).bound
    yield Claim("SGD solution", singles.delta, bound, problem.risk(solution))


@dataclass(frozen=True)
class Tally:
    case: str
    runs: int
    delta: float
    violations: int
    mean_gap: float

    @property
    def allowed(self) -> int:
        return int(binom.ppf(0.999, self.runs, self.delta))

    def cells(self) -> list[str]:
        counts = (f"{count:,}" for count in (self.runs, self.violations, self.allowed))
        return [self.case, f"{self.delta:.3g}", *counts, f"{self.mean_gap:.3f}"]


def experiment(runs: int, leak: bool = False, delta: float = DELTA) -> list[Tally]:
    """`runs` for each inequality and prior, each on a new sample."""
    problem = Problem.made()
    cases: dict[str, list[Claim]] = {}
    setups = [("catoni", "continued")] if leak else list(product(INEQUALITIES, PRIORS))
    for seed, ((inequality, prior), _) in enumerate(product(setups, range(runs))):
        for claim in claims(problem, inequality, prior, seed, leak, delta):
            name = f"Gibbs, {inequality}, {prior}" if claim.kind == "Gibbs" else claim.kind
            cases.setdefault(f"Planted leak: {name}" if leak else name, []).append(claim)
    return [
        Tally(
            name,
            len(found),
            found[0].delta,
            sum(claim.bound < claim.truth for claim in found),
            math.fsum(claim.bound - claim.truth for claim in found) / len(found),
        )
        for name, found in sorted(cases.items(), key=lambda case: "Gibbs" not in case[0])
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=112, help="For each of the nine setups.")
    runs = parser.parse_args().runs
    torch.set_num_threads(1)
    honest, leaky = experiment(runs), experiment(runs, leak=True)
    headers = ("case", "δ", "runs", "violations", "99.9% quantile", "bound − truth")
    print(markdown_table(headers, [tally.cells() for tally in honest + leaky]))
    covered = all(tally.violations <= tally.allowed for tally in honest)
    return 0 if covered and any(tally.violations > tally.allowed for tally in leaky) else 1


if __name__ == "__main__":
    sys.exit(main())
