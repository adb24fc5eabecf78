"""What --config names: a preset, a file, or a file that an older version wrote."""

from pathlib import Path
from typing import Any

import yaml

from pbprior import conf
from pbprior.errors import require

_FLAGS = ("--config", "-c")
_FIRST_DATA_KEYS = {"split_seed", "limit", "decimal", "encoding", "standardise", "image_size"}


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(conf.__file__).parent.glob("*.yaml"))}


def with_preset_paths(args: list[str]) -> list[str]:
    result: list[str] = []
    for arg in args:
        flag, equals, value = arg.partition("=")
        if equals and flag in _FLAGS:
            result += [flag, *_with_upgrade(config_path(value))]
        elif result and result[-1] in _FLAGS:
            result += _with_upgrade(config_path(arg))
        else:
            result.append(arg)
    return result


def _with_upgrade(path: str) -> list[str]:
    try:
        config = yaml.safe_load(Path(path).read_bytes()) if Path(path).is_file() else None
    except yaml.YAMLError:  # The parser will report it.
        config = None
    return [path] if upgraded(config) == config else [path, "--data.split_order=legacy"]


def upgraded(config: Any) -> Any:
    """Version 0.1 wrote every setting, and had one split order. Its files keep that order."""
    data = config.get("data") if isinstance(config, dict) else None
    if isinstance(data, dict) and data.keys() >= _FIRST_DATA_KEYS and "split_order" not in data:
        return config | {"data": data | {"split_order": "legacy"}}
    return config


def config_path(name: str) -> str:
    known = presets()
    path = known.get(name, Path(name))
    require(
        path.exists() and not path.is_dir(),
        f"--config {name} is neither a file nor a preset. The presets are {', '.join(known)}.",
    )
    return str(path)
