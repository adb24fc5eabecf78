"""The only uses of Lightning's internals. pyproject.toml pins the versions that they work with."""

from typing import Any

from lightning import Trainer


def skip_ahead(trainer: Trainer, epochs: int, steps: int) -> None:
    """Make a new Trainer go on after these epochs. The public way loads a pickled checkpoint."""
    loop: Any = trainer.fit_loop
    loop.epoch_progress.current.processed = loop.epoch_progress.current.completed = epochs
    loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = steps
