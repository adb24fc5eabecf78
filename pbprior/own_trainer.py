"""A `PosteriorModule` for the user's own Trainer: its prior, certificates and checkpoint."""

import hashlib
import json
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from pbprior.base.errors import PBPriorError, require
from pbprior.base.plugins import is_outside
from pbprior.base.seeds import derive
from pbprior.bounds.deployable import Deployable
from pbprior.bounds.grids import VarianceGrid
from pbprior.bounds.ledger import Accountant, Bounder
from pbprior.bounds.risks import stored_risk
from pbprior.callbacks import SnapshotCallback
from pbprior.certificate.issuing import VALIDATION, run_headline, with_warnings
from pbprior.certificate.migrate import facts_from_3
from pbprior.certificate.records import Row, RunRecord
from pbprior.commands.arguments import job_for
from pbprior.commands.preflight import Preflight
from pbprior.config import Config
from pbprior.data.module import SplitDataModule
from pbprior.networks.factory import require_signature, signature, spec_for, stored_network
from pbprior.posterior.module import PosteriorModule, RowTerms
from pbprior.priors.gaussian import Posterior, Prior
from pbprior.report.certificate import Certificate
from pbprior.run_folder import RunFolder, serialise

_COUNTED = (
    f"{VALIDATION} {{look}} of these snapshots at k = {{k:.15g}}. Any number of them is paid "
    "for, but a loaded checkpoint counts on from its own number, so no other copy was validated."
)
_GRID: TypeAdapter[VarianceGrid] = TypeAdapter(VarianceGrid)


@dataclass
class Validations:
    """Validation number j at one k gets δ/(j(j + 1)) of that k's part. These shares sum to 1.

    Attributes:
        facts: The fields of the certificate that no posterior changes.
        ks: How many snapshots there are to choose from.
        looks: The validations so far at each k. All posteriors of one callback share it.
        distinct: How many of the n examples are no repeats, if some are.
    """

    terms: RowTerms
    n: int
    facts: dict[str, Any]
    ks: int
    looks: dict[float, int]
    distinct: int | None

    def next_look(self) -> tuple[Bounder, int]:
        k, seed = self.terms.k, self.terms.settings.seed
        self.looks[k] = self.looks.get(k, 0) + 1
        return self.bounder(), derive(seed, "validation", k, self.looks[k])

    def bounder(self) -> Bounder:
        bound, variances = self.terms.settings.bound, self.terms.prior.variances
        terms = bound.formula, variances, bound.trade_offs
        return self._accountant().bounder(self.n, *terms, self.distinct)

    def _accountant(self) -> Accountant:
        settings, look = self.terms.settings, self.looks.get(self.terms.k, 1)
        family = settings.family_size * self.ks * look * (look + 1)
        return Accountant(settings.delta, settings.monte_carlo.share, [self.terms.k], family)

    def certificate(self, row: Row, posterior: Posterior) -> Certificate:
        prior, accountant = self.terms.prior, self._accountant()
        stored = {"prior": prior.tensors(), "posterior": posterior.tensors(prior.layout)}
        hashes: Any = {n: hashlib.sha256(serialise(t)).hexdigest() for n, t in stored.items()}
        counted = _COUNTED.format(look=self.looks[row.k], k=row.k)
        networks = Deployable(accountant.delta, (), (), named="gibbs")
        found = {
            **run_headline([row], networks, self.terms.risk.facts),
            "rows": (replace(row, sha256=hashes),),
            "ledger": accountant.ledger,
            "family_size": accountant.family_size,
            "assumptions": (*self.facts["assumptions"], counted),
            "deployable": networks,
        }
        return Certificate.from_json(with_warnings(RunRecord(**self.facts | found)).to_json())

    def state(self) -> dict[str, Any]:
        """Tensors and JSON, which `torch.load` takes without running code."""
        terms, prior = self.terms, self.terms.prior
        described = {name: getattr(self, name) for name in ("n", "facts", "ks", "distinct")} | {
            "k": terms.k,
            "looks": list(self.looks.items()),
            "data": terms.data,
            "settings": terms.settings.as_config(),
            "network": spec_for(prior.network),
            "signature": signature(prior.network, terms.data["inputs"]),
            "variances": asdict(prior.variances),
        }
        solution = {name: weights.detach() for name, weights in terms.solution.items()}
        return {"json": json.dumps(described), "prior": prior.tensors(), "solution": solution}


def from_snapshot(
    kind: type[PosteriorModule],
    snapshots: SnapshotCallback,
    data: SplitDataModule,
    k: float,
    pretrained: bool | None,
    config: Any,
) -> PosteriorModule:
    require(isinstance(data, SplitDataModule), "Pass the SplitDataModule of the snapshots.")
    given = {"ks": [k], "certify": "gibbs", "pretrained": pretrained}
    job = job_for(snapshots.module, data, {}, config, given, progress=False, snapshots=snapshots)
    job.load()
    checks, (k,) = Preflight(job), job.settings.ks
    assumed, warned = checks.check()
    with tempfile.TemporaryDirectory() as scratch:
        stages = job.stages(RunFolder(Path(scratch)), checks.check_again)
        checks.try_recipe(stages)
        prior = stages.build_prior(k, stages.snapshot(k), job.data.prior_set(k))
        stages.check_priors([prior])
        facts = stages.facts(assumed, warned)
    terms, start = stages.row_terms(k, prior)
    n, ks = len(job.data.bound_set(k)), len(set(snapshots.ks))
    issuer = Validations(terms, n, facts, ks, snapshots.looks, job.data.distinct(k))
    return _module(kind, issuer, start)


def from_checkpoint(
    kind: type[PosteriorModule], checkpoint: dict[str, Any], network: Any
) -> PosteriorModule:
    if "pbprior" not in checkpoint:
        raise PBPriorError("This is no checkpoint of a PosteriorModule. Check the path.")
    state = checkpoint["pbprior"]
    stored = json.loads(state["json"])
    plugins = stored["settings"]["bound"]["inequality"], stored["facts"]["risk"]["kind"]
    require(
        all(isinstance(name, str) and not is_outside(name) for name in plugins),
        "The checkpoint names an inequality or a risk of your own, and a stored file is never "
        "allowed to import code. Make the posterior again with from_snapshot.",
    )
    settings, facts = Config.of(stored["settings"]).settings, stored["facts"]
    network = stored_network(
        stored["network"],
        stored["data"] | {"risk": facts["risk"], "outputs": len(stored["data"]["classes"]) or 1},
        network,
    )
    variances, names = _GRID.validate_python(stored["variances"]), facts["random_parameters"]
    prior = Prior.from_tensors(state["prior"], network, names, variances, settings.prior.per_tensor)
    require_signature(network, stored["data"]["inputs"], stored["signature"])
    risk = stored_risk(facts["risk"], stored["data"]["classes"])
    terms = RowTerms(stored["k"], prior, settings, state["solution"], stored["data"], risk)
    facts = facts_from_3(facts) if facts["format"] == 3 else facts
    looks, distinct = dict(stored["looks"]), stored.get("distinct")
    issuer = Validations(terms, stored["n"], facts, stored["ks"], looks, distinct)
    module = _module(kind, issuer, prior.gaussian.mean.clone())
    module.load_state_dict(checkpoint["state_dict"])
    return module


def _module(kind: type[PosteriorModule], issuer: Validations, start: torch.Tensor) -> Any:
    module = kind(issuer.terms, issuer.bounder(), start)
    module.issuer = issuer
    return module
