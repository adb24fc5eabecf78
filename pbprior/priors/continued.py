"""N(w_T[k], λI), where w_T[k] ends a run that is resumed from w_k on S_k alone."""

from pbprior.priors.builder import PriorBuilder, PriorStart
from pbprior.priors.gaussian import Prior


class ContinuedPrior(PriorBuilder):
    name = "continued"

    def build(self, start: PriorStart) -> Prior:
        return start.prior(start.continued()[0])
