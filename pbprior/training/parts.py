"""The parts of a recipe that a user brings: loss, optimiser, scheduler, transform and callbacks."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from pbprior.base.errors import PBPriorError, require
from pbprior.base.plugins import imported
from pbprior.callbacks.snapshot import require_unused
from pbprior.networks.tracing import is_untouched
from pbprior.settings import SGDSettings

_FOR_EACH_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_LENGTHS = ("total_steps", "num_training_steps")  # As torch and transformers name it.


@dataclass(frozen=True)
class Parts:
    """None means the built-in part. An optimiser or a scheduler is an instance or a factory."""

    loss: Any = None
    optimizer: Any = None
    scheduler: Any = None
    transform: Any = None
    callbacks: Sequence[Any] | None = None

    @classmethod
    def of(cls, settings: SGDSettings, callbacks: Sequence[Any] = ()) -> "Parts":
        optimizer: Any = None if settings.optimizer in ("sgd", "adamw") else settings.optimizer
        scheduler: Any = settings.scheduler
        if isinstance(optimizer, Optimizer):
            require_unused(optimizer)
        else:
            optimizer = _factory(optimizer, "optimizer")
            named = getattr(optimizer, "func", optimizer)
            if isinstance(named, type) and "lr" not in getattr(optimizer, "keywords", {}):
                optimizer = partial(optimizer, lr=settings.learning_rate)
        if isinstance(scheduler, str) or "class_path" in _as_dict(scheduler):
            scheduler = _factory(scheduler, "scheduler")
        loss, transform = built(settings.loss, "loss"), built(settings.transform, "transform")
        return cls(loss, optimizer, scheduler, transform, list(callbacks) or None)

    def __bool__(self) -> bool:
        return any(part is not None for part in vars(self).values())

    def copied_for(self, network: nn.Module, original: nn.Module | None) -> "Parts":
        """Copies, in which `network` takes the place of the user's `original`."""
        places: dict[int, Any] = {}
        for listed in (nn.Module.parameters, nn.Module.modules) if original is not None else ():
            theirs, ours = list(listed(original)), list(listed(network))  # type: ignore[arg-type]
            places |= zip(map(id, theirs), ours, strict=True) if len(theirs) == len(ours) else ()
        copies = vars(copy.deepcopy(self, made := dict(places)))
        if original is not None:
            with torch._C.DisableTorchFunction():  # This is not the recipe's use of the original.
                _replace_weights([made[key] for key in made.keys() - places], original, network)
        return Parts(**{name: _rebound(part, places) for name, part in copies.items()})


def _replace_weights(held: list[Any], original: nn.Module, network: nn.Module) -> None:
    """A part's copy of the original's weights, as in a moving average, becomes the run's."""
    copies = [x.detach() for x in held if isinstance(x, Tensor) and x.layout == torch.strided]
    for old, new in zip(original.parameters(), network.parameters(), strict=False):
        for tensor in copies:
            is_alike = not nn.parameter.is_lazy(old) and tensor.shape == old.shape == new.shape
            if is_alike and torch.equal(tensor, old.to(tensor)) and not is_untouched(old):
                tensor.copy_(new.detach())


def _rebound(part: Any, places: dict[int, Any]) -> Any:
    """Points a function's closure, defaults and globals at the copies, as `deepcopy` does not."""
    if not isinstance(part, FunctionType):
        return part
    names = part.__globals__
    moved = {n: places[id(names[n])] for n in part.__code__.co_names if id(names.get(n)) in places}
    cells = tuple(
        CellType(places[id(cell.cell_contents)]) if id(cell.cell_contents) in places else cell
        for cell in part.__closure__ or ()
    )
    defaults = tuple(places.get(id(value), value) for value in part.__defaults__ or ())
    new = FunctionType(part.__code__, names | moved if moved else names, None, defaults, cells)
    new.__kwdefaults__ = part.__kwdefaults__
    return new


def _as_dict(given: Any) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) else {}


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


def built(given: Any, name: str) -> Any:
    if isinstance(given, list):
        from torchvision.transforms import v2

        return v2.Compose([built(part, name) for part in given])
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
    return built(value, name) if "class_path" in _as_dict(value) else value


def scheduled(given: Any, optimizer: Optimizer, steps: int) -> dict[str, Any]:
    """Lightning's dict. A scheduler counts in epochs, unless it is known to count in steps."""
    made = _made(given, optimizer, steps) if callable(given) else given
    # The warm-ups of transformers are a LambdaLR over such a partial.
    warms_up = "num_warmup_steps" in getattr(getattr(made, "lr_lambdas", [0])[0], "keywords", ())
    interval = "step" if warms_up or isinstance(made, _FOR_EACH_STEP) else "epoch"
    config = dict(_as_dict(made)) or {"scheduler": made, "interval": interval}
    if isinstance(plateau := config.get("scheduler"), lr_scheduler.ReduceLROnPlateau):
        config.setdefault("monitor", "val_loss" if plateau.mode == "min" else "val_accuracy")
    return config


def _made(factory: Callable[..., Any], optimizer: Optimizer, steps: int) -> Any:
    """Calls the factory. If it takes the run's length, it gets it, and is stepped each batch."""
    wanted = inspect.signature(factory).parameters.keys() & _LENGTHS
    if not wanted or getattr(factory, "keywords", {}).keys() & {*_LENGTHS, "epochs"}:
        return factory(optimizer)
    return {"scheduler": factory(optimizer, **dict.fromkeys(wanted, steps)), "interval": "step"}
