"""The prior and the posterior of one row, as they are stored."""

import copy
from dataclasses import dataclass

from torch import Tensor, nn

from pbprior.bounds.grids import Option, VarianceGrid
from pbprior.gaussian.distributions import DiagonalGaussian, GaussianPrior
from pbprior.gaussian.layout import Layout


@dataclass(frozen=True)
class Prior:
    """`network` holds the mean, and the buffers and frozen parameters that go with it."""

    network: nn.Module
    layout: Layout
    gaussian: GaussianPrior
    variances: VarianceGrid

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"network.{name}": t for name, t in self.network.state_dict().items()}
        if not self.gaussian.scale.eq(1).all():
            tensors |= self.layout.unflatten(self.gaussian.scale, "scale.")
        if len(self.gaussian.directions):
            tensors |= self.layout.unflatten(self.gaussian.directions, "directions.")
        return tensors

    def network_with(self, weights: Tensor) -> nn.Module:
        """A copy of the network whose random parameters are `weights`."""
        return self.layout.load(copy.deepcopy(self.network), weights)


@dataclass(frozen=True)
class Posterior:
    """Q, and the prior's λ that its KL is measured against."""

    gaussian: DiagonalGaussian
    prior_variance: Option
