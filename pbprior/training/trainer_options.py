"""Which Trainer options are safe. The rest are refused before any work starts."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger

from pbprior.base.errors import PBPriorError, require
from pbprior.settings import TRAINER
from pbprior.training.parts import built

# Every option is passed, since Lightning would fill in a missing one from PL_TRAINER_* variables.
DEFAULTS = {name: p.default for name, p in inspect.signature(Trainer).parameters.items()} | TRAINER

_DROPS_DATA = "it drops examples, so the priors and n would not be what the certificate says"
_ENDS_EARLY = "it can end the first epoch early; set the budget with trainer.max_epochs"

# Each of these must keep Lightning's default, or one of the equivalent values listed.
_FIXED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "limit_train_batches": (_DROPS_DATA, (1.0,)),
    "limit_val_batches": (_DROPS_DATA, (1.0,)),
    "limit_test_batches": (_DROPS_DATA, (1.0,)),
    "limit_predict_batches": (_DROPS_DATA, (1.0,)),
    "overfit_batches": (_DROPS_DATA, (0,)),
    "fast_dev_run": (_DROPS_DATA, (0,)),
    "strategy": ("several devices always use DDP, which keeps the order of S", ("ddp",)),
    "reload_dataloaders_every_n_epochs": ("one loader keeps the ranks in one order", ()),
    "sync_batchnorm": ("it replaces the network's layers", ()),
    "max_steps": (_ENDS_EARLY, ()),
    "max_time": (_ENDS_EARLY, ()),
    "plugins": ("a plugin can change the weights or their precision", ()),
    "barebones": ("it switches off the logs of the run folder", ()),
    "model_registry": ("the run folder already stores the weights", ()),
    "default_root_dir": ("everything is written under --run_dir", ()),
}
_PRECISIONS = (None, 32, "32", "32-true", 16, "16", "16-mixed", "bf16", "bf16-mixed")


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` over the defaults, or one error that lists every option that must go."""
    unknown = [f"trainer.{name}" for name in options if name not in DEFAULTS]
    require(not unknown, f"There is no setting {', '.join(unknown)}. See docs/settings.md.")
    blank_is_default = {n: v for n, v in options.items() if v is not None or n == "max_epochs"}
    options = DEFAULTS | blank_is_default
    if faults := _faults(options):
        raise PBPriorError("\n".join(faults))
    if options["devices"] == "auto":  # Lightning would take every GPU.
        options["devices"] = 1
    options["callbacks"] = _listed(options.get("callbacks"), Callback, "callbacks")
    for callback in options["callbacks"]:
        _require_no_past(callback)
    if options.get("logger") is not False:
        options["logger"] = _listed(options.get("logger"), Logger, "logger")
    return options


def _faults(options: dict[str, Any]) -> list[str]:
    faults = []

    def refuse(name: str, reason: str, remedy: str = "Leave it out") -> None:
        faults.append(f"trainer.{name} = {options[name]} is refused: {reason}. {remedy}.")

    for name, (reason, equivalents) in _FIXED.items():
        allowed = (DEFAULTS[name], *equivalents)
        # By type too: to Lightning, 1 is one batch and 1.0 is all of them.
        if not any(_same(options[name], value) for value in allowed):
            refuse(name, reason)
    if options.get("precision") not in _PRECISIONS:
        refuse("precision", "weights must stay float32", "Use 32-true, bf16-mixed or 16-mixed")
    if options["max_epochs"] is None or options["max_epochs"] < 1:
        refuse("max_epochs", "SGD needs a budget of whole epochs", "Give at least 1")
    for name in ("log_every_n_steps", "accumulate_grad_batches", "num_nodes"):
        if options[name] < 1:
            refuse(name, "it is a count", "Give at least 1")
    return faults


def _require_no_past(callback: Callback) -> None:
    name = type(callback).__name__
    require(
        all(base.__name__ != "OnExceptionCheckpoint" for base in type(callback).__mro__),
        f"With {name}, Lightning starts each stage from the last checkpoint, which may have seen "
        "the bound set. Leave it out. To go on after a failure, give run_dir and resume=True.",
    )
    # A Trainer gives these two attributes to each callback that it runs.
    require(
        not {"log", "log_dict"} < vars(callback).keys(),
        f"The callback {name} has already run in a Trainer, so its state may have seen the bound "
        "set. Give a new one.",
    )


def _listed(given: Any, kind: type, name: str) -> list[Any]:
    listed = given if isinstance(given, list | tuple) else [given]
    found = [built(x, name) if isinstance(x, str | Mapping) else x for x in listed]
    found = [x for x in found if not isinstance(x, bool | None)]
    for each in found:
        require(
            any(base.__name__ == kind.__name__ for base in type(each).__mro__),
            f"trainer.{name} has a {type(each).__name__}. Give a Lightning {kind.__name__}.",
        )
    return found


def require_whole_validation(trainer: Any, stage: str) -> None:
    """Refuses Trainer settings under which a posterior's validation would give a false bound."""
    for name, is_set in {
        "fast_dev_run": trainer.fast_dev_run,
        "overfit_batches": trainer.overfit_batches,
        "limit_val_batches": stage == "validate" and not _same(trainer.limit_val_batches, 1.0),
    }.items():
        require(not is_set, f"trainer.{name} is refused: {_DROPS_DATA}. Leave it out.")
    require(
        trainer.precision in _PRECISIONS,
        f"trainer.precision = {trainer.precision} is refused: weights must stay float32. Use "
        "32-true, bf16-mixed or 16-mixed.",
    )


def are_plain(options: Mapping[str, Any]) -> bool:
    """Can one Lightning step hold several optimiser steps under these options?"""
    return (
        not any(options.get(name) for name in ("gradient_clip_val", "min_steps"))
        and options.get("accumulate_grad_batches", 1) == 1
        and not str(options["precision"]).startswith("16")
        and options["log_every_n_steps"] > 1
    )


def _same(value: Any, allowed: Any) -> bool:
    return type(value) is type(allowed) and value == allowed


def precision_for(device: torch.device, wanted: Any) -> Any:
    """A CPU without bfloat16 instructions emulates them, which is far slower than float32."""
    if device.type != "cpu" or wanted in (None, 32, "32", "32-true"):
        return wanted
    if getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)():
        return "bf16-mixed"
    warnings.warn("This CPU has no fast half precision, so SGD runs in float32.", stacklevel=1)
    return "32-true"
