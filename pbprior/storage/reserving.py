"""Who may write to a run folder: one process, with the settings and data that it began with."""

import copy
import errno
import hashlib
import inspect
import json
import secrets
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout
from torch import Tensor, nn

from pbprior import networks
from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import CONFIG, PARTIAL, require_unused
from pbprior.config import Config
from pbprior.networks.factory import FROM_DATA, has_signature, signature
from pbprior.networks.tracing import registered
from pbprior.run_folder import RunFolder, serialise
from pbprior.storage.checkpoints import Checkpoints
from pbprior.storage.stages import StoredStages

Stored = Mapping[str, Any]

_RUNS, _CHECKPOINTS = Path("runs"), "checkpoints"
_GIVEN = "trained-weights.sha256"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
# These may change on resuming: a hash checks the data and its order, and the rest change no result.
_FREE_TO_CHANGE = {f"data.{name}" for name in ("root", "source", "split_order", "workers", "cache")}
_FREE_TO_CHANGE |= {"run_dir", "resume", "trainer.enable_progress_bar"}


def default_folder(config: Stored, resume: bool) -> Path:
    """runs/<date and time>, or to resume, the latest run there with these settings."""
    if resume and (earlier := list(_RUNS.glob(f"*/{CONFIG}"))):
        for path in sorted(earlier, key=lambda path: path.stat().st_mtime, reverse=True):
            with suppress(PBPriorError):  # That run has other settings, or is damaged.
                require_same_settings(RunFolder(path.parent), config)
                return path.parent
        raise PBPriorError(f"No run in {_RUNS} has these settings. Name one with --run_dir.")
    stem = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    return _RUNS / (f"{stem}_{secrets.token_hex(2)}" if (_RUNS / stem).exists() else stem)


def require_available(folder: RunFolder, resume: bool) -> None:
    started = (folder.path / CONFIG).exists()
    if resume and folder.path.is_dir():
        found = {path.name for path in folder.path.iterdir()}
        require(
            started or found <= {_CHECKPOINTS, CONFIG + PARTIAL},
            f"{folder.path} has no {CONFIG}, so it is not a run. Give another --run_dir.",
        )
    else:
        can_resume = started and not folder.is_finished
        hint = ", or add --resume (in Python, resume=True)" if can_resume else ""
        require_unused(folder.path, f"--run_dir{hint}")


def require_same_settings(folder: RunFolder, config: Stored) -> None:
    now = _comparable(config)
    # A setting that is newer than the run had its default, unless it only says what to report.
    then = _comparable(
        {key: config[key] for key in ("claims", "headline", "tuning")} | folder.config()
    )
    changes = [
        f"{key} was {then.get(key)} and is now {now.get(key)}"
        for key in then | now
        if then.get(key) != now.get(key)
    ]
    require(
        not changes,
        f"{folder.path} cannot be resumed with other settings: {'; '.join(changes)}. "
        f"Use --config {folder.path / CONFIG}, or start again in a new --run_dir.",
    )


def _comparable(config: Stored) -> dict[str, Any]:
    """Flat settings with all defaults. Building a `Config` could import a stored file's code."""
    flat = flat_settings(Config.of({}).as_dict()) | flat_settings(config)
    flat |= {"ks": set(flat["ks"]), "claims": {"error", *flat["claims"]}}
    del flat["data.standardise"]  # Where it has an effect, it changes the data's hash.
    path = str(flat["network.class_path"])
    name = path.rpartition(".")[2]
    if name in networks.__all__ and path.startswith("pbprior.networks."):
        for key, default in inspect.signature(getattr(networks, name).__init__).parameters.items():
            value = flat.pop(f"network.init_args.{key}", default.default)
            if key not in ("self", *FROM_DATA):
                flat[f"network.init_args.{key}"] = json.loads(json.dumps(value, default=str))
        flat["network.class_path"] = name
    return flat


