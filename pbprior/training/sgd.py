"""The LightningModule for SGD: the full run, and the runs that continue from its snapshots."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn

from pbprior.bounds.rates import ERROR
from pbprior.callbacks import Snapshot, SnapshotCallback
from pbprior.callbacks.snapshot import copy_weights
from pbprior.compute import forward
from pbprior.compute.generators import random_state, set_random_state
from pbprior.compute.precision import full_precision
from pbprior.compute.ranks import SOLO, Ranks
from pbprior.data.examples import Batch, Examples
from pbprior.errors import TUNING, require
from pbprior.training.private_api import skip_ahead
from pbprior.training.recipe import Recipe


class _Snapshots(SnapshotCallback):
    def _check(self, *_: Any) -> None:
        """The network has been checked already."""


class SGDModule(LightningModule):
    """Follows the recipe until the error on `examples` reaches the target.

    Args:
        network: Trained in place.
        examples: What the stopping rule looks at. It must be what the run trains on.
        ks: Where to take snapshots.
        resume: The snapshot that this run continues.
        skipped_batches: For a run that mirrors the full one, the batches before the snapshot.
            It then takes up that run's schedule, dropout masks and augmentations where they were.
    """

    def __init__(
        self,
        network: nn.Module,
        recipe: Recipe,
        examples: Examples,
        ks: Sequence[float] = (),
        resume: Snapshot | None = None,
        skipped_batches: int | None = None,
        ranks: Ranks = SOLO,
    ) -> None:
        super().__init__()
        self.network, self.examples = network.train(), examples
        self.recipe, self.settings = recipe, recipe.settings
        self.resume, self.skipped_batches = resume, skipped_batches
        self.snapshot_callback = _Snapshots(ks, network)
        self.ranks = ranks
        self.between_epochs: Callable[[], None] = lambda: None
        self._interrupted: dict[str, Any] | None = None
        self.training_error = 1.0
        self.epochs = 0
        self.status = ""
        if resume:
            network.load_state_dict(resume.weights)

    def configure_callbacks(self) -> list[Callback]:
        return [self.snapshot_callback] if self.snapshot_callback.ks and not self.epochs else []

    def setup(self, stage: str) -> None:
        if self._interrupted:
            skip_ahead(self.trainer, self.epochs, self._interrupted["steps"])
            self.trainer.precision_plugin.load_state_dict(self._interrupted["loss_scale"])

    def configure_optimizers(self) -> Any:
        optimizer = self.recipe.optimizer([p for p in self.network.parameters() if p.requires_grad])
        state = self.resume.optimizer_state if self.resume else {}
        if self._interrupted:
            state = self._interrupted["optimizer_state"]
        if state:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(state)})
        if (schedule := self.recipe.schedule) is None:
            return optimizer
        total = self.trainer.estimated_stepping_batches
        skipped = (self.skipped_batches or 0) // self.trainer.accumulate_grad_batches
        skipped += self.global_step
        cycle = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: schedule(step + skipped, total)
        )
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    def on_train_start(self) -> None:
        if self._interrupted:
            set_random_state(self.device, self._interrupted["random_states"][self.ranks.rank])
        elif self.resume and self.skipped_batches is not None:
            set_random_state(self.device, self.resume.random_state)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.recipe.loss(self.network, batch)
        if self.global_step % getattr(self.trainer, "log_every_n_steps", 1) == 0:
            overall = self.ranks.total(loss.detach() * batch.weight) / self.ranks.size
            self._require_finite([overall])
            self._record({"sgd/loss": overall.item()})
        return loss if batch.weight == 1 else loss * batch.weight

    def on_train_epoch_end(self) -> None:
        self._require_finite(list(self.network.parameters()))
        self.epochs += 1
        target, is_last = self.settings.target_error, self.epochs == self.trainer.max_epochs
        self.status = f"epoch {self.epochs}"
        if target is not None or is_last:
            self.training_error = self._measure_error()
            self.status += f", training error {self.training_error:.4f}"
            self._record({"sgd/training_error": self.training_error})
        if target is not None and self.training_error <= target:
            self.trainer.should_stop = True
        if not (is_last or self.trainer.should_stop):
            self.between_epochs()

    def finished_state(self) -> dict[str, Any]:
        snapshots = {
            k: asdict(snapshot) | {"random_state": self.ranks.gather(snapshot.random_state)}
            for k, snapshot in self.snapshot_callback.snapshots.items()
        }
        return {
            "weights": copy_weights(self.network),
            "epochs": self.epochs,
            "training_error": self.training_error,
            "snapshots": snapshots,
        }

    def unfinished_state(self) -> dict[str, Any]:
        trainer = {
            "steps": self.global_step,
            "optimizer_state": self.trainer.optimizers[0].state_dict()["state"],
            "loss_scale": self.trainer.precision_plugin.state_dict(),
            "random_states": self.ranks.gather(random_state(self.device)),
        }
        return self.finished_state() | {"trainer": trainer}

    def restore(self, record: dict[str, Any]) -> None:
        self.network.load_state_dict(record["weights"])
        self.epochs, self.training_error = record["epochs"], record["training_error"]
        self._interrupted = record.get("trainer")
        self.snapshot_callback.snapshots = {
            k: Snapshot(**(fields | {"random_state": fields["random_state"][self.ranks.rank]}))
            for k, fields in record["snapshots"].items()
        }

    def require_target_reached(self, run: str, section: str, budget: str) -> None:
        target = self.settings.target_error
        require(
            target is None or self.training_error <= target,
            f"{run} never reached {section}.target_error = {target}: the training error is "
            f"{self.training_error:.4f} after {self.epochs} epochs. Raise {budget} or the target, "
            f"or change {section}.learning_rate. A target of null accepts any error. {TUNING}",
        )

    def _measure_error(self) -> float:
        errors = torch.zeros((), dtype=torch.long, device=self.device)
        self.network.eval()
        self.ranks.copy_from_first(list(self.network.buffers()))
        with full_precision(self.device):
            for batch in self.examples.in_order(part=self.ranks.share(len(self.examples))):
                inputs, labels = batch.to(self.device)
                errors += ERROR.count(forward.logits(self.network, inputs).argmax(1), labels)
        self.network.train()
        return int(self.ranks.total(errors)) / len(self.examples)

    def _record(self, metrics: dict[str, float]) -> None:
        if self.logger:
            self.logger.log_metrics(metrics, self.global_step)

    def _require_finite(self, tensors: Sequence[Tensor]) -> None:
        section = "prior" if self.resume else "sgd"
        require(
            all(tensor.isfinite().all() for tensor in tensors),
            f"SGD diverged by step {self.global_step}: the loss or a weight is not finite. "
            f"Lower {section}.learning_rate from {self.settings.learning_rate}. {TUNING}",
        )
