"""From the arguments of `certify` to a job, whose data and network are the caller's own."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch.nn.parameter import is_lazy

from pbprior.base.errors import require
from pbprior.bounds.risks import RiskSettings
from pbprior.callbacks import SnapshotCallback
from pbprior.commands.job import Job, Model, load
from pbprior.config import Config, Given, Values, merged
from pbprior.data.groups import name_of_subgroups
from pbprior.data.module import SplitDataModule
from pbprior.data.readers.arrays import is_frame
from pbprior.data.readers.datasets import loaders_of
from pbprior.settings import IN_MEMORY

_LARGE = 1_000_000
_OF_FILES = ("root", "standardise", "image_size", "backbone", "features", "cache")


def job_for(
    model: Model,
    dataset: Any,
    reading: Values,
    config: Given,
    arguments: Values,
    progress: bool,
    snapshots: SnapshotCallback | None = None,
) -> Job:
    """`reading` has any of label, group, test, collate_fn and by, and `arguments` has settings."""
    batch_size, by = None, reading.pop("by", None)
    risk = arguments.get("risk")
    arguments = arguments | {
        "by": name_of_subgroups(by),
        "risk": risk and vars(RiskSettings.of(risk)),
    }
    if not isinstance(dataset, SplitDataModule):
        dataset, reading["test"], batch_size = loaders_of(dataset, reading.get("test"))
    reading = {name: value for name, value in reading.items() if value is not None}
    defaults: list[Values] = [{"data": {"batch_size": batch_size}}] if batch_size else []
    defaults += [{"ks": snapshots.ks, "prior": {"kind": "snapshot"}}] if snapshots else []
    defaults += [{"pretrained": True}] if snapshots and snapshots.pretrained else []
    if isinstance(dataset, SplitDataModule):
        own = {} if arguments["risk"] else {"risk": dict(vars(dataset.given_risk))}
        defaults.append(own | {"by": dataset.reading.by})

    def configured(preset: str) -> Config:
        values = merged(config, arguments, [preset, *defaults], lambda f: _own(f, model, dataset))
        return Config.of(values | {"data": _data(values.get("data", {}), dataset, reading)})

    chosen = configured(
        "table" if model is None and (is_frame(dataset) or "label" in reading) else "general"
    )
    data = dataset if isinstance(dataset, SplitDataModule) else None
    if data is None and chosen.data.source == IN_MEMORY:
        options = {n: v for n, v in asdict(chosen.data).items() if n not in ("source", "root")}
        options |= {"risk": chosen.settings.risk, "by": chosen.settings.by if by is None else by}
        data = SplitDataModule.from_dataset(dataset, **options | reading)
    else:
        require(
            isinstance(by, str | None) and (data is None or data.reading.by == chosen.settings.by),
            "With a path, by names a column. With a SplitDataModule, give by to the module.",
        )
    job = Job(chosen, model, data, snapshots, {} if progress else {"enable_progress_bar": False})
    if chosen.settings.pretrained and model is not None and snapshots is None:
        load(job.data, job.trainers)
        trained = (p for p in job.build(0).parameters() if p.requires_grad and not is_lazy(p))
        if sum(parameter.numel() for parameter in trained) >= _LARGE:
            job.config = tuned = configured("fine-tune")
            job.settings, job.data.batch_size = tuned.settings, tuned.data.batch_size
            job.trainers.options["max_epochs"] = tuned.trainer["max_epochs"]
    return job


def _own(file: Values, model: Model, dataset: Any) -> Values:
    """A file's settings, less those that describe other data or another network's inputs."""
    data = dict(file.get("data", {}))
    source, path = data.pop("source", None), _path(dataset)
    applies = path is not None and (
        os.path.realpath(source) == os.path.realpath(path)
        if source
        else model is None or not data.get("backbone")
    )
    if not applies:
        if data.get("backbone"):
            file.pop("pretrained", None)  # It referred to the dropped backbone.
        dropped = _OF_FILES if is_frame(dataset) else (*_OF_FILES, "label")
        data = {name: value for name, value in data.items() if name not in dropped}
    return file | {"data": data}


def _data(values: Values, dataset: Any, reading: Values) -> Values:
    """The section `data`, for this data set."""
    path = _path(dataset)
    unread = ["source"] + ([] if path else list(_OF_FILES) + ["label"] * (not is_frame(dataset)))
    unread = [f"data.{name}" for name in unread if values.get(name)]
    require(not unread, f"{', '.join(unread)} does not apply to this dataset. Leave it out.")
    columns = {
        n: v for n, v in reading.items() if n == "label" or (n == "group" and isinstance(v, str))
    }
    if not isinstance(dataset, SplitDataModule):
        require(
            path is None or columns.keys() == reading.keys(),
            "With a path, label and group name columns, and there is no test or collate_fn.",
        )
        return values | columns | {"source": path or IN_MEMORY}
    require(
        not reading,
        f"Give {' and '.join(reading)} to SplitDataModule.from_dataset, not to certify.",
    )
    theirs = asdict(dataset.settings)
    for name in ("split_seed", "split_order", "limit", "group", "time"):
        require(
            values.get(name) in (None, theirs[name]),
            f"data.{name} differs from your SplitDataModule's. Give it to the DataModule.",
        )
    return values | theirs | {n: values[n] for n in ("workers", "independent") if n in values}


def _path(dataset: Any) -> str | None:
    return str(Path(dataset).expanduser()) if isinstance(dataset, str | os.PathLike) else None
