"""The validation half of `PosteriorModule`: the Monte Carlo on the bound set, and its bound."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from lightning import LightningModule
from torch import Tensor

from pbprior.bounds.claims import in_units
from pbprior.bounds.ledger import Bounder
from pbprior.bounds.monte_carlo import Plan
from pbprior.certificates.records import Evidence, Row, RunRecord
from pbprior.compute.ranks import SOLO, Ranks
from pbprior.data.examples import Batch
from pbprior.data.module import SplitDataModule
from pbprior.data.orders import NoValidation
from pbprior.data.readers.datamodules import require_no_transfer_hooks
from pbprior.errors import PBPriorError, require
from pbprior.gaussian.certifier import RowCertifier
from pbprior.gaussian.prior import Posterior, Prior
from pbprior.metrics import float32_above
from pbprior.risks import ERROR_RISK, Risk
from pbprior.settings.sections import Settings
from pbprior.training import trainer_options


@dataclass(frozen=True)
class RowTerms:
    """The inputs of one row: its k, its prior and the settings.

    Attributes:
        solution: The parameters of w_T. They serve only for the row's distances.
        data: The `identity` of the split that the prior was built on.
    """

    k: float
    prior: Prior
    settings: Settings
    solution: Mapping[str, Tensor]
    data: Mapping[str, Any]
    risk: Risk = ERROR_RISK


class Issuer(Protocol):
    """Turns each validation in a user's own Trainer into a certificate that pays for it."""

    def next_look(self) -> tuple[Bounder, int]:
        """The part of δ, and the seed, of one more validation."""

    def certificate(self, row: Row, posterior: Posterior) -> RunRecord: ...

    def state(self) -> dict[str, Any]: ...


def _forget_posterior(module: Any, _: Any) -> None:
    module.posterior = None


class CertifyingModule(LightningModule):
    """
    Attributes:
        posterior: Q. Validation chooses it, with its `plan`, unless it has been set.
    """

    chosen: Tensor
    """The place of Q among the candidates, so that a checkpoint holds the classifier too."""
    takes_exact_labels = serves_bound_set = True
    """A SplitDataModule then takes this module's loaders, whose inputs may be cached features."""

    def __init__(self, terms: RowTerms, bounder: Bounder) -> None:
        super().__init__()
        self.terms, self.bounder = terms, bounder
        self.issuer: Issuer | None = None
        self.posterior: Posterior | None = None
        self._issued: tuple[RunRecord, Posterior, bytes] | None = None
        self.register_buffer("chosen", torch.tensor(0))
        self.register_load_state_dict_post_hook(_forget_posterior)

    @property
    def certificate(self) -> RunRecord | None:
        """In your own Trainer, that of the latest validation, until the posterior changes."""
        if self._issued is None:
            return None
        certificate, posterior, state = self._issued
        return certificate if posterior is self.posterior and state == self._digest() else None

    def _digest(self) -> bytes:
        digest = hashlib.sha256()
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().double().numpy().tobytes())
        return digest.digest()

    def current_posterior(self) -> Posterior | None:
        """`posterior`, unless the parameters have changed since it was certified."""
        if self._issued and self._issued[1] is self.posterior and self.certificate is None:
            self.posterior = None
        return self.posterior

    def candidates(self) -> list[Posterior]:
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        """Opens the bound set under a user's Trainer. pbprior's commands call `open` instead."""
        if self.issuer is None or stage not in ("fit", "validate"):
            return
        trainer, data = self.trainer, getattr(self.trainer, "datamodule", None)
        trainer_options.require_whole_validation(trainer, stage)
        require(
            trainer.world_size == 1,
            "In your own Trainer, a posterior needs one device. Set devices=1.",
        )
        if not isinstance(data, SplitDataModule):
            raise PBPriorError("The posterior needs its split. Pass the SplitDataModule.")
        require_no_transfer_hooks(self)
        require_no_transfer_hooks(data)
        self.open(data, trainer.strategy.root_device, SOLO)

    def open(
        self, data: SplitDataModule, device: torch.device, ranks: Ranks, show_progress: bool = False
    ) -> None:
        """Checks that `data` is the prior's split, and prepares its bound set on `device`."""
        terms = self.terms
        data = data.conformed_to(terms.data["inputs"], terms.data["classes"]).with_risk(terms.risk)
        require(
            data.identity == terms.data,
            "This is not the data, in the order, that the prior was built on, so its bound set may "
            "hold the prior's examples. Pass the SplitDataModule of the snapshots.",
        )
        if not hasattr(self, "certifier") or self.certifier.gibbs.device != device:
            self.certifier: RowCertifier = RowCertifier(
                terms.k, terms.prior, data, terms.settings, device, ranks, show_progress
            )

    def choose(self) -> tuple[Posterior, Plan]:
        candidates = self.certifier.ranks.first(self.candidates())
        self.posterior, self.plan = self.certifier.choose(candidates, self.bounder)
        self.chosen.fill_([one is self.posterior for one in candidates].index(True))
        return self.posterior, self.plan

    def val_dataloader(self) -> Any:
        """Empty during `fit`, since each validation costs a part of δ."""
        self._batches = self.certifier.monte_carlo.batches(self.certifier.bound_set)
        return self._batches if self.trainer.state.fn == "validate" else NoValidation()

    # Outside inference mode, whose tensors do not show whether a layer changed them in place.
    @torch.inference_mode(False)
    def on_validation_start(self) -> None:
        require(
            self.trainer.val_dataloaders is getattr(self, "_batches", None),
            "Validation must count the bound set. Do not replace val_dataloader.",
        )
        if self.issuer:
            self.bounder, seed = self.issuer.next_look()
            self.certifier.monte_carlo = replace(self.certifier.monte_carlo, seed=seed)
        posterior = self.current_posterior() or self.choose()[0]
        self._count = self.certifier.counter(posterior, self.plan.passes)

    @torch.inference_mode(False)
    def validation_step(self, batch: Batch) -> None:
        self._count.update(batch)

    @torch.inference_mode(False)
    def on_validation_epoch_end(self) -> None:
        assert self.posterior is not None
        self.evidence = self.certifier.evidence(self.posterior, self._count.compute())
        row = self.row(self.evidence)
        if self.issuer:
            self.certifier.require_as_loaded(self.certifier.draw(self.posterior)[0])
            certificate = self.issuer.certificate(row, self.posterior)
            self._issued = certificate, self.posterior, self._digest()
        limit = self.terms.risk.limit
        found: dict[str, Any] = {
            "bound": float32_above(in_units(row.bound, limit)["at_most"]),
            "kl": row.kl,
        }
        self.log_dict(found | {"empirical_risk": row.empirical_risk * limit}, batch_size=1)

    def row(self, evidence: Evidence) -> Row:
        assert self.posterior is not None
        prior, posterior = self.terms.prior, self.posterior
        centre = dict(prior.network.named_parameters())
        return Row.from_evidence(
            self.bounder,
            evidence,
            self.plan.estimator,
            posterior.prior_variance,
            k=self.terms.k,
            tensor_variances=posterior.tensor_variances,
            distance_to_sgd=self._distance(
                centre | prior.layout.unflatten(posterior.gaussian.mean)
            ),
            prior_distance_to_sgd=self._distance(centre),
            sha256={},
        )

    def _distance(self, weights: Mapping[str, Tensor]) -> float:
        """The Euclidean distance from these weights to w_T."""
        gaps = (w.detach().double() - weights[name] for name, w in self.terms.solution.items())
        return sum(gap.square().sum().item() for gap in gaps) ** 0.5

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.issuer:
            checkpoint["pbprior"] = self.issuer.state()
