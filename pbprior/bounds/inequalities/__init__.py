"""PAC-Bayes inequalities, one in each file. A new file here adds a choice of bound.inequality."""

from pbprior.base.plugins import Seam
from pbprior.bounds.inequalities.inequality import Inequality

INEQUALITIES = Seam(Inequality, __name__, "bound.inequality")  # type: ignore[type-abstract]
