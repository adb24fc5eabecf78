"""N(0, λI), which needs no data. Buffers and frozen parameters are those of w_k."""

import torch

from pbprior.priors.builder import PriorBuilder, PriorStart
from pbprior.priors.gaussian import Prior


class ZeroPrior(PriorBuilder):
    name = "zero"

    def build(self, start: PriorStart) -> Prior:
        return start.prior(start.layout.load(start.snapshot(), torch.zeros(start.layout.size)))
