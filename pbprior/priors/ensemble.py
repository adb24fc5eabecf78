"""N(the mean of several continued runs, λ·(their covariance + a floor))."""

import torch
from torch import nn

from pbprior.base.generators import seeded
from pbprior.base.seeds import derive
from pbprior.bounds.grids import MULTIPLIER_GRID, NAMED_GRIDS
from pbprior.data import orders
from pbprior.networks import forward
from pbprior.priors.builder import PriorBuilder, PriorStart
from pbprior.priors.gaussian import GaussianPrior, Prior


class EnsemblePrior(PriorBuilder):
    name = "ensemble"

    def build(self, start: PriorStart) -> Prior:
        settings = start.settings
        # With no covariance to scale, the multipliers in prior.variances would mean nothing.
        if len(start.examples) == 0:
            return start.prior(start.snapshot(), variances=NAMED_GRIDS[settings.grid])
        members = start.continued(settings.members)
        samples = torch.stack([start.layout.flatten(member.state_dict()) for member in members])
        gaussian = GaussianPrior.fitted(samples, settings.rank, settings.floor)
        network = _average(members, start)
        if not gaussian.scale.all():
            return start.prior(network, variances=NAMED_GRIDS[settings.grid])
        return start.prior(network, gaussian, settings.variances or MULTIPLIER_GRID)


@torch.no_grad()
def _average(members: list[nn.Module], start: PriorStart) -> nn.Module:
    network = members[0]
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            parameter.copy_(torch.stack([m.get_parameter(name) for m in members]).mean(0))
    # Averaged weights need batch-norm statistics of their own.
    layers = [m for m in network.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None  # A plain average over the batches.
    size = len(start.examples)
    batches = orders.Loader(start.examples, lambda _: torch.arange(size), start.batch_size)
    with seeded(derive(start.seed, "batch norm", size)):
        for batch in batches if layers else ():
            forward.logits(network.to(start.device).train(), batch.to(start.device).inputs)
    return network
