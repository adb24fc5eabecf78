"""The first few steps of a user's recipe, to see what they depend on."""

import warnings
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from pbprior.callbacks.snapshot import copy_weights
from pbprior.checks.probing import close
from pbprior.data.examples import Subset
from pbprior.data.module import SplitDataModule
from pbprior.errors import PBPriorError, require
from pbprior.training.parts import PLATEAU
from pbprior.training.recipe import Recipe
from pbprior.training.sgd_run import SGDRun, loss_in
from pbprior.training.trainer_options import require_observers
from pbprior.training.trainers import Trainers

Outcome = list[Tensor]
"""Each step's loss, and the weights after the last."""

KEEPS_STATE = (
    "The same steps of your recipe gave two different results. If it keeps state from one run to "
    "the next, the bound set leaks into the prior. Keep state and generators in an object, which "
    "is copied for each run, and not in a closure or a global. The global generators of torch, "
    "NumPy and Python are seeded."
)


class _Trial(SGDRun):
    batches_left: int

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.recipe.own_steps:
            require_observers(pl_module.configure_callbacks(), "configure_callbacks")
            for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
                if getattr(type(pl_module), hook) is not getattr(LightningModule, hook):
                    warnings.warn(
                        f"Only training runs your {hook}. If it prepares inputs, move that into "
                        "forward.",
                        stacklevel=1,
                    )
        self.losses: Outcome = []

    def on_train_batch_end(
        self, trainer: Trainer, _: LightningModule, outputs: Any, *__: Any
    ) -> None:
        if (loss := loss_in(outputs)) is not None:
            self.losses.append(loss.cpu())
        self.outcome = [*self.losses, *copy_weights(self.network).values()]
        # Not by limit_train_batches, which would shorten the user's schedule.
        self.batches_left -= 1
        trainer.should_stop |= self.batches_left == 0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = True
        self.plateaus = [c for c in trainer.lr_scheduler_configs if c.reduce_on_plateau]
        for config in self.plateaus:
            config.frequency = 2  # So that Lightning leaves a missing metric to us.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require(all(c.monitor in trainer.callback_metrics for c in self.plateaus), PLATEAU)


def trial(
    network: nn.Module, recipe: Recipe, data: SplitDataModule, trainers: Trainers, rows: int
) -> Outcome:
    """Up to three steps, on the first `rows` examples. Nothing is logged or kept."""
    run = _Trial(network, recipe, Subset(data.examples, torch.arange(0)), ranks=trainers.ranks)
    run.batches_left = max(1, min(3, rows // data.batch_size))
    limits = {
        "min_epochs": None,
        "min_steps": None,
    }
    try:
        trainers.fit_run(None, run, data, seed=0, **limits)
    except PBPriorError:
        raise
    except Exception as error:  # The user's own code, so anything can be raised.
        remedy = ", or set sgd.own_steps to false for our recipe" if recipe.own_steps else ""
        raise PBPriorError(
            f"Your recipe fails in its first steps ({error!r}). Mend it{remedy}."
        ) from error
    return run.outcome


def same(first: Outcome, second: Outcome, tolerance: float = 0.0) -> bool:
    return len(first) == len(second) and all(
        close(a, b, tolerance) for a, b in zip(first, second, strict=True)
    )


def require_repeated(first: Outcome, second: Outcome, device: torch.device) -> None:
    """A GPU rounds differently each time, and Adam magnifies that in weights, but not in losses."""
    if device.type != "cpu":
        first, second = ([t for t in outcome if t.dim() == 0] for outcome in (first, second))
    require(same(first, second, 0.0 if device.type == "cpu" else 1e-2), KEEPS_STATE)
