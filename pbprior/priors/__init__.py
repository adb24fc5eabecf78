"""Priors, one in each file. A new subclass of PriorBuilder here adds a choice of prior.kind."""

from pbprior.base.plugins import Seam
from pbprior.priors.builder import PriorBuilder

PRIORS = Seam(PriorBuilder, __name__, "prior.kind")  # type: ignore[type-abstract]
