"""The LightningModule for SGD. It trains a plain module by a recipe."""

import math
from dataclasses import replace
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from pbprior.compute.graphs import Replayer
from pbprior.compute.inputs import Inputs
from pbprior.data.examples import Batch
from pbprior.data.orders import Steps
from pbprior.networks.preparing import with_dense_gradients
from pbprior.training import parts
from pbprior.training.recipe import Recipe


class SGDModule(LightningModule):
    """Lightning takes each step, unless `take_steps_itself` was called.

    Args:
        network: Trained in place.
        skipped_batches: The batches of the schedule that lie before this run.
    """

    SCHEDULE = "rate"

    def __init__(self, network: nn.Module, recipe: Recipe, skipped_batches: int = 0) -> None:
        super().__init__()
        self.network = with_dense_gradients(network) if recipe.parts.optimizer is None else network
        self.graphs, self.recipe = recipe.cuda_graphs, replace(recipe, cuda_graphs=False)
        self.own_loss = recipe.parts.loss  # So that its weights move to the device.
        self.skipped_batches, self.steps, self.mixed = skipped_batches, 0, False
        self._replayer: Replayer | None = None

    def take_steps_itself(self, bfloat16: bool) -> None:
        """Then one Lightning step holds many of the optimiser's, which saves its overhead."""
        self.automatic_optimization, self.mixed = False, bfloat16
        self.recipe = replace(self.recipe, cuda_graphs=self.graphs)

    def configure_optimizers(self) -> Any:
        recipe, own = self.recipe, self.recipe.parts
        if isinstance(own.optimizer, parts.Rebound):
            optimizer, scheduler = own.optimizer(self.network)
        else:
            trained = [p for p in self.network.parameters() if p.requires_grad]
            optimizer, scheduler = recipe.optimizer(trained), None
        for group in optimizer.param_groups if recipe.rate and own.optimizer else ():
            group["lr"] = recipe.rate
        total, schedule = self._total_steps(), recipe.schedule or (lambda *_: 1.0)
        skipped = self.skipped_batches // self.trainer.accumulate_grad_batches
        if not self.automatic_optimization:
            self._optimizer, peak = optimizer, recipe.settings.learning_rate
            self._rate = lambda step: peak * schedule(step + skipped, total)
            return optimizer
        if own.scheduler is not None:
            scheduler = parts.made_for(own.scheduler, optimizer, total)
        if scheduler is not None:
            return [optimizer], [parts.for_lightning(scheduler)]
        skipped += self.global_step
        cycle = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: schedule(step + skipped, total)
        )
        return [optimizer], [{"scheduler": cycle, "interval": "step", "name": self.SCHEDULE}]

    def _total_steps(self) -> int:
        trainer: Any = self.trainer
        total = trainer.estimated_stepping_batches  # It also makes the loader.
        loader, rows = trainer.train_dataloader, self.recipe.planned_rows
        if self.automatic_optimization and rows is None:
            return total
        batches = loader.steps if rows is None else math.ceil(rows / loader.batch_size)
        return math.ceil(batches / trainer.accumulate_grad_batches) * trainer.max_epochs

    def training_step(self, batch: Batch | Steps, batch_idx: int) -> Tensor:
        if isinstance(batch, Batch):
            loss = self.recipe.loss(self.network, *batch)
            return loss if batch.weight == 1 else loss * batch.weight
        if self.recipe.cuda_graphs and self._replayer is None:
            self._replayer = Replayer(self._step, self.device)
        group, step = self._optimizer.param_groups[0], self._replayer or self._step
        for one in batch.batches:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(self._rate(self.steps))
            else:
                group["lr"] = self._rate(self.steps)
            loss = step(tuple(one.to(self.device)))
            self.steps += 1
        return loss

    def _step(self, batch: tuple[Inputs, Tensor]) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self.mixed, cache_enabled=False):
            loss = self.recipe.loss(self.network, *batch)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()
