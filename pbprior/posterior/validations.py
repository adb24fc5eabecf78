"""In the user's own Trainer, each validation of a posterior pays for its own certificate."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor

from pbprior.base.errors import require
from pbprior.base.plugins import is_outside
from pbprior.base.seeds import derive
from pbprior.base.tensors import serialise
from pbprior.bounds.deployable import Deployable
from pbprior.bounds.grids import VarianceGrid
from pbprior.bounds.ledger import Accountant, Bounder, validation_family
from pbprior.bounds.risks import stored_risk
from pbprior.callbacks import SnapshotCallback
from pbprior.certificate import migrate
from pbprior.certificate.issuing import VALIDATION, run_certificate
from pbprior.certificate.records import Row
from pbprior.data.module import SplitDataModule
from pbprior.networks.factory import require_signature, signature, spec_for, stored_network
from pbprior.posterior.certifier import RowTerms
from pbprior.presets import Given
from pbprior.priors.builder import PRIORS, build_prior
from pbprior.priors.checks import check_priors
from pbprior.priors.gaussian import Posterior, Prior
from pbprior.report.certificate import Certificate
from pbprior.settings import Settings
from pbprior.training.facts import data_files, facts_of
from pbprior.training.preparation import prepare
from pbprior.training.request import from_python
from pbprior.training.run import train_on_all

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
        k_count: How many snapshots there are to choose from.
        looks: The validations so far at each k. All posteriors of one callback share it.
        distinct: How many of the n examples are no repeats, if some are.
    """

    terms: RowTerms
    n: int
    facts: dict[str, Any]
    k_count: int
    looks: dict[float, int]
    distinct: int | None

    @classmethod
    def from_snapshot(
        cls,
        snapshots: SnapshotCallback,
        data: SplitDataModule,
        k: float,
        pretrained: bool | None,
        config: Given,
    ) -> tuple["Validations", Tensor]:
        """Checks the network and builds the prior, as `fit` does. Also gives Q's first mean."""
        require(isinstance(data, SplitDataModule), "Pass the SplitDataModule of the snapshots.")
        given = {"ks": [k], "certify": "gibbs", "pretrained": pretrained}
        run = prepare(from_python(snapshots.module, data, {}, config, given, False, snapshots))
        run.data.require_independent()
        (k,), sgd = run.ks, train_on_all(run)
        prior = build_prior(run, k, sgd.snapshots, {})
        check_priors(run, [prior])
        kind = PRIORS.name_of(PRIORS.chosen(run.settings.prior.kind))
        looks = cls(
            terms=RowTerms.of(run, k, prior, sgd),
            n=len(run.data.bound_set(k)),
            facts=facts_of(run, kind, sgd, data_files(run.data)),
            k_count=len(set(snapshots.ks)),
            looks=snapshots.looks,
            distinct=run.data.distinct(k),
        )
        return looks, looks.terms.start(run.network)

    @classmethod
    def from_state(cls, state: dict[str, Any], network: Any) -> "Validations":
        """`network` is an instance or the class of the network, if it is the user's own."""
        stored = migrate.checkpoint(json.loads(state["json"]))
        facts, data = stored["facts"], stored["data"]
        plugins = stored["settings"]["bound"]["inequality"], facts["risk"]["kind"]
        require(
            all(isinstance(name, str) and not is_outside(name) for name in plugins),
            "The checkpoint names an inequality or a risk of your own, and a stored file is never "
            "allowed to import code. Make the posterior again with from_snapshot.",
        )
        settings = Settings.of(stored["settings"])
        preprocessing = data | {"risk": facts["risk"], "outputs": len(data["classes"]) or 1}
        network = stored_network(stored["network"], preprocessing, network)
        prior = Prior.from_tensors(
            state["prior"],
            network,
            facts["random_parameters"],
            _GRID.validate_python(stored["variances"]),
            settings.prior.per_tensor,
        )
        require_signature(network, data["inputs"], stored["signature"])
        risk = stored_risk(facts["risk"], data["classes"])
        terms = RowTerms(stored["k"], prior, settings, state["solution"], data, risk)
        return cls(
            terms, stored["n"], facts, stored["ks"], dict(stored["looks"]), stored["distinct"]
        )

    def next_look(self) -> tuple[Bounder, int]:
        """The part of δ, and the seed, of one more validation."""
        k, seed = self.terms.k, self.terms.settings.seed
        self.looks[k] = self.looks.get(k, 0) + 1
        return self.bounder(), derive(seed, "validation", k, self.looks[k])

    def bounder(self) -> Bounder:
        bound, variances = self.terms.settings.bound, self.terms.prior.variances
        return self._accountant().bounder(
            self.n, bound.formula, variances, bound.trade_offs, self.distinct
        )

    def _accountant(self) -> Accountant:
        settings, look = self.terms.settings, self.looks.get(self.terms.k, 1)
        family = settings.family_size * self.k_count * validation_family(look)
        return Accountant(settings.delta, settings.monte_carlo.share, [self.terms.k], family)

    def certificate(self, row: Row, posterior: Posterior) -> Certificate:
        prior, accountant = self.terms.prior, self._accountant()
        stored = {"prior": prior.tensors(), "posterior": posterior.tensors(prior.layout)}
        hashes: Any = {n: hashlib.sha256(serialise(t)).hexdigest() for n, t in stored.items()}
        counted = _COUNTED.format(look=self.looks[row.k], k=row.k)
        networks = Deployable(accountant.delta, (), (), named="gibbs")
        facts = self.facts | {
            "family_size": accountant.family_size,
            "assumptions": (*self.facts["assumptions"], counted),
        }
        record = run_certificate(facts, accountant.ledger, [replace(row, sha256=hashes)], networks)
        return Certificate.from_json(record.to_json())

    def state(self) -> dict[str, Any]:
        """Tensors and JSON, which `torch.load` takes without running code."""
        terms, prior = self.terms, self.terms.prior
        described = {name: getattr(self, name) for name in ("n", "facts", "distinct")} | {
            "ks": self.k_count,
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
