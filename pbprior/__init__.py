"""Train a neural network, and prove how often it will be wrong.

The public interface is these names, the modules `networks`, `callbacks` and `metrics`, and the
command line.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pbprior.base.errors import PBPriorError

if TYPE_CHECKING:
    from pbprior.bounds.inequalities.inequality import Inequality
    from pbprior.bounds.risks import Risk
    from pbprior.data.module import SplitDataModule
    from pbprior.deploy.export import export
    from pbprior.deploy.predict import load
    from pbprior.evaluation import evaluate
    from pbprior.fit import certify
    from pbprior.leak_audit import audit
    from pbprior.monitoring import monitor
    from pbprior.posterior.module import PosteriorModule
    from pbprior.priors.builder import PriorBuilder
    from pbprior.report.certificate import Certificate
    from pbprior.training.sgd import SGDModule

__all__ = [
    "Certificate",
    "Inequality",
    "PBPriorError",
    "PosteriorModule",
    "PriorBuilder",
    "Risk",
    "SGDModule",
    "SplitDataModule",
    "audit",
    "certify",
    "evaluate",
    "export",
    "load",
    "monitor",
]

# Imported on first use, because torch takes seconds and reading a certificate does not need it.
_HOMES = {
    "audit": "pbprior.leak_audit",
    "certify": "pbprior.fit",
    "evaluate": "pbprior.evaluation",
    "export": "pbprior.deploy.export",
    "load": "pbprior.deploy.predict",
    "monitor": "pbprior.monitoring",
    "Certificate": "pbprior.report.certificate",
    "Inequality": "pbprior.bounds.inequalities.inequality",
    "PriorBuilder": "pbprior.priors.builder",
    "PosteriorModule": "pbprior.posterior.module",
    "Risk": "pbprior.bounds.risks",
    "SGDModule": "pbprior.training.sgd",
    "SplitDataModule": "pbprior.data.module",
}


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "metrics", "networks"):
        return import_module(f"pbprior.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'pbprior' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
