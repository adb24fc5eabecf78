"""Everything that looks at the bound set of one k. The prior is final by then."""

import warnings
from typing import Any

import torch
from torch import Tensor

from pbprior.base.seeds import derive, drawn_noise
from pbprior.bounds.ledger import Bounder
from pbprior.bounds.monte_carlo import Plan
from pbprior.certificates.records import Evidence
from pbprior.compute.precision import full_precision
from pbprior.data import orders
from pbprior.data.examples import Examples
from pbprior.data.resident import resident
from pbprior.errors import TUNING, require
from pbprior.gaussian.counting import count_errors, require_as_loaded
from pbprior.gaussian.estimation import MonteCarlo
from pbprior.gaussian.features import Split
from pbprior.gaussian.gibbs import GibbsClassifier
from pbprior.gaussian.prior import Posterior, Prior
from pbprior.settings.sections import MonteCarloSettings, PosteriorSettings
from pbprior.training.posterior import REPRICE_EVERY, PosteriorModule
from pbprior.training.trainers import Trainers

_PROBES = 100
# The user's Trainer options are for SGD, so these keep their plain values for the posterior.
_POSTERIOR_TRAINER: dict[str, Any] = {
    "max_epochs": 1,
    "min_epochs": None,
    "min_steps": None,
    "precision": "32-true",
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "gradient_clip_algorithm": None,
}


class RowCertifier:
    def __init__(
        self,
        k: float,
        prior: Prior,
        bound_set: Examples,
        test_set: Examples | None,
        monte_carlo: MonteCarloSettings,
        trainers: Trainers,
        seed: int,
    ) -> None:
        self.k, self.prior, self.trainers, self.ranks = k, prior, trainers, trainers.ranks
        split, self.originals = (
            Split.of(prior.network, prior.layout, bound_set, trainers.device),
            bound_set,
        )
        self.bound_set = resident(split.features(bound_set), trainers.device)
        self.test_set = split.features(test_set) if test_set else None
        self.run_seed, self.seed, self.name = seed, derive(seed, "row", k), f"k={k:.15g}"
        self.gibbs = GibbsClassifier(
            split.upper, prior.layout, self.bound_set, trainers.device, monte_carlo.block_size
        )
        title = self.name if trainers.show_progress else None
        self.monte_carlo = MonteCarlo(self.gibbs, monte_carlo, self.seed, self.ranks, title)

    def train(
        self,
        bounder: Bounder,
        settings: PosteriorSettings,
        start: Tensor,
        cuda_graphs: bool = False,
    ) -> list[Posterior]:
        """The trained posterior, and the simple ones that it has to beat. Q starts at `start`."""
        module = PosteriorModule(
            self.gibbs, self.prior, start, bounder, settings, self.ranks, cuda_graphs
        )
        if settings.steps:
            n, seed = len(self.bound_set), derive(self.seed, "posterior")
            size = min(settings.batch_size, n)
            loader = orders.Loader(
                self.bound_set, orders.repeated(n, settings.steps * size, seed), size
            )
            name, feeding = f"posterior {self.name}", orders.Feeding(at_once=REPRICE_EVERY)
            self.trainers.fit(name, module, loader, seed, feeding=feeding, **_POSTERIOR_TRAINER)
        return self.ranks.first(module.candidates())

    def choose(self, candidates: list[Posterior], bounder: Bounder) -> tuple[Posterior, Plan]:
        """The posterior and the plan with the best forecast. Its draws are not used again."""
        rivals = [posterior.gaussian for posterior in candidates]
        plans = self.monte_carlo.plan(rivals, self.bound_set, bounder.budget.monte_carlo_delta)

        def forecast(pair: tuple[Posterior, Plan]) -> tuple[float, float]:
            posterior, plan = pair
            kl = self._kl(posterior)
            return bounder.bound(plan.risk_upper, kl, posterior.prior_variance)[0], kl

        posterior, plan = min(zip(candidates, plans, strict=True), key=forecast)
        matters = max(2 * self.monte_carlo.settings.slack, 0.02 * plan.risk_upper)
        if plan.slack > matters and self.ranks.is_first:
            warnings.warn(
                f"At {self.name}, monte_carlo.max_trials leaves a slack of about {plan.slack:.2g}. "
                f"A higher one gives a tighter bound. {TUNING}",
                stacklevel=1,
            )
        return posterior, plan

    def measure(self, posterior: Posterior, passes: int) -> Evidence:
        self.probe_outputs(posterior)
        gaussian, test_set = posterior.gaussian, self.test_set
        return Evidence(
            self.monte_carlo.count(gaussian, self.bound_set, passes),
            self._kl(posterior),
            count_errors(self.gibbs, self.prior.gaussian.mean, self.bound_set, self.ranks),
            self.monte_carlo.test_error(gaussian, test_set) if test_set else None,
        )

    def draw(self, posterior: Posterior) -> tuple[Tensor, float]:
        """The run's one draw h from Q, and ln(dQ/dP)(h)."""
        noise = torch.from_numpy(drawn_noise(self.run_seed, self.k, self.prior.layout.size))
        variance = posterior.variance(self.prior.layout)
        return self.ranks.first(self.prior.gaussian.draw_from(posterior.gaussian, noise, variance))

    def require_as_loaded(self, weights: Tensor) -> None:
        network = self.prior.network_with(weights)
        require_as_loaded(network, self.originals, self.gibbs, weights, self.bound_set, self.ranks)

    def test_error(self, weights: Tensor) -> float | None:
        if not self.test_set:
            return None
        return count_errors(self.gibbs, weights, self.test_set, self.ranks) / len(self.test_set)

    def probe_outputs(self, posterior: Posterior) -> Tensor:
        """A few outputs of Q's mean. The ranks must agree on them, which equal weights do not
        ensure: their code, or state that is not stored, may differ."""
        gibbs = self.gibbs
        inputs = next(self.bound_set.in_order(_PROBES)).to(gibbs.device).inputs
        with full_precision(gibbs.device):
            mine = gibbs.logits_at(posterior.gaussian.mean.to(gibbs.device), inputs).cpu()
        first, *others = (logits.nan_to_num(0, 0, 0) for logits in self.ranks.gather(mine))
        require(
            all((other - first).abs().max() <= 1e-3 * first.abs().max() for other in others),
            "With the same weights, the ranks' networks give different outputs. Keep all random "
            "or learned state in parameters or buffers, and run the same code on every node.",
        )
        return first

    def _kl(self, posterior: Posterior) -> float:
        return self.prior.gaussian.kl_from(
            posterior.gaussian, posterior.variance(self.prior.layout)
        )