@contextmanager
def reserved(stages: StoredStages, config: Stored, resume: bool) -> Iterator[Checkpoints]:
    """Holds the run's folder. A resumed run gets back the initial weights that it began with."""
    folder, ranks, inputs = stages.folder, stages.folder.ranks, _inputs(stages)
    described = json.dumps([flat_settings(config), inputs], sort_keys=True)
    identity = hashlib.sha256(described.encode()).hexdigest()
    require(
        len(set(ranks.gather(identity))) == 1,
        "The ranks differ in their settings or their version of pbprior. Run the same command on "
        "every node.",
    )
    checkpoints = Checkpoints(folder.path / _CHECKPOINTS, identity, ranks)
    with ExitStack() as held:
        ranks.on_first(lambda: _take(folder, config, resume, held))
        began = Checkpoints(checkpoints.folder, ranks=ranks).once("start", "", lambda: inputs)
        changed = [name for name in inputs if began.get(name) != inputs[name]]
        require(
            not changed,
            f"{folder.path} cannot be resumed, because of a change in {' and '.join(changed)}. "
            "Undo that, or start again in a new --run_dir.",
        )
        _restore_network(stages, checkpoints)
        if stages.settings.pretrained or stages.own_run:
            folder.write(_GIVEN, inputs["the trained weights"].encode())
        yield checkpoints
    checkpoints.discard()


def _inputs(stages: StoredStages) -> dict[str, str]:
    """What the run starts from, apart from its settings and any fresh weights."""
    return {
        "the data": stages.data.sha256,
        "the backbone": (stages.data.loaded.preprocessing.get("backbone") or {}).get("sha256", ""),
        "the trained weights": _trained_weights(stages),
        "the kind of device": stages.trainers.device.type,
        "the number of ranks": str(stages.trainers.ranks.size),
        "the version of pbprior": version("pbprior"),
    }


def _trained_weights(stages: StoredStages) -> str:
    given = [_plain_tensors(stages.network)] if stages.settings.pretrained else []
    given += [s.weights for s in stages.own_run.snapshots.values()] if stages.own_run else []
    return hashlib.sha256(b"".join(map(serialise, given))).hexdigest()


def _plain_tensors(network: nn.Module) -> dict[str, Tensor]:
    """The tensors that safetensors can hold."""
    return {n: t for n, t in registered(network).items() if not (t.is_complex() or t.is_sparse)}


def require_same_network(stages: StoredStages) -> None:
    """For a finished run, whose checkpoints are gone. Format 1 has no hash of given weights."""
    folder = stages.folder
    try:
        folder.load_sgd(copy.deepcopy(stages.network))
        same = not (folder.path / _GIVEN).exists() or folder.read(
            _GIVEN
        ).decode() == _trained_weights(stages)
    except PBPriorError:
        same = False
    require(same, f"{folder.path} certified another network. Give a new --run_dir.")


@torch.no_grad()
def _restore_network(stages: StoredStages, checkpoints: Checkpoints) -> None:
    network, spec = stages.network, stages.data.input_spec
    tensors = _plain_tensors(network)
    initial, outputs = checkpoints.once(
        "network", "", lambda: [tensors, signature(copy.deepcopy(network), spec)]
    )
    fits = [(n, t.shape) for n, t in initial.items()] == [(n, t.shape) for n, t in tensors.items()]
    for name in tensors if fits else ():
        if not torch.equal(tensors[name], initial[name]):
            tensors[name].copy_(initial[name])
    require(
        fits
        and (
            not stages.folder.ranks.is_first or has_signature(copy.deepcopy(network), spec, outputs)
        ),
        f"{type(network).__name__} no longer computes what it did when this run began. Undo the "
        "change to its code, or start again in a new --run_dir.",
    )


def _take(folder: RunFolder, config: Stored, resume: bool, held: ExitStack) -> None:
    require_available(folder, resume)
    (folder.path / _CHECKPOINTS).mkdir(parents=True, exist_ok=True)
    try:  # The system releases this lock when its process dies, however that happens.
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
        folder.write(CONFIG, yaml.safe_dump(config, sort_keys=False).encode())


def flat_settings(config: Stored, prefix: str = "") -> dict[str, Any]:
    """By dotted key, without those that may change when a run is resumed."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat |= flat_settings(value, f"{prefix}{name}.")
        elif f"{prefix}{name}" not in _FREE_TO_CHANGE:
            flat[f"{prefix}{name}"] = value
    return flat
