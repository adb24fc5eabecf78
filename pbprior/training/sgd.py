"""The LightningModule for SGD, and its faster form for our own recipe."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from pbprior.base.errors import require
from pbprior.base.plugins import is_outside
from pbprior.base.tensors import Inputs
from pbprior.bounds.risks import ERROR_RISK, RiskSettings
from pbprior.data.examples import unpacked
from pbprior.data.orders import Steps
from pbprior.networks import forward
from pbprior.networks.factory import build_stored, spec_for
from pbprior.networks.preparation import with_dense_gradients
from pbprior.presets import merged
from pbprior.settings import RECIPE_PARTS, Settings
from pbprior.training.parts import Parts, scheduled
from pbprior.training.recipe import Recipe


class SGDModule(LightningModule):
    """Trains a network in place, under any Trainer, as `pbprior.certify` would train its copy.

    Args:
        network: Returns class scores, or one logit for two classes, or what `risk` takes.
        loss: This and the other arguments are those of `certify`.
        config: Only its sections `sgd` and `risk` are used. The Trainer sets the budget.
    """

    SCHEDULE = "rate"
    certified_submodule, takes_exact_labels = "network", True

    def __init__(
        self,
        network: nn.Module,
        *,
        loss: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        augment: Any = None,
        risk: Any = None,
        config: str | Path | Mapping[str, Any] | Recipe | None = None,
    ) -> None:
        super().__init__()
        if isinstance(network, Mapping):  # From a checkpoint.
            network = build_stored(network)
        if not isinstance(config, Recipe):
            own = {"loss": loss, "optimizer": optimizer, "scheduler": scheduler}
            given = {
                "sgd": own | {"transform": augment},
                "risk": risk and vars(RiskSettings.of(risk)),
            }
            settings = Settings.of(merged(config, given))
            config = _recipe_of(settings)
            if config.risk.labels == "number":
                setattr(network, forward.ENDING, "Number")
            stored = {"network": spec_for(network), "config": _without_code(settings)}
            self.save_hyperparameters(stored, logger=False)
        self.recipe, self.skipped_batches = config, 0
        self.network = with_dense_gradients(network) if config.parts.optimizer is None else network

    def forward(self, inputs: Inputs) -> Tensor:
        """A row of class scores for each example."""
        return forward.logits(self.network, inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = unpacked(batch)
        loss = self.recipe.loss(self.network, inputs, labels)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(labels))
        weight = getattr(batch, "weight", 1)
        return loss if weight == 1 else loss * weight

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._log_scores("val", *unpacked(batch))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._log_scores("test", *unpacked(batch))

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self(unpacked(batch)[0])

    def configure_optimizers(self) -> Any:
        self.recipe = self.recipe.to(self.device)
        optimizer, own = self.recipe.optimizer(self.network), self.recipe.parts.scheduler
        total, schedule = self.total_steps(), self.recipe.schedule
        if own is not None:
            return [optimizer], [scheduled(own, optimizer, total)]
        skipped = self.skipped_batches // self.trainer.accumulate_grad_batches
        cycle = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: schedule(step + skipped, total)
        )
        return [optimizer], [{"scheduler": cycle, "interval": "step", "name": self.SCHEDULE}]

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if hasattr(scheduler, "step_update"):  # timm's schedulers are told the epoch.
            return scheduler.step(self.current_epoch + 1)
        return scheduler.step() if metric is None else scheduler.step(metric)

    def total_steps(self) -> Any:
        trainer: Any = self.trainer
        total, rows = trainer.estimated_stepping_batches, self.recipe.planned_rows
        if rows is None:
            return total
        batches = math.ceil(rows / trainer.train_dataloader.batch_size)
        return math.ceil(batches / trainer.accumulate_grad_batches) * trainer.max_epochs

    def _log_scores(self, stage: str, inputs: Inputs, labels: Tensor) -> None:
        """Numbers and flags log only their loss, since their risk may need the split."""
        scores = {}
        if self.recipe.risk.labels == "class":
            labels = labels.argmax(1) if labels.numel() > len(labels) else labels.flatten().long()
            error = (ERROR_RISK.predict(self(inputs)) != labels).float().mean()
            scores = {"error": error, "accuracy": 1 - error}
        scores["loss"] = self.recipe.to(self.device).plain_loss(self.network, inputs, labels)
        named = {f"{stage}_{name}": value for name, value in scores.items()}
        self.log_dict(named, batch_size=len(labels), sync_dist=True)


class FastSGDModule(SGDModule):
    """The same steps with less of Lightning's overhead: one of its steps holds many of ours."""

    steps = 0
    mixed = False
    """Whether the loss is computed in bfloat16."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.recipe = self.recipe.to(self.device)
        self._optimizer = self.recipe.optimizer(self.network)
        trainer: Any = self.trainer
        self._total = self.total_steps()
        if self.recipe.planned_rows is None:  # Lightning counts its own, longer steps.
            self._total = trainer.train_dataloader.steps * trainer.max_epochs
        return self._optimizer

    def training_step(self, steps: Steps, batch_idx: int) -> Tensor:
        recipe, optimizer = self.recipe, self._optimizer
        for batch in steps.batches:
            share = recipe.schedule(self.steps + self.skipped_batches, self._total)
            optimizer.param_groups[0]["lr"] = recipe.settings.learning_rate * share
            with torch.autocast(self.device.type, torch.bfloat16, self.mixed):
                loss = recipe.loss(self.network, *batch.to(self.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            self.steps += 1
        return loss.detach()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["steps"] = self.steps

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.steps = checkpoint["steps"]


def _recipe_of(settings: Settings) -> Recipe:
    require(
        settings.sgd.class_weight is None,
        "sgd.class_weight needs the split. Use pbprior.certify, or give a weighted loss.",
    )
    risk = settings.built_risk().with_head()
    return Recipe(settings.sgd, parts=Parts.of(settings.sgd), risk=risk)


def _without_code(settings: Settings) -> dict[str, Any]:
    """A checkpoint names no code, so loading takes the user's own parts as arguments again."""
    config = settings.as_config()
    sgd = {n: v for n, v in config["sgd"].items() if n not in RECIPE_PARTS or v in ("sgd", "adamw")}
    is_ours = not is_outside(settings.built_risk().kind)
    return {"sgd": sgd, "risk": config["risk"]} if is_ours else {"sgd": sgd}
