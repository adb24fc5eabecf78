"""Who may write to a run folder: one process, with the settings and data that it began with."""

import copy
import errno
import hashlib
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout
from torch import nn

from pbprior.checkpoints import Checkpoints
from pbprior.checks.signature import has_signature, signature
from pbprior.data.module import SplitDataModule
from pbprior.errors import PBPriorError, require
from pbprior.files import CONFIG, PARTIAL
from pbprior.run_folder import RunFolder, serialise

_CHECKPOINTS = "checkpoints"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
# The data and its order are known by their hash, and the progress bar changes no result.
_FREE_TO_CHANGE = ("data.root", "data.source", "data.split_order", "trainer.enable_progress_bar")


@contextmanager
def claimed(
    folder: RunFolder, config: str, inputs: dict[str, str], resume: bool
) -> Iterator[Checkpoints]:
    """Holds the folder. `inputs` are hashes of what the run starts from, by name."""
    ranks = folder.ranks
    settings = _settings(yaml.safe_load(config))
    inputs = inputs | {"the number of ranks": str(ranks.size)}
    identity = hashlib.sha256(json.dumps([settings, inputs], sort_keys=True).encode()).hexdigest()
    require(
        len(set(ranks.gather(identity))) == 1,
        "The ranks differ in their settings, their initial weights or their version of pbprior. "
        "Run the same command on every node.",
    )
    checkpoints = Checkpoints(folder.path / _CHECKPOINTS, identity, ranks)
    with ExitStack() as held:
        ranks.on_first(lambda: _take(folder, config, resume, held))
        _require_same_inputs(folder, inputs)
        yield checkpoints
    checkpoints.discard()


def inputs_of(network: nn.Module, data: SplitDataModule, device: torch.device) -> dict[str, str]:
    state = network.state_dict() | dict(network.named_buffers())
    return {
        "the data": data.sha256,
        "the backbone": (data.loaded.preprocessing.get("backbone") or {}).get("sha256", ""),
        "the initial weights": hashlib.sha256(serialise(state)).hexdigest(),
        "the kind of device": device.type,
        "the version of pbprior": version("pbprior"),
    }


def require_same_code(network: nn.Module, data: SplitDataModule, checkpoints: Checkpoints) -> None:
    network, spec = copy.deepcopy(network), data.input_spec
    require(
        has_signature(
            network, spec, checkpoints.once("code", "", lambda: signature(network, spec))
        ),
        f"{type(network).__name__} no longer computes what it did when this run began. Undo the "
        "change to its code, or start again in a new --run_dir.",
    )


def _take(folder: RunFolder, config: str, resume: bool, held: ExitStack) -> None:
    require_available(folder, resume)
    (folder.path / _CHECKPOINTS).mkdir(parents=True, exist_ok=True)
    try:  # The system lets go of this lock when its process dies, however that happens.
        held.enter_context(FileLock(folder.path / _CHECKPOINTS / "lock", timeout=0))
    except Timeout:
        raise PBPriorError(
            f"Another process is running in {folder.path}. Wait for it, or stop it."
        ) from None
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        message = f"{folder.path} is on a filesystem without locks. Start only one run in it."
        warnings.warn(message, stacklevel=1)
    require(not folder.is_finished, f"The run in {folder.path} has just finished. Look there.")
    if (folder.path / CONFIG).exists():
        require(resume, f"Another run has just taken {folder.path}. Give a new --run_dir.")
        require_same_settings(folder, config)
    else:
        folder.write(CONFIG, config.encode())


def require_available(folder: RunFolder, resume: bool) -> None:
    started = (folder.path / CONFIG).exists()
    if resume and folder.path.is_dir():
        found = {path.name for path in folder.path.iterdir()}
        require(
            started or found <= {_CHECKPOINTS, CONFIG + PARTIAL},
            f"{folder.path} has no {CONFIG}, so it is not a run. Give another --run_dir.",
        )
    else:
        unfinished = started and not folder.is_finished
        folder.require_unused("--run_dir, or add --resume" if unfinished else "--run_dir")


def changed_settings(folder: RunFolder, config: str) -> list[str]:
    then, now = _settings(folder.config()), _settings(yaml.safe_load(config))
    return [
        f"{key} was {then.get(key)} and is now {now.get(key)}"
        for key in then | now
        if then.get(key) != now.get(key)
    ]


def require_same_settings(folder: RunFolder, config: str) -> None:
    changes = changed_settings(folder, config)
    require(
        not changes,
        f"{folder.path} cannot be resumed with other settings: {'; '.join(changes)}. "
        f"Use --config {folder.path / CONFIG}, or start again in a new --run_dir.",
    )


def _require_same_inputs(folder: RunFolder, inputs: dict[str, str]) -> None:
    start = Checkpoints(folder.path / _CHECKPOINTS, ranks=folder.ranks)
    stored = start.once("start", "", lambda: inputs)
    changed = [name for name in inputs if stored.get(name) != inputs[name]]
    require(
        not changed,
        f"{folder.path} cannot be resumed, because of a change in {' and '.join(changed)}. "
        "Undo that, or start again in a new --run_dir.",
    )


def _settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat |= _settings(value, f"{prefix}{name}.")
        elif f"{prefix}{name}" not in _FREE_TO_CHANGE:
            flat[f"{prefix}{name}"] = value
    return flat
