"""One progress bar for a whole stage."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from pbprior.base.progress import Bar


class StageProgress(Callback):
    """Counts the batches of all epochs, and shows the `status` text of `source`."""

    def __init__(self, title: str, source: Any) -> None:
        self.title, self.source = title, source
        self._bar = Bar()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        each = trainer.num_training_batches
        self._bar.begin(self.title, each * (trainer.max_epochs or 1), each * trainer.current_epoch)
        self._bar.start()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":  # Validation between epochs is not shown.
            self._bar.begin(self.title, sum(trainer.num_val_batches))
            self._bar.start()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        if trainer.state.fn != "fit":
            self.on_train_batch_end(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.on_train_end(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._bar.proceed(1, self.source.status)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A stopping rule may have ended the stage inside its budget.
        task = self._bar.tasks[-1]
        self._bar.update(task.id, total=task.completed, status=self.source.status)
        self._bar.stop()

    def on_exception(self, *_: Any) -> None:
        self._bar.stop()
