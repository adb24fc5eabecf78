"""The prior and the posterior of one row, as they are stored."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pbprior.bounds.grids import Option, VarianceGrid
from pbprior.gaussian.distributions import DiagonalGaussian, GaussianPrior, Variance
from pbprior.gaussian.layout import Layout


@dataclass(frozen=True)
class Prior:
    """`network` holds the mean, and the buffers and frozen parameters that go with it."""

    network: nn.Module
    layout: Layout
    gaussian: GaussianPrior
    variances: VarianceGrid
    per_tensor: bool = False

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
    """Q, and the prior's λ that its KL is measured against.

    With a λ for each tensor, `prior_variance` is their summary, which carries their total price.
    """

    gaussian: DiagonalGaussian
    prior_variance: Option
    tensor_variances: tuple[Option, ...] | None = None

    def variance(self, layout: Layout) -> Variance:
        if self.tensor_variances is None:
            return self.prior_variance.value
        values = torch.tensor(
            [option.value for option in self.tensor_variances], dtype=torch.double
        )
        return values.repeat_interleave(torch.tensor(layout.sizes))
