"""N(w_k, λI): the prior of Dziugaite, Arpino and Roy."""

from pbprior.priors.builder import PriorBuilder, PriorStart
from pbprior.priors.gaussian import Prior


class SnapshotPrior(PriorBuilder):
    name = "snapshot"

    def build(self, start: PriorStart) -> Prior:
        return start.prior(start.snapshot())
