"""One run of SGD, by our LightningModule or the user's: its snapshots, its end, and its state."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from pbprior.base.devices import full_precision
from pbprior.base.errors import TUNING, require
from pbprior.base.generators import random_state, set_random_state
from pbprior.base.ranks import SOLO, Ranks
from pbprior.callbacks import Snapshot, SnapshotCallback
from pbprior.callbacks.snapshot import copy_weights
from pbprior.data.examples import Examples
from pbprior.metrics import Totals
from pbprior.networks import forward
from pbprior.training.fast_sgd import FastSGDModule
from pbprior.training.own_module import as_lightning_module
from pbprior.training.private_api import skip_ahead
from pbprior.training.recipe import Recipe
from pbprior.training.sgd import SGDModule


class _Snapshots(SnapshotCallback):
    def _keep_start(self, *_: Any) -> None:
        """Skipped, since the run has already checked and copied the untrained network."""


class SGDRun(Callback):
    """Follows the recipe until the error on `examples` reaches the target.

    Args:
        network: The untrained one. A copy is trained.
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
        self.settings, self.examples, self.ranks = recipe.settings, examples, ranks
        self.resume, self.skipped_batches = resume, skipped_batches
        self.network = copy.deepcopy(network).train()
        self.module: Any = as_lightning_module(self.network) if recipe.own_steps else None
        self.recipe = recipe.fresh(self.network)
        self._start = resume.weights if resume else network.state_dict()
        self._shapes = {name: tensor.shape for name, tensor in self.network.state_dict().items()}
        self.snapshot_callback = _Snapshots(ks, self.network)
        self.snapshots = self.snapshot_callback.snapshots
        self.between_epochs: Callable[[], None] = lambda: None
        self._interrupted: dict[str, Any] | None = None
        self.training_error, self.epochs, self.status, self._logged = 1.0, 0, "", -1
        if resume:
            self.network.load_state_dict(resume.weights)

    def make_module(self, fast: bool) -> None:
        """Makes our LightningModule, unless the user's own one trains."""
        if not self.recipe.own_steps:
            self.module = (FastSGDModule if fast else SGDModule)(self.network, config=self.recipe)
            self.module.skipped_batches = self.skipped_batches or 0

    def weights(self) -> dict[str, Tensor]:
        """The `state_dict`, without entries that a hook added, such as a loss's class weights."""
        state = copy_weights(self.network)
        changed = [
            n for n, shape in self._shapes.items() if n not in state or state[n].shape != shape
        ]
        require(
            not changed,
            f"A hook such as setup() replaces or reshapes {', '.join(changed[:3])}, so the trained "
            "weights would not fit a new instance. Make those layers in __init__.",
        )
        return {name: state[name] for name in self._shapes}

    @property
    def callbacks(self) -> list[Callback]:
        snapshots = self.snapshot_callback
        ours = [self, snapshots] if snapshots.ks and not self.epochs else [self]
        return [*(self.recipe.parts.callbacks or ()), *ours]

    @property
    def steps(self) -> int:
        is_fast = isinstance(self.module, FastSGDModule)
        return self.module.steps if is_fast else self.module.global_step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._interrupted:
            self.module.steps = self._interrupted["steps"]
            skip_ahead(trainer, self.epochs, self._interrupted["steps"])
            trainer.precision_plugin.load_state_dict(self._interrupted["loss_scale"])

    def _load_start(self) -> None:
        """A hook or a callback may have made layers anew, or loaded another run's weights."""
        if not self.recipe.is_own or (self.recipe.pretrained and not self.resume):
            return
        now, names = self.weights(), dict(self.network.named_parameters()).keys() & self._start
        # Buffers alone may change, as when setup() scales the inputs by this run's examples.
        if self.resume or not all(torch.equal(now[n], self._start[n].cpu()) for n in names):
            self.network.load_state_dict(self._start, strict=False)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._load_start()
        state = self.resume.optimizer_state if self.resume else {}
        if self._interrupted:
            state = self._interrupted["optimizer_state"]
        if state:
            optimizer = trainer.optimizers[0]
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(state)})
        if self._interrupted:
            set_random_state(pl_module.device, self._interrupted["random_states"][self.ranks.rank])
        elif self.resume and self.skipped_batches is not None:
            set_random_state(pl_module.device, self.resume.random_state)
            self._skip_own_schedule(
                trainer, self.skipped_batches // trainer.accumulate_grad_batches
            )

    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: Any, index: int) -> None:
        # The module's first hooks run after ours.
        if not (index or self.epochs or self.recipe.pretrained):
            self._load_start()

    def _skip_own_schedule(self, trainer: Trainer, steps: int) -> None:
        for config in trainer.lr_scheduler_configs:
            is_ours = not self.recipe.own_steps and config.name == SGDModule.SCHEDULE
            if config.interval == "step" and not (is_ours or config.reduce_on_plateau):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # It warns that no step was taken yet.
                    for _ in range(steps):
                        config.scheduler.step()  # type: ignore[call-arg]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        due = self.steps // getattr(trainer, "log_every_n_steps", 1)
        if due > self._logged and (loss := _loss_in(outputs)) is not None:
            self._logged = due
            overall = self.ranks.total(loss * trainer.accumulate_grad_batches) / self.ranks.size
            self._require_finite([overall])
            self._record({"sgd/loss": overall.item()})
        for config in trainer.lr_scheduler_configs:  # A OneCycleLR fails after its last step.
            end = getattr(config.scheduler, "total_steps", None)
            if end is not None and config.scheduler.last_epoch >= end:
                trainer.should_stop = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._require_finite(list(self.network.parameters()))
        self.epochs += 1
        target = self.settings.target_error
        is_last = self.epochs == trainer.max_epochs or trainer.should_stop
        self.status = f"epoch {self.epochs}"
        if target is not None and self._measure_error() <= target:
            trainer.should_stop = True
        # The state of a user's scheduler or module is not stored, so such a run starts again.
        if not (is_last or trainer.should_stop or self.recipe.is_own):
            self.between_epochs()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now, since a callback may just have replaced the weights by their average.
        if self.settings.target_error is None:
            self._measure_error()

    def finished_state(self) -> dict[str, Any]:
        snapshots = {
            k: asdict(snapshot) | {"random_state": self.ranks.gather(snapshot.random_state)}
            for k, snapshot in self.snapshots.items()
        }
        return {
            "weights": self.weights(),
            "epochs": self.epochs,
            "training_error": self.training_error,
            "snapshots": snapshots,
        }

    def unfinished_state(self) -> dict[str, Any]:
        trainer = {
            "steps": self.steps,
            "optimizer_state": self.module.trainer.optimizers[0].state_dict()["state"],
            "loss_scale": self.module.trainer.precision_plugin.state_dict(),
            "random_states": self.ranks.gather(random_state(self.module.device)),
        }
        return self.finished_state() | {"trainer": trainer}

    def restore(self, record: dict[str, Any]) -> None:
        self.network.load_state_dict(record["weights"], strict=False)
        self.epochs, self.training_error = record["epochs"], record["training_error"]
        self._interrupted = record.get("trainer")
        self.snapshots |= {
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
        device, risk = self.module.device, self.recipe.risk
        errors = Totals(1, self.ranks.size > 1).to(device)
        modes = {module: module.training for module in self.network.modules()}
        self.network.eval()
        self.ranks.copy_from_first(list(self.network.buffers()))
        with full_precision(device):
            for batch in self.examples.in_order(part=self.ranks.share(len(self.examples))):
                inputs, labels = batch.to(device)
                errors.update(risk.counted(forward.logits(self.network, inputs), labels).sum())
        self.network.train()
        for module, training in modes.items():
            module.training = training
        self.training_error = int(errors.compute()) / (len(self.examples) * risk.levels)
        self.status += f", training error {self.training_error:.4f}"
        self._record({"sgd/training_error": self.training_error})
        return self.training_error

    def _record(self, metrics: dict[str, float]) -> None:
        for logger in self.module.loggers:
            logger.log_metrics(metrics, self.steps)

    def _require_finite(self, tensors: Sequence[Tensor]) -> None:
        rate = (
            f"{'prior' if self.resume else 'sgd'}.learning_rate from {self.settings.learning_rate}"
        )
        is_own = self.recipe.own_steps or self.recipe.parts.optimizer is not None
        require(
            all(tensor.isfinite().all() for tensor in tensors),
            f"SGD diverged by step {self.steps}: the loss or a weight is not finite. "
            f"Lower {'the rate of your optimizer' if is_own else rate}. {TUNING}",
        )


def _loss_in(outputs: Any) -> Tensor | None:
    """The loss in a `training_step`'s result, as Lightning passes it to a callback."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return loss.detach().float().mean() if isinstance(loss, Tensor) else None
