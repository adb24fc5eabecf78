"""What --config names: a preset, a file, or a file that an older version wrote."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pbprior import conf
from pbprior.base.errors import PBPriorError, require
from pbprior.settings import SECTIONS

_FIRST_DATA_KEYS = {"split_seed", "limit", "decimal", "encoding", "standardise", "image_size"}
# YAML would read the column No as false, and 2020 as a number.
TEXT_SETTINGS = ("data.label", "data.group", "data.sheet", "data.time", "target.positive")
TEXT_LISTS = ("data.ignore", "data.categorical")
HEADINGS = (*SECTIONS, "data", "trainer")
EARLIER_DEFAULTS = "mnist:60000"
"""The `tuning` of the defaults and of `paper` before format 4."""


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(conf.__file__).parent.glob("*.yaml"))}


def read_config(name: str) -> dict[str, Any]:
    known = presets()
    path = known.get(name, Path(name).expanduser())
    require(
        path.exists() and not path.is_dir(),
        f"--config {name} is neither a file nor a preset. The presets are {', '.join(known)}.",
    )
    content = path.read_bytes()
    try:
        written = yaml.load(content, yaml.BaseLoader) or {}  # Every value is text.
        require(isinstance(written, dict), f"{name} must hold settings by name.")
        config: Any = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise PBPriorError(f"Cannot read the settings in {name}: {error}") from error
    for section, key in (setting.split(".") for setting in (*TEXT_SETTINGS, *TEXT_LISTS)):
        if isinstance(config.get(section), dict) and config[section].get(key) is not None:
            config[section][key] = written[section][key]
    if config.get("by") is not None:
        config["by"] = written["by"]
    # A heading with nothing under it.
    config = {
        key: v for key, v in config.items() if v is not None or key not in (*HEADINGS, "network")
    }
    if isinstance(size := config.get("family_size"), str) and (family := families().get(size)):
        config["family_size"] = size_of(family["ranges"])
    return upgraded(config)


def families() -> dict[str, Any]:
    return yaml.safe_load(Path(conf.__file__).with_name("families.yml").read_bytes())


def size_of(ranges: Mapping[str, Any]) -> int:
    """The number of combinations, rounded up to a power of two."""
    counts = (
        len(r) if isinstance(r, list) else round((r["to"] - r["from"]) / r["step"]) + 1
        for r in ranges.values()
    )
    return 1 << (math.prod(counts) - 1).bit_length()


def is_complete(config: Any) -> bool:
    """A run's config.yaml, in any format, and what --print_config writes, list every setting."""
    return {"seed_everything", "monte_carlo"} <= config.keys() and _lists_all_of_data(config)


def _lists_all_of_data(config: Any) -> bool:
    data = config.get("data") if isinstance(config, dict) else None
    return isinstance(data, dict) and data.keys() >= _FIRST_DATA_KEYS


def upgraded(config: Any) -> Any:
    """Files keep format 1's split order, and say how their settings were tuned at the time."""
    if _lists_all_of_data(config):
        config["data"].setdefault("split_order", "legacy")
        # Before format 3 there was no such setting. Only `paper` and the defaults had this prior.
        is_snapshot = isinstance(p := config.get("prior"), dict) and p.get("kind") == "snapshot"
        stated = str(config.get("tuning"))
        if "settings were chosen on all of MNIST" in stated or (
            is_snapshot and "tuning" not in config
        ):
            config["tuning"] = EARLIER_DEFAULTS
    return config
