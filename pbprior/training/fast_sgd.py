"""SGD as `pbprior fit` runs its own recipe: the same steps, with less of Lightning's overhead."""

from typing import Any

import torch
from torch import Tensor

from pbprior.base.tensors import Inputs
from pbprior.compute.graphs import GraphedStep, set_rate
from pbprior.data.orders import Steps
from pbprior.training.sgd import SGDModule


class FastSGDModule(SGDModule):
    """One Lightning step holds many of the optimiser's, which may be replayed as a CUDA graph."""

    steps, mixed = 0, False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.recipe, graphs = self.recipe.to(self.device), self.recipe.cuda_graphs
        self._optimizer = self.recipe.optimizer(self.network, for_graphs=graphs)
        self._take = GraphedStep(self._step, self.device) if graphs else self._step
        trainer: Any = self.trainer
        self._total = self.total_steps()
        if self.recipe.planned_rows is None:  # Lightning counts its own, longer steps.
            self._total = trainer.train_dataloader.steps * trainer.max_epochs
        return self._optimizer

    def training_step(self, steps: Steps, batch_idx: int) -> Tensor:
        peak, schedule = self.recipe.settings.learning_rate, self.recipe.schedule
        for batch in steps.batches:
            rate = peak * schedule(self.steps + self.skipped_batches, self._total)
            set_rate(self._optimizer.param_groups[0], rate)
            loss = self._take(tuple(batch.to(self.device)))
            self.steps += 1
        return loss

    def _step(self, batch: tuple[Inputs, Tensor]) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, self.mixed, cache_enabled=False):
            loss = self.recipe.loss(self.network, *batch)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()
