"""The method's stages, with their results stored, hashed, and taken up again by `--resume`."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any

from pbprior.base import files
from pbprior.base.errors import collecting
from pbprior.base.progress import following
from pbprior.bounds.deployable import Candidate
from pbprior.bounds.inequalities import INEQUALITIES
from pbprior.bounds.ledger import DeployableAccountant
from pbprior.bounds.monte_carlo import Plan
from pbprior.callbacks import Snapshot
from pbprior.certificate.issuing import outside_code, recorded_tuning, run_headline, with_warnings
from pbprior.certificate.records import FORMAT, Evidence, Row, RunRecord
from pbprior.data.examples import Examples
from pbprior.data.profile import profile_of
from pbprior.method import procedure
from pbprior.method.stages import FullRun, Stages
from pbprior.method.timetable import timetable
from pbprior.networks.factory import signature
from pbprior.posterior.module import PosteriorModule
from pbprior.priors.builder import PRIORS
from pbprior.priors.gaussian import Posterior, Prior
from pbprior.run_folder import RunFolder
from pbprior.storage.checkpoints import Checkpoints

_OWN_CODE = (
    "your model and recipe read these examples only from the batches and loaders that pbprior "
    "gives them, and hold nothing that was computed from them beforehand, such as class weights "
    "or the memory of an earlier run."
)


@dataclass(kw_only=True)
class StoredStages(Stages):
    folder: RunFolder
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    on_row: Callable[[Row], None] = field(default=lambda _: None)
    _hashes: dict[Any, str] = field(default_factory=dict)
    """The hashes of the stored weights, by k and kind."""

    def certify(self, assumed: Sequence[str] = (), warned: Sequence[str] = ()) -> RunRecord:
        """Run the method, and describe what it found and stored."""
        with collecting() as noted, following(timetable(self)):
            result = procedure.certify(self)
        record = RunRecord(
            **self.facts(assumed, [*warned, *noted]),
            **run_headline(result.rows, result.deployable, self.data.risk.facts),
            ledger=result.ledger,
            rows=result.rows,
            deployable=result.deployable,
        )
        return with_warnings(record)

    def facts(self, assumed: Sequence[str], warned: Sequence[str]) -> dict[str, Any]:
        """The fields of the certificate that no posterior changes."""
        settings, data, sgd = self.settings, self.data, self.full_run
        prior = PRIORS.name_of(self.builder)
        outside = outside_code(prior, INEQUALITIES.name_of(settings.bound.formula), data.risk.kind)
        own_code = [_OWN_CODE] * self.runs_users_code
        warnings = tuple(dict.fromkeys([*data.loaded.warnings, *warned]))
        return {
            "format": FORMAT,
            "delta": settings.delta,
            "m": data.m,
            "assumptions": (*data.assumptions, *outside, *own_code, *assumed),
            "warnings": warnings,
            "doubts": (),
            "risk": data.risk.facts,
            "prior": prior,
            "random_parameters": tuple(self.layout.shapes),
            "data": data.describe(settings.ks) | self._save_data(),
            "sgd": {
                "epochs": sgd.epochs,
                "training_error": sgd.training_error,
                "sha256": self._hashes["sgd"],
                "has_buffers": any(True for _ in sgd.trained.buffers()),
                "signature": signature(sgd.trained, data.input_spec),
            },
            "seeds": {"seed_everything": settings.seed, "split_seed": data.split_seed},
            "split_order": data.split_order,
            "versions": {name: version(name) for name in ("pbprior", "torch", "lightning")},
            "pretrained": settings.pretrained,
            "family_size": settings.family_size,
            "tuning": self._tuning(),
            "headline": settings.leads_with,
        }

    def _tuning(self) -> str | None:
        settings, source = self.settings, self.data.loaded
        rows = self.data.order.numpy()
        terms = (
            source.name,
            source.train.labels.numpy(),
            rows[self.data.prior_size(settings.ks[0]) :],
        )
        return recorded_tuning(settings.tuning, settings.family_size, *terms)

    def _save_data(self) -> dict[str, str]:
        """What export and predict need, so that they work without the data. Returns the hashes."""
        data, source = self.data, self.data.loaded
        record = {"classes": source.classes, "inputs": data.input_spec, **source.preprocessing}
        record |= {} if data.risk.kind == "error" else {"risk": data.risk.facts}
        record["profile"] = profile_of(data.examples, record, len(data.units))
        content = json.dumps(record, indent=2, allow_nan=False).encode()
        return {
            "preprocessing_sha256": self.folder.write(files.PREPROCESSING, content),
            "fingerprints_sha256": self.folder.save_tensors(files.FINGERPRINTS, data.fingerprints),
        }

    def keep_sgd(self, run: FullRun) -> FullRun:
        self._hashes["sgd"] = self.folder.save_tensors(files.SGD, run.trained.state_dict())
        return run

    def build_prior(self, k: float, snapshot: Snapshot, prior_set: Examples) -> Prior:
        self._save(k, "snapshot", snapshot.weights)
        prior = super().build_prior(k, snapshot, prior_set)
        self._save(k, "prior", prior.tensors())
        return prior

    def train_posterior(self, module: PosteriorModule) -> tuple[Posterior, Plan]:
        k, train = module.terms.k, partial(super().train_posterior, module)
        inputs = self._hashes[k, "prior"] + repr(module.bounder.budget)
        posterior, plan = module.posterior, module.plan = self.checkpoints.once(
            f"posterior {module.certifier.name}", inputs, train, tuple[Posterior, Plan]
        )
        self._save(k, "posterior", posterior.tensors(self.layout))
        return posterior, plan

    def validate(self, module: PosteriorModule) -> Row:
        def count() -> Evidence:
            self.trainers.validate(module)
            return module.evidence

        assert module.posterior is not None
        hashes: Any = {name: self._hashes[module.terms.k, name] for name in ("prior", "posterior")}
        # The outputs too, since the network's code may have changed before a resumption.
        outputs = module.certifier.probe_outputs(module.posterior).numpy().tobytes()
        inputs = "".join([*hashes.values(), hashlib.sha256(outputs).hexdigest()])
        evidence = self.checkpoints.once(f"row {module.certifier.name}", inputs, count, Evidence)
        row = replace(module.row(evidence), sha256=hashes)
        content = json.dumps(asdict(row), indent=2).encode()
        self.folder.write(f"{files.folder_at(row.k)}/row.json", content)
        self.on_row(row)
        return row

    def single_networks(
        self, module: PosteriorModule, row: Row, singles: DeployableAccountant
    ) -> list[Candidate]:
        assert module.posterior is not None
        prior, spec = module.terms.prior, self.data.input_spec
        drawn = prior.network_with(module.certifier.draw(module.posterior)[0])
        networks = {"drawn": drawn, "prior": prior.network}
        self._save(row.k, "drawn", drawn.state_dict())
        return [
            replace(
                c, sha256=self._hashes[c.k, c.origin], signature=signature(networks[c.origin], spec)
            )
            for c in super().single_networks(module, row, singles)
        ]

    def _save(self, k: float, which: str, tensors: dict[str, Any]) -> None:
        self._hashes[k, which] = self.folder.save_tensors(files.weights_at(k, which), tensors)
