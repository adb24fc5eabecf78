"""The start of the full run, on S_k alone. It gives w_k before the model sees a later example."""

from dataclasses import replace
from typing import Any

from lightning import LightningModule, Trainer

from pbprior.base.errors import require
from pbprior.callbacks.snapshot import take_snapshot
from pbprior.training.parts import NEEDS_VALIDATION
from pbprior.training.sgd_run import SGDRun


class LeadInRun(SGDRun):
    """Trains on an `orders.LeadIn`, and leaves its one snapshot in `snapshots[0]`."""

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        self._load_start()
        # These act at the end of an epoch, after w_k. Lightning would fail on a missing metric.
        monitors = [c for c in trainer.callbacks if getattr(c, "monitor", None)]
        trainer.callbacks = [c for c in trainer.callbacks if c not in monitors]
        self._followed = {type(c).__name__: c.monitor for c in monitors}
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and config.interval == "epoch":
                self._followed["A plateau scheduler"], config.frequency = config.monitor, 2
        self._last_batch = trainer.train_dataloader.served - 1
        self._keep(trainer, seen=0)

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if index == self._last_batch:
            self._keep(trainer, trainer.train_dataloader.rows_served)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for part, metric in self._followed.items() if self._last_batch >= 0 else ():
            require(metric in trainer.callback_metrics, NEEDS_VALIDATION.format(part, metric))

    def _keep(self, trainer: Trainer, seen: int) -> None:
        snapshot = take_snapshot(trainer, self.network, seen)
        self.snapshots[0] = replace(snapshot, weights=self.weights())
