"""How a network is trained. The full run, the continued priors and the audit all follow it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from pbprior.base.errors import require
from pbprior.base.plugins import is_outside, name_of
from pbprior.base.tensors import Inputs
from pbprior.bounds.risks import ERROR_RISK, Risk
from pbprior.data.augmentation import Transform, augment
from pbprior.data.examples import Batch, Form
from pbprior.data.module import SplitDataModule
from pbprior.networks import Tabular, forward
from pbprior.settings import PriorSettings, Settings, SGDSettings
from pbprior.training.parts import Parts

_WARM_UP = 0.15


@dataclass(frozen=True)
class Recipe:
    """The loss, the optimiser, the schedule and the augmentation. It sees one batch at a time.

    Attributes:
        own_steps: A LightningModule of the user's takes the place of all but the augmentation.
        pretrained: The user's hooks may load weights.
        rate: Replaces the rate of the user's optimiser, in a continued run.
        planned_rows: Sets the length of the schedule, where the true number of rows must not.
        original: The user's own instance of the network, which their parts may refer to.
        seed: The run's, from which the loader seeds the user's transform.
        loader_transforms: The batches come with that transform applied.
        dataset_transforms: The user's Dataset has random transforms of its own.
    """

    settings: SGDSettings
    class_weights: Tensor | None = None
    parts: Parts = field(default_factory=Parts)
    form: Form = field(default_factory=Form)
    own_steps: bool = False
    pretrained: bool = False
    rate: float | None = None
    planned_rows: int | None = None
    original: nn.Module | None = None
    seed: int = 0
    loader_transforms: bool = False
    dataset_transforms: bool = False
    risk: Risk = ERROR_RISK

    @classmethod
    def of(
        cls,
        settings: Settings,
        network: nn.Module,
        data: SplitDataModule,
        ks: Sequence[float],
        callbacks: Sequence[Any] = (),
        original: nn.Module | None = None,
    ) -> "Recipe":
        """Builds the recipe. It reads only those examples that every prior may see."""
        sgd, weights, planned = settings.sgd, None, None
        if sgd.class_weight:
            weights = balanced_weights(data.prior_set(min(ks)).labels)
        if data.loaded.groups is not None:  # The sizes of the bound set's groups are data too.
            require(
                settings.prior.order == "fresh",
                "With groups, a mirrored order depends on the bound set. Give prior.order fresh.",
            )
            first_k = next((k for k in ks if data.prior_size(k)), 0.0)
            planned = max(data.expected_rows(first_k), data.m)
        recipe = cls(
            sgd,
            weights,
            Parts.of(sgd, callbacks),
            data.loaded.form,
            own_steps=sgd.own_steps and has_own_steps(network),
            pretrained=settings.pretrained and not data.reading.backbone,
            planned_rows=planned,
            original=original,
            seed=settings.seed,
            dataset_transforms=data.loaded.train.augmented is not None,
            risk=data.risk,
        )
        recipe.continuing(settings.prior)  # Refuses prior settings that would go unused.
        return recipe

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
        """Does the recipe run any of the user's code?"""
        has_parts = bool(self.parts) or self.dataset_transforms
        return self.own_steps or has_parts or is_outside(self.risk.kind)

    def fresh(self, network: nn.Module) -> "Recipe":
        """A copy for one run on this network, so that no state passes between runs."""
        return replace(self, parts=self.parts.copied_for(network, self.original), original=None)

    def to(self, device: torch.device) -> "Recipe":
        loss, weights = self.parts.loss, self.class_weights
        if isinstance(loss, partial):
            moved = tree_map_only(Tensor, lambda tensor: tensor.to(device), loss.keywords)
            loss = partial(loss, **moved)
        parts = replace(self.parts, loss=loss.to(device) if isinstance(loss, nn.Module) else loss)
        weights = None if weights is None else weights.to(device)
        return replace(self, parts=parts, class_weights=weights)

    @cached_property
    def transform(self) -> Transform | None:
        return None if self.parts.transform is None else Transform(self.parts.transform)

    def augmented(self, inputs: Inputs, labels: Tensor) -> tuple[Inputs, Tensor]:
        if self.transform and not self.loader_transforms:
            inputs, labels = self.transform(inputs, labels)
        return augment(inputs, self.settings.augment), labels

    def present(self, batch: Batch, augments: bool = True) -> Any:
        """The batch in the layout that the user's own steps expect."""
        inputs, labels = self.augmented(*batch) if augments else batch
        return self.form.batch(inputs, labels if labels.dim() > 1 else self.form.given(labels))

    def loss(self, network: nn.Module, inputs: Inputs, labels: Tensor) -> Tensor:
        return self.plain_loss(network, *self.augmented(inputs, labels))

    def plain_loss(self, network: nn.Module, inputs: Inputs, labels: Tensor) -> Tensor:
        """The loss with no augmentation."""
        if self.parts.loss is not None:
            return self._own_loss(forward.scores_in(forward.output(network, inputs)), labels)
        if type(network) is not Tabular:
            return self._loss_of(forward.logits(network, inputs), labels)
        each = network.member_outputs(inputs, regression=self.risk.labels == "number")
        logits = forward.as_logits(each.flatten(0, 1), each.shape[:2].numel(), network)
        return self._loss_of(logits, labels.repeat_interleave(each.size(1), 0)) + network.penalty()

    def _loss_of(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.settings.label_smoothing
        if (own := self.risk.training_loss(logits, labels)) is not None:
            return own
        if self.class_weights is None:
            return functional.cross_entropy(logits, labels, label_smoothing=smoothing)
        losses = functional.cross_entropy(
            logits, labels, label_smoothing=smoothing, reduction="none"
        )
        # A class that S_k lacks is weighted like its rarest.
        known = self.class_weights
        weights = torch.cat([known, known.max().expand(logits.size(1))])
        each = weights[labels] if labels.dim() == 1 else labels @ weights[: labels.size(1)]
        return (each * losses).mean()

    def _own_loss(self, scores: Tensor, labels: Tensor) -> Tensor:
        if self.risk.labels != "class":
            labels = (
                labels.float().view(scores.shape)
                if labels.numel() == scores.numel()
                else labels.float()
            )
        elif scores.numel() == len(labels):  # One output, as for BCE.
            signed = self.form.labels is not None and self.form.labels.tolist() == [-1, 1]
            if labels.dim() == 2:  # After MixUp, the share of the positive class.
                labels = labels[:, -1]
            elif signed and not re.search("BCE|binary_cross", name_of(self.parts.loss)):
                labels = self.form.given(labels)
            labels = labels.to(scores.dtype).view(scores.shape)
        elif labels.dim() == 1 and self.form.given(labels).shape == scores.shape:  # One-hot.
            labels = self.form.given(labels).float()
        return self.parts.loss(scores, labels).mean()

    def optimizer(self, network: nn.Module) -> Optimizer:
        parameters = [p for p in network.parameters() if p.requires_grad]
        if self.parts.optimizer is not None:
            return self._own_optimizer(parameters)
        settings = self.settings
        rate = settings.learning_rate
        options: dict[str, Any] = {"weight_decay": settings.weight_decay}
        if settings.optimizer == "adamw":
            options["fused"] = parameters[0].is_cpu or None
            return torch.optim.AdamW(parameters, rate, (settings.momentum, 0.999), **options)
        nesterov = settings.nesterov and settings.momentum > 0
        return torch.optim.SGD(parameters, rate, settings.momentum, nesterov=nesterov, **options)

    def _own_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        given = self.parts.optimizer
        optimizer = given if isinstance(given, Optimizer) else given(parameters)
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        require(
            not held.isdisjoint(map(id, parameters)),
            "The optimizer holds parameters that are not this model's. Give its class, or a "
            "function from parameters to an optimizer.",
        )
        for group in optimizer.param_groups if self.rate else ():
            group["lr"] = self.rate
        return optimizer

    def schedule(self, step: int, total: float) -> float:
        """The rate, as a fraction of its peak."""
        is_cycle = self.settings.schedule == "one-cycle" and 0 < total < math.inf
        return one_cycle(step, total) if is_cycle else 1.0

    def continuing(self, prior: PriorSettings) -> "Recipe":
        """The recipe for a run on S_k, which has its own stopping rule and perhaps its own rate."""
        settings = replace(
            self.settings,
            target_error=prior.target_error,
            learning_rate=prior.learning_rate or self.settings.learning_rate,
            schedule=prior.schedule or self.settings.schedule,
        )
        return replace(self, settings=settings, rate=prior.learning_rate, planned_rows=None)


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
    """Changes a pytorch_lightning module's class in place, so that lightning accepts it."""
    if not isinstance(network, LightningModule) and (base := _lightning_base(network)):
        bridge = type("Bridge", (LightningModule, base), {})
        network.__class__ = type(type(network).__name__, (type(network), bridge), {})
    return network
