"""N(w, λI), where w is a pretrained network that was fine-tuned on S_k alone."""

from pbprior.priors.builder import PriorBuilder, PriorStart
from pbprior.priors.gaussian import Prior


class FineTunedPrior(PriorBuilder):
    name = "fine-tuned"

    def build(self, start: PriorStart) -> Prior:
        return start.prior(start.fine_tuned())
