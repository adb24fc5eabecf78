"""What a prior is built from. It is handed S_k and the snapshot w_k, and never the bound set."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from pbprior.base.errors import require
from pbprior.base.generators import seeded
from pbprior.base.plugins import Seam
from pbprior.base.seeds import derive
from pbprior.bounds.grids import NAMED_GRIDS, ListGrid, VarianceGrid
from pbprior.callbacks import Snapshot
from pbprior.data.examples import Examples
from pbprior.networks.factory import with_weights
from pbprior.networks.layout import Layout
from pbprior.priors.continuation import FIFTHS, Continuation
from pbprior.priors.fine_tuning import fine_tuned
from pbprior.priors.gaussian import GaussianPrior, Prior
from pbprior.settings import PriorSettings
from pbprior.training.run import Run


class PriorStart:
    """All that the prior at one k may depend on.

    Attributes:
        examples: S_k, with `labels`, `inputs(positions)` and `in_order(batch_size)`.
        settings: The section `prior` of the settings.
        layout: The random parameters. `layout.flatten(state_dict)` makes one vector of them.
        device: Where the run trains.
    """

    def __init__(
        self,
        examples: Examples,
        layout: Layout,
        continuation: Continuation,
        epochs: Callable[[], int],
    ) -> None:
        self._epochs = epochs
        self.examples, self.layout, self._continuation = examples, layout, continuation
        self.settings: PriorSettings = continuation.settings
        self.device: torch.device = continuation.trainers.device
        self.batch_size, self.seed = continuation.batch_size, continuation.seed

    def snapshot(self) -> nn.Module:
        """A new copy of the network at w_k."""
        return self._loaded(self._continuation.snapshot.weights)

    def continued(self, runs: int = 1) -> list[nn.Module]:
        """The ends of so many runs from w_k on S_k, each in its own order."""
        if len(self.examples) == 0:
            return [self.snapshot() for _ in range(runs)]
        ends = self._continuation.run(self.examples, self._epochs(), runs)
        return [self._loaded(weights) for weights in ends]

    def fine_tuned(self) -> nn.Module:
        """The initial weights, fine-tuned on S_k at a rate and for a length that S_k chooses."""
        if len(self.examples) < FIFTHS or self._continuation.recipe.own_steps:
            return self.continued()[0]
        return self._loaded(fine_tuned(self._continuation, self.examples))

    def prior(
        self,
        network: nn.Module,
        gaussian: GaussianPrior | None = None,
        variances: Sequence[float] | VarianceGrid | None = None,
    ) -> Prior:
        """The prior whose mean, buffers and frozen parameters are those of `network`.

        Args:
            gaussian: Gives the shape of the covariance. By default it is λI.
            variances: The values that λ may take. By default those of the settings.
        """
        network = self._loaded(network.state_dict())
        mean = self.layout.flatten(network.state_dict())
        shape = gaussian or GaussianPrior.isotropic(mean)
        default = self.settings.variances or NAMED_GRIDS[self.settings.grid]
        grid = default if variances is None else variances
        return Prior(
            network,
            self.layout,
            GaussianPrior(mean, shape.scale, shape.directions),
            grid if isinstance(grid, VarianceGrid) else ListGrid.uniform(grid),
            self.settings.per_tensor,
        )

    def _loaded(self, weights: dict[str, torch.Tensor]) -> nn.Module:
        """A new network from a `state_dict` alone, which is all that is stored."""
        return with_weights(copy.deepcopy(self._continuation.network), weights)


class PriorBuilder(ABC):
    """A way to build the prior at each k. torch's generators are seeded while it runs."""

    @abstractmethod
    def build(self, start: PriorStart) -> Prior:
        """Return `start.prior(…)`. No data but `start.examples` may be read."""


PRIORS = Seam(PriorBuilder, "pbprior.priors", "prior.kind")  # type: ignore[type-abstract]


def build_prior(
    run: Run, k: float, snapshots: Mapping[float, Snapshot], chosen_epochs: dict[float, int]
) -> Prior:
    """The prior at k.

    Args:
        snapshots: w_k, and those of the run's smaller ks.
        chosen_epochs: The lengths that smaller ks have chosen. A new choice is added to it.
    """
    # Similar ks share one choice of length, made on the smallest S_k with half of their examples.
    size = run.data.prior_size
    first = next(j for j in run.ks if size(k) <= 2 * size(j))
    trial, trial_set = Continuation.of(run, first, snapshots[first]), run.data.prior_set(first)

    def epochs() -> int:
        if first not in chosen_epochs:
            chosen_epochs[first] = trial.choose_epochs(trial_set)
        return chosen_epochs[first]

    continuation = Continuation.of(run, k, snapshots[k])
    start = PriorStart(run.data.prior_set(k), run.layout, continuation, epochs)
    # A copy, so that nothing of a larger S_k stays in it.
    builder = copy.deepcopy(PRIORS.chosen(run.settings.prior.kind))
    with seeded(derive(run.settings.seed, "prior builder", k)):
        prior = builder.build(start)
    require(isinstance(prior, Prior), "prior.kind must return start.prior(…) from build().")
    # Devices round differently, and every rank must count the errors of the same network.
    ranks = run.trainers.ranks
    ranks.copy_from_first([*prior.network.parameters(), *prior.network.buffers()])
    return replace(prior, gaussian=ranks.first(prior.gaussian))
