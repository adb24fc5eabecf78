"""Everything that looks at the bound set of one k. The prior is final by then."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pbprior.base.devices import full_precision
from pbprior.base.errors import TUNING, require
from pbprior.base.ranks import Ranks
from pbprior.base.seeds import derive, drawn_noise
from pbprior.bounds.ledger import Bounder
from pbprior.bounds.monte_carlo import Counts, Plan
from pbprior.bounds.risks import ERROR_RISK, Risk
from pbprior.certificate.records import Evidence
from pbprior.data.examples import resident
from pbprior.data.module import SplitDataModule
from pbprior.networks.features import on_cached_features
from pbprior.posterior.gibbs import GibbsClassifier
from pbprior.posterior.monte_carlo import MonteCarlo, require_as_loaded, tally_losses
from pbprior.priors.gaussian import Posterior, Prior
from pbprior.settings import Settings
from pbprior.training.run import Run
from pbprior.training.sgd_run import Trained

_PROBES = 100


@dataclass(frozen=True)
class RowTerms:
    """The inputs of one row: its k, its prior and the settings.

    Attributes:
        solution: The parameters of w_T. The row's distances are to them, and Q may start there.
        data: The `identity` of the split that the prior was built on.
    """

    k: float
    prior: Prior
    settings: Settings
    solution: Mapping[str, Tensor]
    data: Mapping[str, Any]
    risk: Risk = ERROR_RISK

    @classmethod
    def of(cls, run: Run, k: float, prior: Prior, sgd: Trained) -> "RowTerms":
        solution = {name: sgd.weights[name] for name, _ in run.network.named_parameters()}
        return cls(k, prior, run.settings, solution, run.data.identity, run.data.risk)

    def start(self, initial: nn.Module) -> Tensor:
        """The weights at which the posterior's mean starts."""
        starts = {
            "prior": self.prior.network.state_dict(),
            "sgd": self.solution,
            "initial": initial.state_dict(),
        }
        return self.prior.layout.flatten(starts[self.settings.posterior.start])


class RowCertifier:
    def __init__(
        self,
        k: float,
        prior: Prior,
        data: SplitDataModule,
        settings: Settings,
        device: torch.device,
        ranks: Ranks,
        show_progress: bool,
    ) -> None:
        self.k, self.prior, self.ranks, self.originals = k, prior, ranks, data.bound_set(k)
        sets = [self.originals, data.loaded.test] if data.loaded.test else [self.originals]
        network, (bound_set, *test) = on_cached_features(prior.network, prior.layout, sets, device)
        self.bound_set, self.test_set = resident(bound_set, device), next(iter(test), None)
        self.run_seed, self.seed = settings.seed, derive(settings.seed, "row", k)
        self.name, block_size = f"k={k:.15g}", settings.monte_carlo.block_size
        self.gibbs = GibbsClassifier(
            network, prior.layout, self.bound_set, device, block_size, data.risk
        )
        title = self.name if show_progress else None
        self.monte_carlo = MonteCarlo(self.gibbs, settings.monte_carlo, self.seed, ranks, title)

    def choose(self, candidates: list[Posterior], bounder: Bounder) -> tuple[Posterior, Plan]:
        """The posterior and the plan with the best estimated bound, from a pilot's own draws."""
        rivals = [posterior.gaussian for posterior in candidates]
        plans = self.monte_carlo.plan(rivals, self.bound_set, bounder.budget.monte_carlo_delta)

        def forecast(pair: tuple[Posterior, Plan]) -> tuple[float, float]:
            posterior, plan = pair
            kl = posterior.kl(self.prior)
            return bounder.bound(plan.risk_upper, kl, posterior.prior_variance)[0], kl

        posterior, plan = min(zip(candidates, plans, strict=True), key=forecast)
        matters = max(
            2 * self.monte_carlo.settings.slack_at(plan.risk_upper), 0.02 * plan.risk_upper
        )
        if plan.slack > matters and self.ranks.is_first:
            warnings.warn(
                f"At {self.name}, monte_carlo.max_trials leaves a slack of about {plan.slack:.2g}. "
                f"A higher one gives a tighter bound. {TUNING}",
                stacklevel=1,
            )
        return posterior, plan

    def evidence(self, posterior: Posterior, counts: Counts) -> Evidence:
        gaussian, test_set = posterior.gaussian, self.test_set
        return Evidence(
            counts,
            posterior.kl(self.prior),
            tally_losses(self.gibbs, self.prior.gaussian.mean, self.bound_set, self.ranks),
            self.monte_carlo.test_error(gaussian, test_set) if test_set else None,
        )

    def draw(self, posterior: Posterior) -> tuple[Tensor, float]:
        """The run's one draw h from Q, and ln(dQ/dP)(h)."""
        noise = torch.from_numpy(drawn_noise(self.run_seed, self.k, self.prior.layout.size))
        return self.ranks.first(posterior.draw(self.prior, noise))

    def require_as_loaded(self, weights: Tensor) -> None:
        network = self.prior.network_with(weights)
        require_as_loaded(network, self.originals, self.gibbs, weights, self.bound_set, self.ranks)

    def probe_outputs(self, posterior: Posterior) -> Tensor:
        """A few outputs of Q's mean. They must agree across ranks, whose code may differ."""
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
