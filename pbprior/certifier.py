"""One row of the certificate: from a prior to a posterior, and from a posterior to its bound."""

import hashlib
import warnings
from dataclasses import asdict
from typing import Any

from torch import Tensor

from pbprior.bounds.accountant import Budget
from pbprior.bounds.certificate import Row
from pbprior.bounds.monte_carlo import Estimator, Plan
from pbprior.data import orders
from pbprior.data.examples import Examples
from pbprior.data.module import SplitDataModule
from pbprior.data.resident import resident
from pbprior.errors import TUNING, require
from pbprior.gaussian.counting import count_errors
from pbprior.gaussian.estimation import MonteCarlo
from pbprior.gaussian.gibbs import GibbsClassifier
from pbprior.precision import full_precision
from pbprior.settings import MonteCarloSettings, PosteriorSettings
from pbprior.streams import derive
from pbprior.training.posterior import Posterior, PosteriorModule
from pbprior.training.priors import Prior
from pbprior.training.stages import Stages

_PROBES = 100
# The user's Trainer options shape SGD. These would only get in the posterior's way.
_POSTERIOR_TRAINER = {
    "max_epochs": 1,
    "min_epochs": None,
    "min_steps": None,
    "precision": "32-true",
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "gradient_clip_algorithm": None,
}


class RowCertifier:
    """Everything that looks at the bound set of one k. The prior and the budget are final."""

    def __init__(
        self,
        k: float,
        prior: Prior,
        budget: Budget,
        data: SplitDataModule,
        monte_carlo: MonteCarloSettings,
        stages: Stages,
        seed: int,
    ) -> None:
        self.k, self.prior, self.budget, self.stages = k, prior, budget, stages
        self.bound_set, self.test_set = resident(data.bound_set(k), stages.device), data.loaded.test
        self.input_spec = data.input_spec
        self.seed, self.name = derive(seed, "row", k), f"k={k:.15g}"
        self.gibbs = GibbsClassifier(
            prior.network, prior.layout, self.bound_set, stages.device, monte_carlo.block_size
        )
        title = self.name if stages.show_progress else None
        self.monte_carlo = MonteCarlo(self.gibbs, monte_carlo, self.seed, stages.ranks, title)

    def fit(
        self, settings: PosteriorSettings, sgd_solution: Tensor, prior_hash: str
    ) -> tuple[Posterior, Plan]:
        def work() -> list[dict[str, Any]]:
            return [asdict(part) for part in self.choose(self.train(settings, sgd_solution))]

        posterior, plan = self.stages.checkpoints.once(f"posterior {self.name}", prior_hash, work)
        return Posterior.from_record(posterior), Plan(**plan)

    def train(self, settings: PosteriorSettings, sgd_solution: Tensor) -> list[Posterior]:
        ranks = self.stages.ranks
        module = PosteriorModule(
            self.gibbs, self.prior.gaussian, sgd_solution, self.budget, settings, ranks
        )
        if settings.steps:
            seed, size = derive(self.seed, "posterior"), min(settings.batch_size, self.budget.n)
            order = orders.repeated(self.budget.n, settings.steps * size, seed)
            loader = orders.Loader(self.bound_set, order, size)
            self.stages.fit(f"posterior {self.name}", module, loader, seed, **_POSTERIOR_TRAINER)
        return ranks.first(module.candidates())

    def choose(self, candidates: list[Posterior]) -> tuple[Posterior, Plan]:
        """The posterior and the plan that promise the best bound, by draws not used again."""
        rivals = [posterior.gaussian for posterior in candidates]
        plans = self.monte_carlo.plan(rivals, self.bound_set, self.budget.monte_carlo_delta)

        def promise(pair: tuple[Posterior, Plan]) -> tuple[float, float]:
            posterior, plan = pair
            kl = self._kl(posterior)
            return self.budget.bound(plan.risk_upper, kl, posterior.prior_variance)[0], kl

        posterior, plan = min(zip(candidates, plans, strict=True), key=promise)
        matters = max(2 * self.monte_carlo.settings.slack, 0.02 * plan.risk_upper)
        if plan.slack > matters and self.stages.ranks.is_first:
            warnings.warn(
                f"At {self.name}, monte_carlo.max_trials leaves a slack of about {plan.slack:.2g}. "
                f"A higher one gives a tighter bound. {TUNING}",
                stacklevel=1,
            )
        return posterior, plan

    def certify(
        self,
        posterior: Posterior,
        passes: int,
        estimator: Estimator,
        sha256: dict[str, str],
        **described: Any,
    ) -> Row:
        def work() -> dict[str, Any]:
            gaussian, test_set = posterior.gaussian, self.test_set
            row = Row.from_evidence(
                self.budget,
                self.monte_carlo.count(gaussian, self.bound_set, passes),
                estimator,
                kl=self._kl(posterior),
                prior_variance=posterior.prior_variance,
                holdout_errors=self.errors(self.prior.gaussian.mean, self.bound_set),
                k=self.k,
                test_error=self.monte_carlo.test_error(gaussian, test_set) if test_set else None,
                sha256=sha256,
                **described,
            )
            return asdict(row)

        counted = "".join([*sha256.values(), self._behaviour(posterior)])
        return Row.from_record(self.stages.checkpoints.once(f"row {self.name}", counted, work))

    def errors(self, weights: Tensor, examples: Examples) -> int:
        return count_errors(self.gibbs, weights, examples, self.stages.ranks)

    def _behaviour(self, posterior: Posterior) -> str:
        """A hash of some outputs. Equal weights do not make equal networks: code and state that
        is not stored can differ between ranks, or between a run and its resumption."""
        gibbs = self.gibbs
        inputs = next(self.bound_set.in_order(_PROBES)).to(gibbs.device).inputs
        with full_precision(gibbs.device):
            mine = gibbs.logits_at(posterior.gaussian.mean.to(gibbs.device), inputs).cpu()
        first, *others = (logits.nan_to_num(0, 0, 0) for logits in self.stages.ranks.gather(mine))
        require(
            all((other - first).abs().max() <= 1e-3 * first.abs().max() for other in others),
            "With the same weights, the ranks' networks give different outputs. Keep all random "
            "or learned state in parameters or buffers, and run the same code on every node.",
        )
        return hashlib.sha256(first.numpy().tobytes()).hexdigest()

    def _kl(self, posterior: Posterior) -> float:
        return self.prior.gaussian.kl_from(posterior.gaussian, posterior.prior_variance.value)
