"""Finds the length of a run while it trains, by a held-out part of S_k."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import nn

# A run goes on for half as long again as its best epoch, and for so many epochs beyond that.
_PATIENCE = 3
_FEWEST_STEPS = 120  # The first few scores of a tiny table say little.
_LEAST_GAIN = 0.002


class BestAverage(Callback):
    """Scores a moving average of the weights after each epoch, and ends the run with the best.

    At a constant rate the weights themselves are too noisy to compare.

    Args:
        untrained: The network, which is copied.
        score: Of a network on the held-out examples. Lower is better.
    """

    def __init__(
        self, untrained: nn.Module, score: Callable[[nn.Module], float], steps_per_epoch: int
    ) -> None:
        self.average, self.score = copy.deepcopy(untrained), score
        self.steps_per_epoch = steps_per_epoch
        self.best: dict[str, Any] = {}

    @torch.no_grad()
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch, network = trainer.current_epoch + 1, _network_of(pl_module)
        self.average.to(pl_module.device)
        # About the latest quarter of the run counts.
        for mean, weights in zip(self.average.parameters(), network.parameters(), strict=True):
            mean.lerp_(weights, 4 / (epoch + 3))
        for name, buffer in self.average.named_buffers():
            buffer.copy_(network.get_buffer(name))
        score = self.score(self.average)
        if not self.best or score < (1 - _LEAST_GAIN) * self.best["score"]:
            state = copy.deepcopy(self.average.state_dict())
            self.best = {"score": score, "epoch": epoch, "weights": state}
        has_waited = epoch >= 1.5 * self.best["epoch"] + _PATIENCE
        if has_waited and epoch * self.steps_per_epoch >= _FEWEST_STEPS:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _network_of(pl_module).load_state_dict(self.best["weights"], strict=False)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average.state_dict(), "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average.load_state_dict(state["average"])
        self.best = state["best"]


def _network_of(module: LightningModule) -> nn.Module:
    return module.get_submodule(getattr(module, "certified_submodule", ""))
