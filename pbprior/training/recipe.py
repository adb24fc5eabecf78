"""How a network is trained. The full run, the continued priors and the audit all follow it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional

from pbprior.compute import forward
from pbprior.compute.inputs import Inputs
from pbprior.data.augment import augment
from pbprior.data.examples import Batch, Form
from pbprior.data.transforms import Transform
from pbprior.errors import require
from pbprior.settings.sections import PriorSettings, SGDSettings
from pbprior.training.parts import Parts

_WARM_UP = 0.15


@dataclass(frozen=True)
class OwnLoop:
    """The LightningModule of a user's own Trainer as it began, and the network's name in it."""

    module: LightningModule | None
    name: str


@dataclass(frozen=True)
class Recipe:
    """The loss, the optimiser, the schedule and the augmentation. It sees one batch at a time.

    Attributes:
        own_steps: A LightningModule of the user's takes the place of all but the augmentation.
        rate: Replaces the rate of the user's optimiser, in a continued run.
        planned_rows: Sets the length of the schedule, where the true number of rows must not.
    """

    settings: SGDSettings
    class_weights: Tensor | None = None
    parts: Parts = field(default_factory=Parts)
    form: Form = field(default_factory=Form)
    own_steps: bool = False
    own_loop: OwnLoop | None = None
    rate: float | None = None
    planned_rows: int | None = None
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        parts, weighted = self.parts, self.settings.class_weight is not None
        replaced = (
            parts.loss,
            parts.optimizer,
            parts.scheduler,
            self.rate,
            self.settings.class_weight,
        )
        require(
            not self.own_steps or all(part is None for part in replaced),
            "This LightningModule trains by its own training_step and configure_optimizers, so a "
            "loss, an optimizer, a scheduler, sgd.class_weight or prior.learning_rate would go "
            "unused. Leave them out, or set sgd.own_steps to false.",
        )
        require(
            parts.loss is None or not weighted,
            "sgd.class_weight would go unused beside your own loss. Give the weights to that loss.",
        )

    @property
    def is_own(self) -> bool:
        """It runs code of the user's."""
        return self.own_steps or bool(self.parts)

    def fresh(self) -> "Recipe":
        """For one run, so that no state passes from the full run to a prior's."""
        return replace(self, parts=copy.deepcopy(self.parts))

    @cached_property
    def _transform(self) -> Transform | None:
        return None if self.parts.transform is None else Transform(self.parts.transform)

    def augmented(self, inputs: Inputs, labels: Tensor) -> tuple[Inputs, Tensor]:
        inputs = augment(inputs, self.settings.augment)
        return self._transform(inputs, labels) if self._transform else (inputs, labels)

    def present(self, batch: Batch) -> Any:
        """As the user's own `training_step` is used to it."""
        inputs, labels = self.augmented(batch.inputs, batch.labels)
        if self.own_loop:
            return replace(batch, inputs=inputs, labels=labels)
        return self.form.batch(inputs, labels if labels.dim() > 1 else self.form.given(labels))

    def loss(self, network: nn.Module, inputs: Inputs, labels: Tensor) -> Tensor:
        inputs, labels = self.augmented(inputs, labels)
        if self.parts.loss is not None:
            return self._own_loss(forward.scores_in(forward.output(network, inputs)), labels)
        logits, smoothing = forward.logits(network, inputs), self.settings.label_smoothing
        if self.class_weights is None:
            return functional.cross_entropy(logits, labels, label_smoothing=smoothing)
        losses = functional.cross_entropy(
            logits, labels, label_smoothing=smoothing, reduction="none"
        )
        # A class that S_k lacks is weighted like its rarest.
        known = self.class_weights.to(logits.device)
        weights = torch.cat([known, known.max().expand(logits.size(1))])
        each = weights[labels] if labels.dim() == 1 else labels @ weights[: labels.size(1)]
        return (each * losses).mean()

    def _own_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        if scores.numel() == len(labels) and labels.dim() == 1:  # One output, as for BCE.
            labels = labels.to(scores.dtype).view(scores.shape)
        elif labels.dim() == 1 and self.form.given(labels).shape == scores.shape:  # One-hot.
            labels = self.form.given(labels).float()
        return self.parts.loss(scores, labels).mean()

    def optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if self.parts.optimizer is not None:
            return self.parts.optimizer(parameters)
        settings = self.settings
        rate: Any = settings.learning_rate
        options: dict[str, Any] = {"weight_decay": settings.weight_decay}
        if self.cuda_graphs:  # A graph would freeze a Python number.
            rate, options["fused"] = parameters[0].new_tensor(rate), True
        if settings.optimizer == "adamw":
            options["capturable"] = self.cuda_graphs and parameters[0].is_cuda
            return torch.optim.AdamW(parameters, rate, (settings.momentum, 0.999), **options)
        nesterov = settings.nesterov and settings.momentum > 0
        return torch.optim.SGD(parameters, rate, settings.momentum, nesterov=nesterov, **options)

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
        return replace(self, settings=settings, rate=prior.learning_rate, planned_rows=None)


def has_own_steps(network: nn.Module) -> bool:
    base = _lightning_base(network)
    return base is not None and all(
        getattr(type(network), name) is not getattr(base, name)
        for name in ("training_step", "configure_optimizers")
    )


def _lightning_base(network: nn.Module) -> type | None:
    """The packages lightning and pytorch_lightning each have their own class."""
    return next((c for c in type(network).__mro__[::-1] if c.__name__ == "LightningModule"), None)


def as_lightning_module(network: nn.Module) -> nn.Module:
    """In place. Our Trainer's base class goes between the user's and pytorch_lightning's."""
    if not isinstance(network, LightningModule) and (base := _lightning_base(network)):
        bridge = type("Bridge", (LightningModule, base), {})
        network.__class__ = type(type(network).__name__, (type(network), bridge), {})
    return network


def balanced_weights(labels: Tensor) -> Tensor:
    """`labels` are those that every prior may see."""
    require(
        len(labels) > 0,
        "sgd.class_weight counts the classes in the smallest S_k, which is empty. Drop k = 0.",
    )
    counts = labels.bincount().clamp(min=1)
    return len(labels) / (len(counts) * counts)


def one_cycle(step: int, total: float) -> float:
    rising = (step + 1) / (_WARM_UP * total)
    falling = (total - step) / ((1 - _WARM_UP) * total)
    return max(0.0, min(rising, falling, 1.0))
