"""The parts of a recipe that a user brings: a loss, an optimiser, a scheduler and a transform."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from pbprior.base.plugins import imported
from pbprior.errors import PBPriorError, require
from pbprior.settings.sections import SGDSettings

_FOR_EACH_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


@dataclass(frozen=True)
class Parts:
    """None stands for our own. `optimizer` takes parameters, and `scheduler` an optimiser."""

    loss: Any = None
    optimizer: Any = None
    scheduler: Any = None
    transform: Any = None

    @classmethod
    def of(cls, settings: SGDSettings) -> "Parts":
        optimizer: Any = None if settings.optimizer in ("sgd", "adamw") else settings.optimizer
        optimizer = _factory(optimizer, "optimizer")
        named = getattr(optimizer, "func", optimizer)
        if isinstance(named, type) and "lr" not in getattr(optimizer, "keywords", {}):
            optimizer = partial(optimizer, lr=settings.learning_rate)
        scheduler = _factory(settings.scheduler, "scheduler")
        return cls(
            _built(settings.loss, "loss"),
            optimizer,
            scheduler,
            _built(settings.transform, "transform"),
        )

    def __bool__(self) -> bool:
        return any(part is not None for part in vars(self).values())


def _factory(given: Any, name: str) -> Any:
    if isinstance(given, str | Mapping):
        spec: Any = {"class_path": given} if isinstance(given, str) else given
        arguments = {
            key: _argument(key, v, name) for key, v in (spec.get("init_args") or {}).items()
        }
        given = partial(imported(str(spec.get("class_path"))), **arguments)
    require(
        given is None or callable(given),
        f"The {name} is a {type(given).__name__}. Give a class, a function or an import path.",
    )
    return given


def _built(given: Any, name: str) -> Any:
    if isinstance(given, list):
        from torchvision.transforms import v2

        return v2.Compose([_built(part, name) for part in given])
    made = _factory(given, name)
    try:
        return made() if isinstance(getattr(made, "func", made), type) else made
    except (TypeError, ValueError) as error:
        raise PBPriorError(f"The {name} cannot be built: {error}. Check its init_args.") from error


def _argument(key: str, value: Any, name: str) -> Any:
    if key in ("weight", "pos_weight") and value is not None:
        return torch.tensor(value, dtype=torch.float32)
    if isinstance(value, list):
        return [_argument("", item, name) for item in value]
    return _built(value, name) if isinstance(value, Mapping) and "class_path" in value else value


class Rebound:
    """An optimiser that was made for the user's own instance, and perhaps its scheduler."""

    def __init__(self, model: Any, optimizer: Optimizer, scheduler: Any) -> None:
        self._parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        require(
            held <= set(map(id, self._parameters)),
            "The optimizer holds parameters that are not this model's. Give its class, or a "
            "function from parameters to an optimizer.",
        )
        require(
            not any(float(state.get("step", 1)) for state in optimizer.state.values()),
            "The optimizer has already taken steps, so it may have seen the bound set. Give a new "
            "one, with a new model.",
        )
        self._made = optimizer, scheduler

    def __call__(self, network: nn.Module) -> tuple[Optimizer, Any]:
        places = dict(zip(map(id, self._parameters), network.parameters(), strict=True))
        return copy.deepcopy(self._made, places)

    def __deepcopy__(self, memo: dict) -> "Rebound":
        return self


def made_for(factory: Callable[..., Any], optimizer: Optimizer, steps: int) -> Any:
    """A scheduler that takes `total_steps` is told this run's, and counts in steps."""
    wanted = inspect.signature(factory).parameters.get("total_steps")
    given = getattr(factory, "keywords", {}).keys() & {"total_steps", "epochs"}
    if wanted is None or given:
        return factory(optimizer)
    return {"scheduler": factory(optimizer, total_steps=steps), "interval": "step"}


def for_lightning(scheduler: Any) -> dict[str, Any]:
    """Other schedulers count in epochs, unless they come in Lightning's dict with an interval."""
    interval = "step" if isinstance(scheduler, _FOR_EACH_STEP) else "epoch"
    config = (
        dict(scheduler)
        if isinstance(scheduler, Mapping)
        else {"scheduler": scheduler, "interval": interval}
    )
    require(not isinstance(config.get("scheduler"), lr_scheduler.ReduceLROnPlateau), PLATEAU)
    return config


PLATEAU = (
    "A plateau scheduler follows a validation metric, through which the bound set could reach the "
    "prior, so no validation runs. Use a fixed schedule, or in a LightningModule, monitor a metric "
    "that training_step logs."
)
