"""How a network is trained. The full run, the continued priors and the audit all follow it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pbprior.compute import forward
from pbprior.data.augment import augment
from pbprior.data.examples import Batch
from pbprior.errors import require
from pbprior.settings.sections import PriorSettings, SGDSettings

_WARM_UP = 0.15


@dataclass(frozen=True)
class Recipe:
    """The loss, the optimiser, the schedule and the augmentation. It sees one batch at a time."""

    settings: SGDSettings
    class_weights: Tensor | None = None

    @classmethod
    def of(cls, settings: SGDSettings, labels: Tensor) -> "Recipe":
        """`labels` are those that every prior may see."""
        if settings.class_weight is None:
            return cls(settings)
        require(
            len(labels) > 0,
            "sgd.class_weight counts the classes in the smallest S_k, which is empty. Drop k = 0.",
        )
        counts = labels.bincount().clamp(min=1)
        return cls(settings, len(labels) / (len(counts) * counts))

    def loss(self, network: nn.Module, batch: Batch) -> Tensor:
        logits = forward.logits(network, augment(batch.inputs, self.settings.augment))
        smoothing = self.settings.label_smoothing
        if self.class_weights is None:
            return functional.cross_entropy(logits, batch.labels, label_smoothing=smoothing)
        # A class that S_k lacks is weighted like its rarest.
        known, losses = (
            self.class_weights.to(logits.device),
            functional.cross_entropy(
                logits, batch.labels, label_smoothing=smoothing, reduction="none"
            ),
        )
        weights = torch.cat([known, known.max().expand(logits.size(1))])
        return (weights[batch.labels] * losses).mean()

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        settings = self.settings
        rate, momentum, decay = settings.learning_rate, settings.momentum, settings.weight_decay
        if settings.optimizer == "adamw":
            return torch.optim.AdamW(parameters, rate, betas=(momentum, 0.999), weight_decay=decay)
        nesterov = settings.nesterov and momentum > 0
        return torch.optim.SGD(parameters, rate, momentum, weight_decay=decay, nesterov=nesterov)

    @property
    def schedule(self) -> Callable[[int, float], float] | None:
        """From a step and the number of steps to the rate, as a fraction of its peak."""
        return {"constant": None, "one-cycle": one_cycle}[self.settings.schedule]

    def continuing(self, prior: PriorSettings) -> "Recipe":
        """For a run on S_k, which has its own stopping rule, and may have its own rate."""
        settings = replace(
            self.settings,
            target_error=prior.target_error,
            learning_rate=prior.learning_rate or self.settings.learning_rate,
            schedule=prior.schedule or self.settings.schedule,
        )
        return replace(self, settings=settings)


def one_cycle(step: int, total: float) -> float:
    rising = (step + 1) / (_WARM_UP * total)
    falling = (total - step) / ((1 - _WARM_UP) * total)
    return max(0.0, min(rising, falling, 1.0))
