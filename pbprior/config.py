"""A run's whole configuration. The command line and Python both end in `Config.of`."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, reduce
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Trainer
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ConfigDict, TypeAdapter, ValidationError

from pbprior.base.errors import PBPriorError, require
from pbprior.base.plugins import name_of
from pbprior.presets import HEADINGS, is_complete, presets, read_config
from pbprior.settings import PLUGINS, DataSettings, Settings

TRAINER_DEFAULTS: dict[str, Any] = {"max_epochs": 100, "devices": 1, "log_every_n_steps": 25}
NETWORK = {"class_path": "pbprior.networks.FullyConnected"}
_TRAINER = {n: p.default for n, p in inspect.signature(Trainer).parameters.items()}


@dataclass
class Config:
    """`network` has class_path and init_args, and `trainer` every argument of a Trainer."""

    settings: Settings
    data: DataSettings
    network: dict[str, Any]
    trainer: dict[str, Any]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Config":
        """From nested dicts with the keys of the command line, over its defaults."""
        rest = {name: value for name, value in values.items() if name not in ("run_dir", "resume")}
        data = _typed(DataSettings, rest.pop("data", {}), "data.")
        network = NETWORK | _typed(dict, rest.pop("network", {}), "network")
        if "." not in str(network["class_path"]):
            network["class_path"] = f"pbprior.networks.{network['class_path']}"
        trainer = _typed(dict, rest.pop("trainer", {}), "trainer")
        unknown = [f"trainer.{name}" for name in trainer if name not in _TRAINER]
        unknown += ["seed"] * ("seed" in rest)
        require(not unknown, f"There is no setting {', '.join(unknown)}. See docs/settings.md.")
        settings = _settings({"seed": rest.pop("seed_everything", 0)} | rest)
        return cls(settings, data, network, _TRAINER | TRAINER_DEFAULTS | trainer)

    def as_dict(self) -> dict[str, Any]:
        """As config.yaml stores it."""
        others = {"data": asdict(self.data), "network": self.network, "trainer": self.trainer}
        return named(self.settings.as_config() | others)


def named(value: Any) -> Any:
    """Plain values, in which an object is recorded by its class."""
    if isinstance(value, Mapping):
        return {key: named(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(named, value))
    return value if isinstance(value, str | float | int | None) else f"<python> {name_of(value)}"


def _settings(values: dict[str, Any]) -> Settings:
    """Validates the settings, apart from plug-ins, which are checked where they are used."""
    objects = []
    for section, key in PLUGINS:
        if isinstance(values.get(section), dict) and values[section].get(key) is not None:
            values[section] = dict(values[section])
            objects.append((section, {key: values[section].pop(key)}))
    settings = _typed(Settings, values, "")
    for section, change in objects:
        setattr(settings, section, replace(getattr(settings, section), **change))
    return settings


def _typed(kind: Any, values: Any, prefix: str) -> Any:
    try:
        return _adapter(kind).validate_python([values])[0]
    except ValidationError as error:
        fault = error.errors()[0]
    if fault["type"] == "value_error":  # From a section's own checks.
        raise fault["ctx"]["error"]
    # After the keys, pydantic lists a place in a list, or the member of a union.
    keys = [key for key in map(str, fault["loc"][1:]) if key.isidentifier()]
    name = prefix + ".".join(key for key in keys if key not in ("int", "float", "str"))
    if fault["type"] == "unexpected_keyword_argument":
        raise PBPriorError(f"There is no setting {name}. See docs/settings.md.")
    require(fault["input"] is not None, f"{name} has no value. Give one, or leave the key out.")
    raise PBPriorError(f"{name} is {fault['input']!r}. {fault['msg']}.")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Validates a list of `kind`, since pydantic takes no options for a bare dataclass."""
    return TypeAdapter(list[kind], config=ConfigDict(extra="forbid", coerce_numbers_to_str=True))


Given = str | Path | Mapping[str, Any] | None
Values = dict[str, Any]


def merged(
    config: Given,
    arguments: Values,
    defaults: Sequence[Given] = ("general",),
    adapt: Callable[[Values], Values] = lambda file: file,
) -> Values:
    """`arguments` over `config` over `defaults`. An argument that is None is left out.

    A preset's name, or a complete file, stands alone as it does after --config: it replaces the
    default preset. `adapt` fits each file to the caller's own data and network.
    """
    is_file = isinstance(config, str | Path)
    require(
        is_file or isinstance(config, Mapping | None),
        f"config is a {type(config).__name__}. Give nested dicts, a file or a preset's name.",
    )
    if is_file and (str(config) in presets() or is_complete(read_config(str(config)))):
        defaults = defaults[1:]
    layers = [
        adapt(read_config(str(layer))) if isinstance(layer, str | Path) else _given(layer or {})
        for layer in (*defaults, config)
    ]
    sections = {name: _given(v) for name, v in arguments.items() if isinstance(v, dict)}
    values: Values = reduce(_laid_over, [*layers, _given(arguments | sections)], {})
    try:
        return _resolved(
            values, OmegaConf.to_container(OmegaConf.create(named(values)), resolve=True)
        )
    except OmegaConfBaseException as error:
        raise PBPriorError(f"The settings cannot be used: {error}") from error


def _given(values: Mapping[str, Any]) -> Values:
    return {name: _plain(value) for name, value in values.items() if value is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _laid_over(base: Values, layer: Values) -> Values:
    """Sections are merged. A class_path with its init_args is one value, which is replaced."""
    sections = [name for name in (*HEADINGS, "augment") if name in layer]
    for name in sections:
        require(isinstance(layer[name], dict), f"{name} must hold settings by name.")
    return base | layer | {name: _laid_over(base.get(name, {}), layer[name]) for name in sections}


def _resolved(given: Any, resolved: Any) -> Any:
    """`given` with its objects, and with each ${reference} as it is in `resolved`."""
    if isinstance(given, dict):
        return {key: _resolved(inner, resolved[key]) for key, inner in given.items()}
    if isinstance(given, list):
        return list(map(_resolved, given, resolved))
    return resolved if isinstance(given, str) else given
